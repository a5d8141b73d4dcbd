"""The nsys sessions of a `run`: watching them, and ending collection without losing the report.

No signal is safe for that. SIGINT kills a session's helper, makes `nsys profile` drop a report that
it is writing, and loses the events that the job has not handed over yet. So `nsys stop` is used.
"""

import os
import re
import time
from collections.abc import Sequence

from dsw_agent.host import processes
from dsw_agent.host.nsys.session import Session, helper_session, option
from dsw_agent.host.processes import Family, Process

_NSYS, _LAUNCHER, _TEE = "nsys", "nsys-launcher", "nsys-tee"
_DEFAULT_SESSION = "[default]"
_PROGRESS = r"\r|\[\d+/\d+\] \["
_SURVEY_SECONDS = 1
_START_SECONDS = 0.02  # `nsys start` can be over in 0.1 s


class Sessions:
    """Those that the command made, and those made outside in which it ran `nsys start`."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._found: dict[tuple[str, int | None], Session] = {}
        self._survey_at = 0.0
        self._outsiders: set[int] | None = None  # while one of them is a helper

    def all(self) -> list[Session]:
        return list(self._found.values())

    def output(self) -> str:
        """What `nsys stop` printed in place of `nsys profile`: the files' names and any --stats."""
        calls = filter(None, (session.stopping for session in self.all()))
        lines = "".join(call.output for call in calls if call.succeeded).splitlines(True)
        return "".join(line for line in lines if not re.match(_PROGRESS, line))

    def look_for_starts(self) -> float:
        """Call this while the command runs. Returns the seconds until the next call.

        A script's `nsys start` leaves no trace of who ran it, so it must be seen as it runs. That
        takes frequent looks, but only while there is a session outside the command.
        """
        if time.monotonic() >= self._survey_at:
            self._survey_at = time.monotonic() + _SURVEY_SECONDS
            self._outsiders = self._survey()
        if self._outsiders is None:
            return _SURVEY_SECONDS
        running = processes.named(_NSYS, processes.pids() - self._outsiders)
        if any(_is_start(processes.arguments(pid)) for pid in running):
            self._notice(self._family.members())
        return _START_SECONDS

    def update(self, members: Sequence[Process], every_seconds: float) -> None:
        self._notice(members)
        for session in self._found.values():
            session.refresh(every_seconds)

    def helpers(self) -> set[int]:
        return {session.helper.pid for session in self._found.values() if session.helper}

    def own_processes(self, members: Sequence[Process]) -> set[int]:
        """The pids of nsys itself, as opposed to the job's."""
        if not self._found:
            return set()
        own = {member.pid for member in members if member.name in (_NSYS, _LAUNCHER, _TEE)}
        return own | (processes.below(own, members) - traced(members))

    def _survey(self) -> set[int] | None:
        everyone = processes.pids()
        running = processes.named(_NSYS, everyone)
        helpers = {pid for pid in running if helper_session(processes.arguments(pid))}
        if not helpers:
            return None
        members = self._family.members()
        self._notice(members)
        outsiders = everyone - {member.pid for member in members}
        return outsiders if helpers & outsiders else None

    def _notice(self, members: Sequence[Process]) -> None:
        helpers = self.helpers()
        for member in members:
            if member.name != _NSYS or member.pid in helpers:
                continue
            arguments = processes.arguments(member.pid)
            name = helper_session(arguments)
            if not (name or _is_start(arguments)) or not (setting := processes.setting(member.pid)):
                continue
            setting = setting._replace(environment=processes.without_marks(setting.environment))
            if name:
                self._found[name, member.pid] = Session(name, setting, member)
            else:
                name = _started_session(arguments, setting.environment)
                self._found.setdefault((name, None), Session(name, setting)).forget_state()


def traced(members: Sequence[Process]) -> set[int]:
    """The pids of the job that nsys has launched."""
    return processes.below({m.pid for m in members if m.name == _LAUNCHER}, members)


def begins_collection(process: Process) -> bool:
    commands = (["profile"], ["start"], ["launch"])
    return process.name == _NSYS and processes.arguments(process.pid)[1:2] in commands


def _is_start(arguments: Sequence[str]) -> bool:
    return list(arguments[1:2]) == ["start"]


def _started_session(arguments: Sequence[str], environment: dict[str, str]) -> str:
    given = (option(arguments, name) for name in ("--session", "--session-new"))
    patterns = {"%%": "%", "%h": os.uname().nodename}
    return re.sub(
        r"%q\{(\w+)\}|%[h%]",
        lambda match: patterns.get(match[0]) or environment.get(match[1], ""),
        next(filter(None, given), _DEFAULT_SESSION),
    )
