"""The guard: the process that owns a `run`'s connection and deadline.

The command line can be killed or suspended, and a profiler must not then keep the counters
with nobody watching. So the guard has its own session and none of the terminal's streams. It
passes the daemon's events on, and adds some of its own:

    guard -> command line    queued, granted, stop, error;
                             tidying, released (while nsys still writes),
                             done (with nsys's `output`, or what is `left_behind` in the slot)
    command line -> guard    started (with `pid`), ended
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Sequence
from typing import Protocol

from dsw_agent import protocol
from dsw_agent.client.connection import Channel
from dsw_agent.client.lease import Lease
from dsw_agent.client.nsys import Sessions
from dsw_agent.client.stopping import PROFILERS, interrupt
from dsw_agent.errors import AgentError
from dsw_agent.host.nsys.session import COUNTERS_CLOSE_SECONDS
from dsw_agent.host.processes import Family, Process, look_up
from dsw_agent.protocol import Granted, Request, Stop

_LOOK_SECONDS = 0.25
_LOOK_WHILE_ENDING_SECONDS = 0.02
_EXEC_SECONDS = 0.5
_PROFILER_EXIT_SECONDS = 1


class Hooks(Protocol):
    """A caller's own work around the command. The guard calls a forked copy, with no streams."""

    @property
    def kept_open(self) -> Sequence[int]:
        """Descriptors that the guard keeps, such as a lock."""

    def granted(self) -> None:
        """In the command line, just before the command starts."""

    def tidy(self) -> None:
        """In the guard, or in its place: after the command, and before the slot is let go."""

    def abandoned(self) -> None:
        """In the guard, after the slot is let go, if the command line is no longer there."""


def start(request: Request, family: Family, hooks: Hooks | None) -> tuple[int, Channel]:
    """Fork the guard. Return its pid and the channel to it."""
    ours, theirs = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if (pid := os.fork()) == 0:
        try:  # every signal stays blocked, so only the end of the slot ends the guard
            _detach([theirs.fileno(), *(hooks.kept_open if hooks else ())])
            _Guard(Channel(theirs), family, hooks).watch(request)
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    theirs.close()
    return pid, Channel(ours)


def _detach(keep: Sequence[int]) -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in keep:
            os.dup2(null, descriptor)  # not closed, since inherited objects still own the numbers


class _Guard:
    def __init__(self, front: Channel, family: Family, hooks: Hooks | None) -> None:
        self._front, self._family, self._hooks = front, family, hooks
        self._sessions = Sessions(family)
        self._front_gone = self._ended = False
        self._pid: int | None = None

    def watch(self, request: Request) -> None:
        try:
            lease = Lease(request)
            if grant := self._wait(lease):
                self._hold(lease, grant)
                if self._hooks:
                    self._front.send({"event": "tidying"})
                    self._hooks.tidy()
        except AgentError as error:
            self._front.send(protocol.error(error.code, str(error)))
        else:
            lease.release(None if self._pid else 0)
            self._listen()
            if self._hooks and self._front_gone:
                self._hooks.abandoned()
            self._front.send({"event": "done", "output": self._sessions.output()})

    def _wait(self, lease: Lease) -> Granted | None:
        while not (lease.grant or self._front_gone):
            event = lease.next(wake_on=[self._front.fileno()])
            if event and lease.grant:
                # If we were suspended, its stop may be here too, and the command must not start.
                self._front.send(*map(protocol.to_message, filter(None, [event, lease.next(0)])))
            elif event and self._front.has_room():
                self._front.send(protocol.to_message(event))
            self._listen()
        return lease.grant

    def _hold(self, lease: Lease, grant: Granted) -> None:
        start_by = time.monotonic() + max(grant.margin, 5)
        while not (lease.stop or self._front_gone or self._ended):
            seconds = self._sessions.look_for_starts() if self._pid else _LOOK_SECONDS
            lease.next(min(seconds, _LOOK_SECONDS), wake_on=[self._front.fileno()])
            self._listen()
            if not self._pid and time.monotonic() > start_by:
                break  # the command line is suspended
        if self._ended and not self._wait_for_profilers(lease):
            return
        if not self._ended:
            self._front.send(protocol.to_message(lease.stop or Stop(grant.id, "suspended")))

        def release_early() -> None:
            if not self._hooks:  # their work belongs inside the slot
                lease.release()
                self._front.send({"event": "released"})

        interrupt(
            self._family, grant.margin, grant.evict_after, lease.next, self._sessions, release_early
        )

    def _wait_for_profilers(self, lease: Lease) -> bool:
        """Keep the slot for a profiler that outlives the command. True if it outlives that too."""
        tell_at: float | None = time.monotonic() + _PROFILER_EXIT_SECONDS
        seconds, collected = _LOOK_WHILE_ENDING_SECONDS, False
        while left_behind := self._left_behind(self._settled_members(lease), seconds):
            collects = any(session.is_active for session in self._sessions.all())
            collected |= collects
            if tell_at and (collects or lease.stop or time.monotonic() > tell_at):
                self._front.send({"event": "done", "left_behind": left_behind})
                tell_at, seconds = None, _LOOK_SECONDS
            if lease.stop:
                return True
            lease.next(seconds)
        if collected:
            lease.next(COUNTERS_CLOSE_SECONDS)
        return False

    def _left_behind(self, members: Sequence[Process], every_seconds: float) -> str | None:
        self._sessions.update(members, every_seconds)
        for session in self._sessions.all():
            if session.is_active:
                return f"the nsys session {session.name} is still collecting"
        helpers = self._sessions.helpers()
        for member in members:
            if member.name in PROFILERS and member.pid not in helpers:
                return f"{member.name} is still running"
        unknown = any(session.may_collect for session in self._sessions.all())
        return "nsys is still running" if unknown else None

    def _settled_members(self, lease: Lease) -> list[Process]:
        """A script that ends with `nsys ... &` can be gone before its copy has become nsys."""
        until = time.monotonic() + _EXEC_SECONDS
        while True:
            members = self._family.members()
            found = any(member.name in PROFILERS for member in members)
            if found or not any(member.forked for member in members) or time.monotonic() > until:
                return members
            lease.next(_LOOK_WHILE_ENDING_SECONDS)

    def _listen(self) -> None:
        self._front_gone = True
        with contextlib.suppress(ConnectionError):
            while message := self._front.receive(time.monotonic()):
                if message["event"] == "started":
                    self._pid = message["pid"]
                    self._family.adopt(message["pid"])
                else:
                    self._ended = True
            self._front_gone = False
        # A suspended command line cannot say so.
        self._ended = self._ended or bool(self._pid and not look_up(self._pid))
