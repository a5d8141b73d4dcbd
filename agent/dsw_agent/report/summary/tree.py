"""Puts the ranges of one segment into a tree, and finds the launches in each range."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsw_agent.report.range_names import SEPARATOR
from dsw_agent.report.summary.arrays import (
    Integers,
    Numbering,
    groups,
    places_among,
    running_total,
    sums_by,
)

MAX_DEPTH = 64  # deeper ranges come from pushes without a pop, and are left out of the tree


class Calls(NamedTuple):
    """The calls of the ranges of one thread, in order of their start."""

    starts: Integers
    ends: Integers
    paths: Integers
    numbers: Integers  # the 7 of `step 7`, or -1


class Innermost(NamedTuple):
    """From each bound to the next: the path of the innermost open range, or -1."""

    bounds: Integers
    paths: Integers  # one more than the bounds, for the time before the first

    def at(self, moments: Integers) -> Integers:
        return self.paths[places_among(self.bounds, moments)]


class Tree:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        self.paths = Numbering[str]()
        self.threads: dict[int, dict[int, Calls]] = {}  # by process, then by thread
        self.too_deep = 0
        self._innermost: dict[tuple[int, int], Innermost] = {}

    def add(self, pid: int, tid: int, table: Integers) -> None:
        """Add a thread, a process's main thread first.

        The table's rows are starts, ends, names, numbers, and whether each is a start/end range.
        """
        starts, ends = table[:2]
        order = np.argsort(starts, kind="stable")
        if np.any(np.diff(starts[order]) == 0):  # of two that start together, the longer is outside
            order = np.lexsort((-ends, starts))
        starts, ends, names, numbers, free = table[:, order]
        del order, table
        parents = _enclosing(ends, ends, np.arange(-1, len(ends) - 1))
        # Start/end ranges of one name, such as a server's requests, contain each other by chance.
        rows = np.flatnonzero(free)
        while len(rows := rows[(parents[rows] >= 0) & (names[parents[rows]] == names[rows])]):
            parents[rows] = parents[parents[rows]]

        threads = self.threads.setdefault(pid, {})
        rows = np.flatnonzero(parents < 0)
        outer = _around(threads.get(pid), starts[rows], ends[rows])
        paths = np.full(len(starts), -1)
        waiting = np.flatnonzero(parents >= 0)
        for _ in range(MAX_DEPTH):
            paths[rows] = self._extend(outer, names[rows])
            ready = paths[parents[waiting]] >= 0
            rows, waiting = waiting[ready], waiting[~ready]
            if not len(rows):
                break
            outer = paths[parents[rows]]
        placed = paths >= 0
        self.too_deep += int(np.count_nonzero(~placed))
        threads[tid] = Calls(starts[placed], ends[placed], paths[placed], numbers[placed])

    def _extend(self, outer: Integers, names: Integers) -> Integers:
        prefixes = ["", *(path + SEPARATOR for path in self.paths)]

        def path(key: int) -> str:
            prefix, name = divmod(key, len(self._names))
            return prefixes[prefix] + self._names[name]

        return self.paths.of_ids((outer + 1) * len(self._names) + names, path)

    def calls(self, pid: int) -> Iterator[Calls]:
        return iter(self.threads.get(pid, {}).values())

    def innermost(self, pid: int, tid: int) -> Innermost:
        if (pid, tid) not in self._innermost:
            calls = self.threads.get(pid, {}).get(tid)
            bounds = np.sort(np.concatenate(calls[:2] if calls else [np.empty(0, np.int64)]))
            paths = np.concatenate([[-1], _around(calls, bounds, bounds + 1)])
            self._innermost[pid, tid] = Innermost(bounds, paths)
        return self._innermost[pid, tid]

    def places(self, pid: int, tids: Integers, moments: Integers) -> Integers:
        """The innermost range on each launch's own thread, or else on the main thread."""
        paths = self.innermost(pid, pid).at(moments)
        for tid, rows in groups(tids):
            if tid != pid and tid in self.threads.get(pid, {}):
                own = self.innermost(pid, tid).at(moments[rows])
                paths[rows] = np.where(own >= 0, own, paths[rows])
        return paths

    def launched_in(
        self, pid: int, times: Integers, tids: Integers, values: dict[str, Integers]
    ) -> dict[str, Integers]:
        """The sum of each of `values`, by path, over the launches that were made in that range.

        A launch belongs to the ranges that are open on its own thread, and to those that are open
        on the main thread: PyTorch launches the backward pass from a thread of its own.
        """
        sums = {key: np.zeros(len(self.paths), np.int64) for key in values}
        threads = self.threads[pid]
        by_thread = dict(groups(tids)) if threads.keys() - {pid} else {}
        by_thread[pid] = slice(None)
        for tid in threads.keys() & by_thread.keys():
            calls, rows = threads[tid], by_thread[tid]
            order = np.argsort(moments := times[rows], kind="stable")
            first, after = np.searchsorted(moments[order], [calls.starts, calls.ends])
            for key, column in values.items():
                totals = running_total(column[rows][order])
                sums[key] += sums_by(calls.paths, totals[after] - totals[first], len(self.paths))
        return sums


def _enclosing(
    ends: Integers, reach: Integers, guesses: Integers, links: Integers | None = None
) -> Integers:
    """For each of `reach`, the last range up to its guess that ends no earlier, or else -1.

    Every range between a guess and its own parent ends earlier still, so the search can jump from
    parent to parent. Without `links`, the guesses themselves serve as those parents.
    """
    links = guesses if links is None else links
    guesses[np.maximum.accumulate(ends)[guesses] < reach] = -1  # top-level ranges need no search
    rows = np.flatnonzero(guesses >= 0)
    while len(rows := rows[(guesses[rows] >= 0) & (ends[guesses[rows]] < reach[rows])]):
        guesses[rows] = links[guesses[rows]]
    return guesses


def _around(main: Calls | None, starts: Integers, ends: Integers) -> Integers:
    """The path of the innermost range of the main thread that contains each interval, or -1."""
    if main is None or not len(main.ends):
        return np.full(len(starts), -1)
    parents = _enclosing(main.ends, main.ends, np.arange(-1, len(main.ends) - 1))
    found = _enclosing(main.ends, ends, np.searchsorted(main.starts, starts, "right") - 1, parents)
    return np.where(found >= 0, main.paths[found], -1)
