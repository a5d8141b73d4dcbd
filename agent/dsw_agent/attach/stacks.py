"""The Python view: a py-spy for each process, at the highest rate that a budget of CPU allows."""

import functools
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from dsw_agent.attach import pieces, spy
from dsw_agent.attach.job import Job
from dsw_agent.attach.reduction import Reduction
from dsw_agent.attach.spy import Recording, Spy

MOST_PROCESSES = 32  # each py-spy takes some MB, and some CPU time to start

# Samples a second, and the share of one core for all of them, while GPU metrics are taken or not.
_RATE = {True: 100, False: 5}
_BUDGET = {True: 0.5, False: 0.06}
_HELPER_SLOWDOWN = 5
_MOST_STARTS = 2 * MOST_PROCESSES  # in a piece, for a job that keeps starting new workers
_TRIES = 3  # py-spy fails on a Python that is still starting


class Stacks:
    def __init__(self, program: str, job: Job) -> None:
        self.has_seen = False
        self._program, self._job = program, job
        self._spies: dict[int, Spy] = {}
        self._costs: dict[int, float] = {}  # CPU seconds for a sample, by pid
        self._reducing_cost, self._dense = 0.0, False
        self._failures: dict[int, list[str]] = {}
        self._ended: list[Recording] = []
        self._starts = 0
        self._read_before: set[int] = set()  # ranks; py-spy fails on them again while they exit

    @property
    def is_watching(self) -> bool:
        """Whether any process is being read, or may still be."""
        return any(map(self._can_read, self._job.members))

    def poll(self, dense: bool) -> None:
        """Start a py-spy for each process that lacks one."""
        self._dense = dense
        ranks = {rank.pid for rank in self._job.ranks}
        for pid, one in list(self._spies.items()):
            one.poll()
            if one.is_sampling:
                self.has_seen = True
                self._read_before |= ranks & {pid}
            if (cost := one.seconds_per_sample) is not None:
                self._costs[pid] = cost
            if one.has_ended:
                self._ended += self._close(self._spies.pop(pid))
        for pid, rate in self._rates(dense).items():
            if pid not in self._spies and (pid in ranks or self._starts < _MOST_STARTS):
                self._spies[pid] = Spy(self._program, pid, rate)
                self._starts += 1

    def needs_new_rates(self, dense: bool) -> bool:
        """A py-spy keeps its rate, so a change takes a new piece."""
        wanted = self._rates(dense)
        too_fast = (one.rate > 1.5 * wanted.get(p, one.rate) for p, one in self._spies.items())
        return bool(self._spies) and (dense != self._dense or any(too_fast))

    def stop(self) -> "Stopped":
        """End the piece. The next `poll` begins another."""
        stopped = Stopped(list(self._spies.values()), self._ended)
        for one in stopped.spies:
            one.stop()
        self._spies, self._ended, self._starts = {}, [], 0
        alive = self._job.facts.keys()
        self._costs = {pid: cost for pid, cost in self._costs.items() if pid in alive}
        self._failures = {pid: why for pid, why in self._failures.items() if pid in alive}
        return stopped

    def reduce(self, stopped: "Stopped", piece: pieces.Piece) -> None:
        began, samples, reduction = time.thread_time(), 0.0, Reduction(piece)
        closed = (recording for one in stopped.spies for recording in self._close(one))
        for recording in itertools.chain(stopped.ended, closed):
            samples += (recording.ended - recording.zero) * recording.rate
            try:
                reduction.add(recording, functools.partial(spy.live_threads, self._program))
            except msgspec.DecodeError:
                self._failures.setdefault(recording.pid, []).append("py-spy wrote a damaged trace")
        if samples > 100:
            self._reducing_cost = (time.thread_time() - began) / samples

    def missing(self) -> list[str]:
        """Which ranks cannot be read, why, and what would help."""
        reasons: dict[str, list[int]] = {}
        for rank in self._job.ranks:
            if not (self._can_read(rank) or rank.pid in self._read_before):
                is_python = self._job.facts[rank.pid].is_python
                why = self._failures.get(rank.pid, [spy.DENIED])[-1]
                reasons.setdefault("" if is_python is False else why, []).append(rank.pid)
        lines = [_explained(why, pids) for why, pids in reasons.items()]
        if sum(map(self._can_read, self._job.members)) > MOST_PROCESSES:
            lines.append(
                f"Python stacks cover only {MOST_PROCESSES} processes, the ranks first. "
                "To see another, name it: `dsw-agent attach PID`."
            )
        return lines

    def _can_read(self, member: pieces.Process) -> bool:
        failures = self._failures.get(member.pid, [])
        facts = self._job.facts[member.pid]
        is_hopeless = len(failures) >= _TRIES or spy.DENIED in failures
        return bool(facts.is_python) and facts.may_read and not is_hopeless

    def _rates(self, dense: bool) -> dict[int, int]:
        chosen = fairly(list(filter(self._can_read, self._job.members)))[:MOST_PROCESSES]
        return rates(chosen, self._costs, self._reducing_cost, dense)

    def _close(self, one: Spy) -> list[Recording]:
        result = one.close()
        if isinstance(result, str):
            self._failures.setdefault(one.pid, []).append(result)
        if not isinstance(result, Recording):
            return []
        self._failures.pop(one.pid, None)
        return [result]


class Stopped:
    """The py-spies of a piece that has ended. Each needs until its next sample to finish."""

    def __init__(self, spies: list[Spy], ended: list[Recording]) -> None:
        self.spies, self.ended = spies, ended

    @property
    def is_ready(self) -> bool:
        return all(one.has_ended for one in self.spies)


def rates(
    members: Sequence[pieces.Process], costs: Mapping[int, float], extra_cost: float, dense: bool
) -> dict[int, int]:
    """Samples a second by pid. `costs` are CPU seconds for one sample, as far as they are known."""
    usual = statistics.median(costs.values()) if costs else 0.0
    weights = {m.pid: 1 / _HELPER_SLOWDOWN if m.is_helper else 1.0 for m in members}
    load = sum(weight * (costs.get(pid, usual) + extra_cost) for pid, weight in weights.items())
    rate = min(_RATE[dense], _BUDGET[dense] / max(load, 1e-9))
    return {pid: max(1, int(rate * weight)) for pid, weight in weights.items()}


def how_to_get_the_right() -> str:
    try:
        scope = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    except OSError:
        scope = "0"
    who = "as the job's user, or with sudo" if scope == "0" else "with sudo"
    return f"Run `attach` {who}. In a container, root also needs `--cap-add=SYS_PTRACE`."


def fairly(members: list[pieces.Process]) -> list[pieces.Process]:
    """The ranks, then the first helper of each rank, then the second of each, and so on."""
    places: dict[int | None, itertools.count[int]] = {}
    return sorted(
        members,
        key=lambda m: next(places.setdefault(m.rank, itertools.count(1))) if m.is_helper else 0,
    )


def _explained(why: str, pids: list[int]) -> str:
    start = f"No Python stacks for process {', '.join(map(str, pids))}"
    if not why:
        return f"{start}: it is not Python. `dsw-agent profile` records any program."
    if why == spy.DENIED:
        return f"{start}: no right to read its memory. {how_to_get_the_right()}"
    return f"{start}: {why}. Its Python may be too new for this py-spy."
