"""Finds and signals the processes of one command. Standard library only, since `run` imports it.

Profilers' helpers leave the process tree, so a command is known by a mark in its environment.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # a flag in /proc/PID/stat
_EXEC_SECONDS = 0.5
_KILL_SECONDS = 10  # a process that is stuck in a driver does not die
_SHELLS = ("sh", "dash", "bash", "zsh", "busybox")
_MARK = "DSW_AGENT_MARK_"


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    started_ticks: int  # tells it from a later process with the same pid
    forked: bool  # it is still a copy of its parent, and has not called exec


class Setting(NamedTuple):
    """What it takes to run a process's program again in the same way."""

    program: str
    folder: str
    environment: dict[str, str]
    uid: int
    gid: int


def look_up(pid: int) -> Process | None:
    """None once it has ended, reaped or not."""
    name, fields = _stat(pid)
    # A process whose first thread has ended shows as a zombie while the others run on.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return Process(pid, os.fsdecode(name), int(fields[1]), int(fields[19]), forked)


def is_running(process: Process) -> bool:
    now = look_up(process.pid)
    return now is not None and now.started_ticks == process.started_ticks


def is_suspended(pid: int) -> bool:
    return _stat(pid)[1][:1] in ([b"T"], [b"t"])


def pids() -> set[int]:
    return {int(entry) for entry in os.listdir("/proc") if entry.isdigit()}


def children(parent: int) -> list[int]:
    """Also those that have ended and are not yet reaped."""
    return [pid for pid in pids() if _stat(pid)[1][1:2] == [b"%d" % parent]]


def named(name: str, among: Iterable[int]) -> list[int]:
    return [pid for pid in among if _read(pid, "comm") == f"{name}\n".encode()]


def arguments(pid: int) -> list[str]:
    return os.fsdecode(_read(pid, "cmdline") or b"").split("\0")[:-1]


def is_shell(pid: int) -> bool:
    """By its program, since a script's process has the script's name."""
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    return False


def setting(pid: int) -> Setting | None:
    """None if it has ended, or is someone else's."""
    entries = (entry.partition("=") for entry in os.fsdecode(_environment(pid)).split("\0"))
    environment = {name: value for name, _, value in entries if name}
    uid, gid = _status(pid, b"Uid"), _status(pid, b"Gid")
    try:  # last, so that it was alive for all of the above
        program, folder = (os.readlink(f"/proc/{pid}/{link}") for link in ("exe", "cwd"))
    except OSError:
        return None
    return Setting(program, folder, environment, int(uid), int(gid)) if uid and gid else None


def pending_signals(pid: int) -> set[int]:
    """Those that were sent to it while it blocked them."""
    bits = int(_status(pid, b"ShdPnd") or b"0", 16)
    return {number for number in range(1, 65) if bits >> (number - 1) & 1}


def send(receivers: Iterable[Process], number: int) -> None:
    for process in receivers:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def below(ancestors: set[int], among: Sequence[Process]) -> set[int]:
    """The pids of their descendants."""
    found: set[int] = set()
    while more := {p.pid for p in among if p.parent in ancestors or p.parent in found} - found:
        found |= more
    return found


def above(descendants: set[int], among: Sequence[Process]) -> set[int]:
    """The pids of their ancestors."""
    found: set[int] = set()
    while more := {p.parent for p in among if p.pid in descendants or p.pid in found} - found:
        found |= more
    return found


def without_marks(environment: Mapping[str, str]) -> dict[str, str]:
    """For a process that must not count as part of any command."""
    return {name: value for name, value in environment.items() if not name.startswith(_MARK)}


def _status(pid: int, field: bytes) -> bytes | None:
    """The first value of that line in /proc/PID/status."""
    values = (_read(pid, "status") or b"").partition(b"\n%s:" % field)[2].split()
    return values[0] if values else None


def _read(pid: int, name: str) -> bytes | None:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has ended, or is someone else's
        return None


def _stat(pid: int) -> tuple[bytes, list[bytes]]:
    """Its name, and the fields after that, from the state on."""
    head, _, tail = (_read(pid, "stat") or b"").rpartition(b") ")
    return head.partition(b"(")[2], tail.split()


def _environment(pid: int) -> bytes:
    """It reads as empty during an exec, which is waited out."""
    until = time.monotonic() + _EXEC_SECONDS
    while (found := _read(pid, "environ")) == b"" and time.monotonic() < until and _execs(pid):
        time.sleep(0.001)
    return found or b""


def _execs(pid: int) -> bool:
    """Whether it is loading a program, or has just done so and has an environment after all."""
    if not (fields := _stat(pid)[1]):
        return False
    size, code_start, env_start, env_end = (int(fields[n]) for n in (20, 23, 47, 48))
    return (fields[0] in b"RD" and size > 0 and code_start == 0) or env_end > env_start


def _everyone() -> Iterator[Process]:
    seen: set[int] = set()
    for _ in range(2):  # again, for the child of one that forked and ended before its turn
        new = sorted(pids() - seen)
        seen.update(new)
        yield from filter(None, map(look_up, new))


class Family:
    """A command's processes: those with the mark, those adopted, and all their descendants."""

    def __init__(self) -> None:
        # The name is the mark, so that a command inside another command carries both.
        self._mark = f"{_MARK}{os.urandom(8).hex().upper()}"
        self._known: set[tuple[int, int]] = set()

    @property
    def environment(self) -> dict[str, str]:
        """Add this to the command's environment."""
        return {self._mark: "1"}

    def adopt(self, pid: int) -> None:
        """Count this process in, even if it clears its environment."""
        if process := look_up(pid):
            self._known.add((pid, process.started_ticks))

    def members(self) -> list[Process]:
        children: dict[int, list[Process]] = {}
        found = []
        for process in _everyone():
            if (process.pid, process.started_ticks) in self._known or self._marked(process):
                found.append(process)
            else:
                children.setdefault(process.parent, []).append(process)
        for process in found:  # grows as it goes
            found.extend(children.pop(process.pid, []))
        self._known = {(process.pid, process.started_ticks) for process in found}
        return found

    def signal(self, number: int) -> None:
        send(self.members(), number)

    def kill(self) -> None:
        """Returns once all are gone, with any that they started meanwhile."""
        until = time.monotonic() + _KILL_SECONDS
        while (members := self.members()) and time.monotonic() < until:
            send(members, signal.SIGKILL)
            time.sleep(0.02)

    def _marked(self, process: Process) -> bool:
        return f"{self._mark}=".encode() in _environment(process.pid)
