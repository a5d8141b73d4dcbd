"""Finds steps in the ranges of the threads that drive the GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.range_names import SEPARATOR, name_of
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import UNKNOWN, Work
from dsw_agent.report.steps.loop import Loop
from dsw_agent.report.summary.arrays import Integers, groups
from dsw_agent.report.summary.intervals import LONG_AGO, Union, without_overlap

MOST = 0.8


class Occurrences(NamedTuple):
    """Of one name on one thread, in order."""

    name: str
    thread: int
    paths: list[str]
    starts: Integers
    ends: Integers
    numbers: Integers

    @property
    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    @property
    def reach(self) -> float:
        """The time of its loop. One long pause adds nothing to it."""
        return len(self.starts) * float(np.median(np.diff(self.starts)))

    def lies_in(self, names: Iterable[str]) -> bool:
        return all(not set(names).isdisjoint(path.split(SEPARATOR)[:-1]) for path in self.paths)


class Ranges:
    def __init__(self, events: Events, pid: int, work: Work | None) -> None:
        self._events, self._pid, self._work = events, pid, work
        self._threads = events.tree.threads.get(pid, {})
        self._paths = list(events.tree.paths)

    def named(self, wanted: str) -> Loop | None:
        """The user's choice, on any thread."""
        names = [each.name for each in self._events.open_ranges]
        name = range_names.meant_by(wanted, [*map(name_of, self._paths), *names])
        return self._best(self.repeating(lambda each: each == name, self._threads))

    def clear_step(self) -> Loop | None:
        """A range such as `step 7`."""
        return self._best(self.repeating(range_names.is_clearly_a_step, self._drivers))

    def outermost(self) -> Loop | None:
        """Whichever ranges repeat, and hold the job's work."""
        found = self.repeating(self._is_the_users)
        found = [each for each in found if len(each.starts) >= 3]
        found = [each for each in found if not each.lies_in(other.name for other in found)]
        if not found:
            return None
        # A rare chore can take as long as the steps, and a burst of short calls is no loop.
        reach, total = (max(getattr(e, key) for e in found) for key in ("reach", "total"))
        weighty = [e for e in found if e.reach >= reach / 2 and e.total >= total / 10]
        weighty = [e for e in weighty if not range_names.CHORE.search(e.name)] or weighty
        if not weighty:
            return None
        count = max(len(each.starts) for each in weighty)
        parts = [each for each in found if abs(len(each.starts) - count) <= 1]
        if self._work is not None and not self._hold_the_launches(parts):
            return None
        return self._timed(_leader(parts))

    def of_pytorch(self) -> Loop | None:
        """With no GPU work and no ranges of the user's, the optimizer shows the steps, or else
        the main thread's calls to the loader.
        """
        for prefix in ("Optimizer.step#", "enumerate(DataLoader)#"):
            if loop := self._best(self.repeating(methodcaller("startswith", prefix), [self._pid])):
                return loop
        return None

    def name(self, loop: Loop) -> Loop:
        """Give steps from the kernels the name and numbers of a range that occurs once in each."""
        size = len(loop.edges) - 1
        fitting = []
        for each in self.repeating(self._is_the_users):
            steps = np.searchsorted(loop.cpu_edges, (each.starts + each.ends) // 2) - 1
            inside = (steps >= 0) & (steps < size)
            counts = np.trim_zeros(np.bincount(steps[inside]))  # a warm-up may have no ranges
            if 2 * len(counts) >= size and np.mean(counts == 1) >= MOST:
                fitting.append(each)
        fitting = [each for each in fitting if not each.lies_in(other.name for other in fitting)]
        if not fitting:
            return loop
        leader = _leader(fitting)
        steps = np.searchsorted(loop.cpu_edges, (leader.starts + leader.ends) // 2) - 1
        if not loop.sure_starts:  # the range knows better where a step begins
            period = np.median(np.diff(loop.cpu_edges))
            rows = slice(
                *np.searchsorted(leader.starts, loop.cpu_edges[[0, -1]] + (-period, period))
            )
            return self._timed(Occurrences(*leader[:3], *(c[rows] for c in leader[3:]))) or loop
        loop.numbers, inside = np.full(size, -1), (steps >= 0) & (steps < size)
        loop.numbers[steps[inside]] = leader.numbers[inside]
        loop.name, loop.thread, loop.source = leader.name, leader.thread, "ranges"
        return loop

    def repeating(
        self, accepts: Callable[[str], object], threads: Iterable[int] | None = None
    ) -> list[Occurrences]:
        """The names that begin twice or more on a thread."""
        return [each for each in self.all(accepts, threads) if len(each.starts) >= 2]

    def all(
        self, accepts: Callable[[str], object], threads: Iterable[int] | None = None
    ) -> list[Occurrences]:
        # An evaluation can use the same names as the training, but is another loop.
        by_name: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for number, path in enumerate(self._paths if self._threads else ()):
            outer, _, name = path.rpartition(SEPARATOR)
            if accepts(name) and name not in outer.split(SEPARATOR):
                by_name[name, bool(range_names.EVALUATION.search(outer))].append(number)
        keys = list(by_name)
        key_of = np.full(len(self._paths), -1)
        for place, numbers in enumerate(by_name.values()):
            key_of[numbers] = place

        found = []
        for tid in self._threads.keys() & set(self._drivers if threads is None else threads):
            calls = self._threads[tid]
            for place, rows in groups(key_of[calls.paths]):
                if place >= 0:
                    paths = [self._paths[number] for number in by_name[keys[place]]]
                    columns = calls.starts[rows], calls.ends[rows], calls.numbers[rows]
                    found.append(self._with_open(Occurrences(keys[place][0], tid, paths, *columns)))
        return sorted(found, key=lambda each: (each.name, each.thread))

    def _is_the_users(self, name: str) -> bool:
        return range_names.may_be_a_step(name) and name not in self._events.operators

    def _with_open(self, whole: Occurrences) -> Occurrences:
        """The step that the recording's end cut still shows when the one before it ended."""
        for pid, tid, name, start, number in self._events.open_ranges:
            if (pid, tid, name) == (self._pid, whole.thread, whole.name) and start >= whole.ends[
                -1
            ]:
                columns = map(np.append, whole[3:], (start, start, number))
                return Occurrences(*whole[:3], *columns)
        return whole

    @cached_property
    def _drivers(self) -> set[int]:
        return set(self._threads) if self._work is None else {self._pid, *self._work.drivers}

    def _best(self, found: list[Occurrences]) -> Loop | None:
        """The loop with the most time, and of its ranges the outermost."""
        if self._work is None:  # without launches, only the main thread is known to run the loop
            found = [each for each in found if each.thread == self._pid] or found
        found = [each for each in found if not each.lies_in(other.name for other in found)]
        while found:
            reach = max(each.reach for each in found)
            best = max((e for e in found if e.reach >= MOST * reach), key=lambda each: each.total)
            if loop := self._timed(best):
                return loop
            found = [each for each in found if each is not best]
        return None

    def _hold_the_launches(self, parts: list[Occurrences]) -> bool:
        assert self._work is not None
        union = Union(*(np.concatenate([each[n] for each in parts]) for n in (3, 4)))
        held = 0
        for starts, launched in self._work.pieces("start", "launched"):
            moments = np.where(launched == UNKNOWN, starts, launched)
            held += int(np.count_nonzero(union.uncovered(moments, moments + 1) == 0))
        return bool(2 * held >= self._work.counts.sum())

    def _timed(self, marks: Occurrences) -> Loop | None:
        starts, first = np.unique(marks.starts, return_index=True)
        edges, kept = (starts, slice(None)) if self._work is None else self._on_the_gpu(starts)
        if len(edges := edges[kept]) < 2:
            return None
        numbers = marks.numbers[first][kept][:-1]
        return Loop(edges, starts[kept], "ranges", marks.name, numbers, marks.thread)

    def _on_the_gpu(self, starts: Integers) -> tuple[Integers, slice]:
        """A step begins when the CPU has begun it, and the GPU has finished the one before.

        With it, the steps that the GPU's records cover.
        """
        assert self._work is not None
        # For the time before the first range, and for each step: its work's limits and count.
        firsts, lasts = np.full(len(starts) + 1, -LONG_AGO), np.full(len(starts) + 1, LONG_AGO)
        counts = np.zeros(len(starts) + 1, np.int64)
        drivers, latest = [0, *self._drivers], UNKNOWN
        has_launches = any((column != UNKNOWN).any() for (column,) in self._work.pieces("launched"))
        for opens, closes, launched, tids in self._work.pieces("start", "end", "launched", "tid"):
            if not has_launches:
                launched = opens
            elif (unknown := launched == UNKNOWN).any():
                before = np.maximum.accumulate(np.maximum(launched, latest))
                launched = np.where(unknown, before, launched)
            latest = max(latest, int(launched.max()))
            own = np.isin(tids, drivers)
            steps = np.searchsorted(starts, launched[own], side="right")
            np.minimum.at(firsts, steps, opens[own])
            np.maximum.at(lasts, steps, closes[own])
            counts += np.bincount(steps, minlength=len(counts))
        edges = without_overlap(starts, lasts[1:], int(lasts[0]))[0]
        if not len(used := np.flatnonzero(counts[1:])):
            return edges, slice(0)
        first, last = int(used[0]), int(used[-1])
        if first and counts[first + 1] < MOST * np.median(counts[1:][used]):
            first += 1  # the GPU's records begin in the middle of this step
        elif np.mean(edges[used] > starts[used]) > 0.5:
            # The GPU lags, and what it did before the first step may not be in the recording.
            usual_wait = int(np.median((firsts[1:] - edges)[used]))
            edges[first] = max(edges[first], firsts[first + 1] - max(usual_wait, 0))
        # The last step with work is whole if it has all of its work, and the recording went on.
        recorded = self._events.recorded
        is_cut = self._events.cuts_steps and (not recorded or lasts.max() > recorded[1] - 10**6)
        is_whole = not is_cut and counts[last + 1] >= 0.95 * np.median(counts[1:][used])
        return np.maximum.accumulate(edges), slice(first, last + 1 + is_whole)


def _leader(parts: list[Occurrences]) -> Occurrences:
    """Of ranges that take turns, the one that fills most of the time, or else the first."""
    longest = max(parts, key=lambda each: each.total)
    if longest.total >= MOST * sum(each.total for each in parts):
        return longest
    return min(parts, key=lambda each: each.starts[0])
