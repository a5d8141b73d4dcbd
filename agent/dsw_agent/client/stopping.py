"""Ends a command whose slot is over: SIGINT, then SIGTERM, then SIGKILL just before eviction.

nsys gets none of these. Its collection is stopped first, and its report may take any time to write.
"""

import signal
import time
from collections.abc import Callable, Sequence

from dsw_agent.client.nsys import Sessions, begins_collection, traced
from dsw_agent.host.nsys.session import COUNTERS_CLOSE_SECONDS
from dsw_agent.host.processes import Family, Process, above, is_shell, send

NCU = ("ncu", "nv-nsight-cu-cl")  # as the kernel names them, cut to 15 bytes
PROFILERS = ("nsys", *NCU)

_FLUSH_SECONDS = 0.5
_LOOK_SECONDS = 0.02
_LOOK_WHILE_WRITING_SECONDS = 0.25


def interrupt(
    family: Family,
    margin: float,
    evict_after: float,
    sleep: Callable[[float], object],
    sessions: Sessions | None = None,
    collection_ended: Callable[[], object] = lambda: None,
) -> None:
    """Return when all has ended. Call `collection_ended` if nsys frees the counters first."""
    stopping = _Stopping(family, margin, evict_after, sessions or Sessions(family))
    stopping.run(sleep, collection_ended)


class _Stopping:
    def __init__(
        self, family: Family, margin: float, evict_after: float, sessions: Sessions
    ) -> None:
        self._family, self._sessions = family, sessions
        began = time.monotonic()
        self._evict_at = began + evict_after
        self._kill_at = self._evict_at - min(1, margin / 4)
        self._sigint_seconds = margin / 2
        self._steps = [(began, signal.SIGINT), (began + self._sigint_seconds, signal.SIGTERM)]
        self._owed: dict[signal.Signals, set[int]] = {}  # the pids that have yet to get it
        self._flushed_at = began + margin * 0.4  # at the latest: SIGTERM must fit in the margin too
        self._at_release: list[Process] | None = None

    def run(self, sleep: Callable[[float], object], collection_ended: Callable[[], object]) -> None:
        sessions = self._sessions
        while True:
            now, released = time.monotonic(), self._at_release is not None
            members = self._family.members()
            sessions.update(members, _LOOK_WHILE_WRITING_SECONDS if released else _LOOK_SECONDS)
            own = sessions.own_processes(members)
            job = [member for member in members if member.pid not in own]
            self._signal(now, members, own)
            self._stop_collection(now)
            self._kill_new_profilers(members)
            nsys_works = own - sessions.helpers() or not all(s.is_done for s in sessions.all())
            if not nsys_works and (not job or now >= self._evict_at):
                return
            if not released and self._counters_are_free(job):
                self._at_release = members
                sleep(COUNTERS_CLOSE_SECONDS)
                collection_ended()
            sleep(_LOOK_WHILE_WRITING_SECONDS if released and not job else _LOOK_SECONDS)

    def _signal(self, now: float, members: Sequence[Process], own: set[int]) -> None:
        job = [member for member in members if member.pid not in own]
        new_step = bool(self._steps) and now >= self._steps[0][0]
        if new_step:
            self._owed[self._steps.pop(0)[1]] = {member.pid for member in job}
        # A launcher such as `timeout` would pass a signal on to nsys, so it gets it afterwards.
        # A shell passes none on, and must hear SIGINT before it goes on to its next line.
        launchers = above(own, members)
        unflushed = set() if self._has_flushed(now) else traced(members)
        just_told = traced(members) if now < self._flushed_at + self._sigint_seconds else set()
        not_yet = {
            signal.SIGINT: {pid for pid in launchers if not is_shell(pid)} | unflushed,
            signal.SIGTERM: launchers | just_told,
        }
        for number, owed in self._owed.items():
            due = owed - not_yet[number]
            send((member for member in job if member.pid in due), number)
            owed -= due
        if new_step:
            send(members, signal.SIGCONT)  # a suspended process could not act on it
        if now >= self._kill_at:
            send(job, signal.SIGKILL)  # at every look, for children forked meanwhile

    def _has_flushed(self, now: float) -> bool:
        """Whether the job has had time to hand its last events to nsys."""
        if not any(s.may_collect or s.awaits_events for s in self._sessions.all()):
            self._flushed_at = min(self._flushed_at, now + _FLUSH_SECONDS)
        return now >= self._flushed_at or not self._sessions.all()

    def _stop_collection(self, now: float) -> None:
        for session in self._sessions.all():
            if now >= self._kill_at and session.may_collect and not session.is_writing:
                session.kill()
            else:
                session.stop()

    def _counters_are_free(self, job: Sequence[Process]) -> bool:
        if not self._sessions.all() or any(member.name in NCU for member in job):
            return False
        for session in self._sessions.all():
            no_next_range = session.is_writing and session.helper and not job
            if session.has_no_job or (session.may_collect and not no_next_range):
                return False
        return True

    def _kill_new_profilers(self, members: Sequence[Process]) -> None:
        """A script can go on to its next line, and the slot may be someone else's by then."""
        if self._at_release is None:
            return
        known = {(member.pid, member.name) for member in self._at_release}
        new = (m for m in members if (m.pid, m.name) not in known and not m.forked)
        send((m for m in new if m.name in NCU or begins_collection(m)), signal.SIGKILL)
