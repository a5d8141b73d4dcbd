"""Durations by name, kept so that every statistic over many segments is exact."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsw_agent.report.model import Timing
from dsw_agent.report.summary.arrays import Integers, Numbering, order_by, sorted_by

Stored = tuple[list[str], Integers, Integers, Integers]


class Tally:
    """Counts how often each name had each duration.

    That is all a median needs, and it grows far more slowly than the events, because a kernel
    takes the same number of nanoseconds again and again.
    """

    def __init__(self) -> None:
        self.names = Numbering[str]()
        self._columns: tuple[list[Integers], ...] = ([], [], [])  # names, durations, counts
        self._rows = 0
        self._condensed_rows = 0

    def stored(self) -> Stored:
        self._condense()
        numbers, durations, counts = (c[0] if c else np.empty(0, np.int64) for c in self._columns)
        return list(self.names), numbers, durations, counts

    @classmethod
    def restored(cls, stored: Stored) -> "Tally":
        names, numbers, durations, counts = stored
        tally = cls()
        tally.names.of(names)
        tally._columns = [numbers], [durations], [counts]
        tally._rows = tally._condensed_rows = len(numbers)
        return tally

    def add(self, names: Integers, durations: Integers, counts: Integers | None = None) -> None:
        """Count events, whose names are numbers from `self.names`."""
        if counts is None:
            names, durations = sorted_by(names, durations)  # so that `_condense` only merges
            counts = np.ones(len(names), np.int8)
        pieces: list[NDArray[Any]] = [names.astype(np.int32), durations, counts]
        for column, piece in zip(self._columns, pieces, strict=True):
            column.append(piece)
        self._rows += len(names)
        # Sorting only when the rows have grown by half keeps the whole work near linear.
        if self._rows > 1.5 * self._condensed_rows:
            self._condense()

    def merge(self, other: "Tally") -> None:
        names, numbers, durations, counts = other.stored()
        renumbered = self.names.of(names)
        if not self._rows and list(self.names) == names:  # the first segment needs no second sort
            self._columns = [numbers], [durations], [counts]
            self._rows = self._condensed_rows = len(numbers)
        elif len(numbers):
            self.add(renumbered[numbers], durations, counts)

    def renamed(self, rename: Callable[[str], str | None]) -> "Tally":
        """A tally in which equal new names are one, and those renamed to None are left out."""
        names, numbers, durations, counts = self.stored()
        if (new_names := list(map(rename, names))) == names:
            return self
        result = Tally()
        new = np.array([-1 if name is None else result.names[name] for name in new_names])[numbers]
        result.add(new[new >= 0], durations[new >= 0], counts[new >= 0])
        return result

    def timings(self) -> list[Timing]:
        """One row for each name, the greatest total first."""
        if not self._rows:
            return []
        names, numbers, durations, counts = self.stored()
        first = np.flatnonzero(np.concatenate([[True], numbers[1:] != numbers[:-1]]))
        sizes = np.diff(first, append=len(numbers))
        count = np.add.reduceat(counts, first, dtype=np.int64)
        total = np.add.reduceat(durations * counts, first)
        mean = total / count
        squares = np.repeat(mean, sizes)
        squares -= durations
        squares *= squares
        squares *= counts
        stddev = np.sqrt(np.add.reduceat(squares, first) / np.maximum(count - 1, 1))
        del squares

        seen = np.cumsum(counts, dtype=np.int64)
        before = np.cumsum(count) - count
        lower = durations[np.searchsorted(seen, before + (count - 1) // 2, side="right")]
        upper = durations[np.searchsorted(seen, before + count // 2, side="right")]

        least, most = durations[first], durations[first + sizes - 1]
        columns = count, total, mean.round(1), (lower + upper) / 2, least, most, stddev.round(1)
        rows = zip(numbers[first].tolist(), *(column.tolist() for column in columns), strict=True)
        timings = [Timing(names[number], *values) for number, *values in rows]
        return sorted(timings, key=lambda row: (-row.total_ns, row.name))

    def _condense(self) -> None:
        """Sort by name and duration, and sum the counts of equal pairs."""
        if self._rows == self._condensed_rows:
            return
        # A column at a time, so that each old array is freed before the next copy is made.
        names, durations, counts = self._columns
        for column in self._columns:
            column[:] = [np.concatenate(column)]
        order = order_by(names[0], durations[0])
        for column in self._columns:
            column[0] = column[0][order]
        del order
        changes = (names[0][1:] != names[0][:-1]) | (durations[0][1:] != durations[0][:-1])
        first = np.flatnonzero(np.concatenate([[True], changes]))
        names[0] = names[0][first]
        durations[0] = durations[0][first]
        counts[0] = np.add.reduceat(counts[0], first, dtype=np.int64)
        smallest_type = np.min_scalar_type(-1 - counts[0].max())
        counts[0] = counts[0].astype(smallest_type)
        self._rows = self._condensed_rows = len(first)
