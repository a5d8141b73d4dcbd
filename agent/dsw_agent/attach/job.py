"""Finds a job's processes, their ranks and their GPUs, from /proc alone.

NVML's process ids are the host's, so in a container they are never matched with ours.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dsw_agent.attach import pieces
from dsw_agent.client.gpus import cuda_devices
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host import processes
from dsw_agent.host.gpus import Gpu
from dsw_agent.host.processes import Process
from dsw_agent.profiling.manifest import RANK_VARIABLES

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_DEVICE = re.compile(r"/dev/nvidia(?:([0-9]+)|-uvm)")
_PYTHON = re.compile(
    rb"/(?:lib)?python[0-9.]*[a-z]?(?:\.so[.0-9]*)?(?: \(deleted\))?$", re.MULTILINE
)


class Facts(NamedTuple):
    """What one process shows of itself."""

    is_python: bool | None  # None if we may not look
    may_read: bool  # its memory
    has_cuda: bool  # a forked child inherits this
    has_cuda_threads: bool  # and not this
    gpus: tuple[int, ...]
    rank: int | None
    local_rank: int | None


class Job:
    """Some processes and their descendants, including those that start later."""

    def __init__(self, roots: Iterable[Process], gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._alive = {process.pid: process for process in roots}
        self._roots = set(self._alive)
        self._seen = set(self._alive)
        self.facts: dict[int, Facts] = {}
        self.members: list[pieces.Process] = []  # the ranks first
        self.follow()

    @classmethod
    def named(cls, pids: Sequence[int], gpus: Sequence[Gpu]) -> "Job":
        roots = []
        for pid in pids:
            if not (process := processes.look_up(pid)) or pid == os.getpid():
                raise UsageError(
                    f"there is no process {pid}.\nIn a container, nvidia-smi shows the host's "
                    "ids. Take the id from `ps`, or give none.",
                    "no_job",
                )
            roots.append(process)
        return cls(roots, gpus)

    @classmethod
    def of_this_user(cls, gpus: Sequence[Gpu], only: Sequence[int] = ()) -> "Job":
        """`only` leaves out the processes that are known to use none of these GPUs."""
        roots = [process for process in cuda_users() if _is_this_users(process.pid)]
        if only:
            roots = [p for p in roots if set(_facts(p.pid, gpus).gpus or only) & set(only)]
        if not roots:
            raise AgentError(
                f"none of your processes uses {'those GPUs' if only else 'a GPU'}.\n"
                "If the job runs as another user or has not reached the GPU yet, name it: "
                "`dsw-agent attach PID`. A job in another container is not visible from here.",
                "no_job",
            )
        return cls(roots, gpus)

    @property
    def ranks(self) -> list[pieces.Process]:
        return [member for member in self.members if not member.is_helper]

    @property
    def has_ended(self) -> bool:
        """Helpers that outlive the job do not count."""
        return not self.ranks and not self._roots & self._alive.keys()

    @property
    def gpu_numbers(self) -> list[int]:
        """Empty if those of any rank are unknown."""
        lists = [rank.gpus for rank in self.ranks]
        return sorted({number for gpus in lists for number in gpus}) if all(lists) else []

    def refresh(self) -> None:
        """Look at each process again, since it may have reached the GPU meanwhile."""
        for pid in self.facts:
            if (facts := _facts(pid, self._gpus)).is_python is not None:  # else it is exiting
                self.facts[pid] = facts
        self.follow()
        self.members = _members(self._alive, self.facts, self.members)

    def follow(self) -> None:
        """Take in new processes and drop those that have ended. This is cheap."""
        pids = processes.pids() - {os.getpid()}
        new = [process for pid in pids - self._seen if (process := processes.look_up(pid))]
        self._seen = pids
        for before in list(self._alive.values()):
            now = processes.look_up(before.pid)
            if not now or now.started_ticks != before.started_ticks:
                del self._alive[before.pid]
                continue
            self._alive[now.pid] = now
            if now.forked != before.forked or now.name != before.name:  # it has called exec
                self.facts.pop(now.pid, None)
                self.members = [member for member in self.members if member.pid != now.pid]
        joined = processes.below(set(self._alive), new)
        self._alive |= {process.pid: process for process in new if process.pid in joined}
        if self.facts.keys() != self._alive.keys() or not self._alive:
            self.facts = {p: self.facts.get(p) or _facts(p, self._gpus) for p in self._alive}
            self.members = _members(self._alive, self.facts, self.members)

    def shared_gpus(self, numbers: Sequence[int]) -> list[int]:
        """Those of these GPUs that other processes use too, or may use."""
        strangers = [p.pid for p in cuda_users() if not {p.pid, p.parent} & self._alive.keys()]
        theirs = {number for pid in strangers for number in _facts(pid, self._gpus).gpus}
        for gpu in self._gpus:
            ours = [r for r in self.ranks if gpu.index in (self.facts[r.pid].gpus or [gpu.index])]
            if gpu.process_count > len(ours):
                theirs.add(gpu.index)
        return sorted(theirs.intersection(numbers))


def cuda_users() -> list[Process]:
    """The processes that we may look at, and that have CUDA open."""
    found = (processes.look_up(pid) for pid in sorted(processes.pids()) if _has_cuda(pid))
    return [process for process in found if process]


def may_read(pid: int) -> bool:
    """Opening this file takes the same right as py-spy needs, and does nothing to the process."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        return False
    except OSError:  # it has ended, or this kernel has no such file
        pass
    return True


def _members(
    alive: Mapping[int, Process], facts: Mapping[int, Facts], before: Sequence[pieces.Process]
) -> list[pieces.Process]:
    """The ranks are those that drive a GPU, or have a rank, or else all that are Python."""
    former_helpers = {member.pid for member in before if member.is_helper}

    def drives_a_gpu(process: Process) -> bool:
        own, parent = facts[process.pid], facts.get(process.parent)
        inherited = process.forked and (
            parent.has_cuda if parent else process.pid in former_helpers
        )
        return own.has_cuda and (own.has_cuda_threads or not inherited)

    def begins_a_rank(process: Process) -> bool:
        """The first Python process with its rank. A shell may lie above it, and workers below."""
        own, parent = facts[process.pid], facts.get(process.parent)
        inherited = parent and parent.is_python and parent.rank == own.rank
        is_orphan = process.pid in former_helpers and not parent
        return own.rank is not None and bool(own.is_python) and not (inherited or is_orphan)

    everyone = sorted(alive.values(), key=lambda process: process.started_ticks)
    ranks = (
        [p.pid for p in everyone if drives_a_gpu(p)]
        or [p.pid for p in everyone if begins_a_rank(p)]
        or [p.pid for p in everyone if facts[p.pid].is_python and p.pid not in former_helpers]
        or [p.pid for p in everyone if p.parent not in alive and p.pid not in former_helpers]
    )
    members = {
        pid: pieces.Process(pid, facts[pid].rank, _own_gpus(pid, ranks, facts)) for pid in ranks
    }
    for process in everyone:
        if process.pid not in members:
            parent = members.get(process.parent)
            members[process.pid] = pieces.Process(
                process.pid, parent.rank if parent else None, (), True
            )
    return sorted(members.values(), key=lambda m: (m.is_helper, m.rank or 0, m.pid))


def _own_gpus(pid: int, ranks: Sequence[int], facts: Mapping[int, Facts]) -> tuple[int, ...]:
    """Ranks that all see the same GPUs, one for each, take the one with their local number."""
    own = facts[pid]
    numbers = [facts[rank].local_rank for rank in ranks if facts[rank].gpus == own.gpus]
    if own.local_rank is not None and set(numbers) == set(range(len(own.gpus))):
        return (own.gpus[own.local_rank],)
    return own.gpus


def _facts(pid: int, gpus: Sequence[Gpu]) -> Facts:
    setting, maps = processes.setting(pid), _maps(pid)
    environment = setting.environment if setting else {}
    has_cuda = _has_cuda(pid)
    return Facts(
        is_python=bool(_PYTHON.search(maps)) if maps else None,
        may_read=may_read(pid),
        has_cuda=has_cuda,
        has_cuda_threads=has_cuda and any(name.startswith("cuda") for name in _thread_names(pid)),
        gpus=_gpu_numbers(pid, environment, gpus) if has_cuda else (),
        rank=_number(environment, RANK_VARIABLES),
        local_rank=_number(environment, _LOCAL_RANKS),
    )


def _gpu_numbers(pid: int, environment: Mapping[str, str], gpus: Sequence[Gpu]) -> tuple[int, ...]:
    """In CUDA's order. The job may have changed its variables since, so its open files decide."""
    minors = _open_devices(pid)
    opened = [gpu.index for gpu in gpus if gpu.minor in minors - {None}]
    visible = []
    with contextlib.suppress(UsageError):  # ambiguous numbers
        devices = cuda_devices(environment.get("CUDA_VISIBLE_DEVICES"), gpus, environment, "")
        visible = list(dict.fromkeys(gpu.index for gpu in devices.values()))
    return tuple([number for number in visible if number in opened] or opened or visible)


def _has_cuda(pid: int) -> bool:
    """Monitors such as nvidia-smi and nvitop open the devices too, through NVML."""
    if not _open_devices(pid):
        return False
    maps = _maps(pid)
    return b"/libnvidia-ml.so" not in maps or b"/libcuda.so" in maps


def _open_devices(pid: int) -> set[int | None]:
    """The N of each /dev/nvidiaN, and None for CUDA's own device."""
    found: set[int | None] = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if match := _DEVICE.fullmatch(os.readlink(f"/proc/{pid}/fd/{name}")):
                    found.add(int(match[1]) if match[1] else None)
    return found


def _maps(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return b""


def _thread_names(pid: int) -> list[str]:
    names = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                names.append(os.fsdecode(Path(f"/proc/{pid}/task/{thread}/comm").read_bytes()))
    return names


def _number(environment: Mapping[str, str], names: Iterable[str]) -> int | None:
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,7}", value)), None)


def _is_this_users(pid: int) -> bool:
    """Under sudo, which may be needed to read a process, the user is the one who typed it."""
    setting = processes.setting(pid)
    return bool(setting and str(setting.uid) in (str(os.geteuid()), os.environ.get("SUDO_UID")))
