"""The union of time intervals, and how much of any other interval it covers."""

import numpy as np

from dsw_agent.report.summary.arrays import Integers, places_among, slices

LONG_AGO = -(1 << 62)


class Union:
    def __init__(self, starts: Integers, ends: Integers) -> None:
        """Takes over both arrays and overwrites them, since they can be very large."""
        # Sorted separately, they still show every gap: a start that is after the previous end.
        starts.sort(kind="stable")  # the fastest kind for times that are almost in order
        ends.sort(kind="stable")
        opens = np.ones(len(starts) + 1, bool)
        opens[1:-1] = starts[1:] > ends[:-1]
        size = 0
        for part in slices(len(starts)):
            kept = starts[part][opens[:-1][part]]
            starts[size : size + len(kept)] = kept
            size += len(kept)
        size = 0
        for part in slices(len(ends)):
            kept = ends[part][opens[1:][part]]
            ends[size : size + len(kept)] = kept
            size += len(kept)
        self.starts = starts[:size]
        ends = ends[:size]
        ends -= self.starts
        self._totals = np.cumsum(ends, out=ends)  # the time covered up to each interval's end

    @property
    def ends(self) -> Integers:
        return self.starts + np.diff(self._totals, prepend=0)

    def until(self, moments: Integers) -> Integers:
        """The time covered before each moment."""
        if not len(self.starts):
            return np.zeros_like(moments)
        last = np.maximum(places_among(self.starts, moments) - 1, 0)
        before = np.where(last > 0, self._totals[last - 1], 0)
        covered: Integers = np.clip(
            before + moments - self.starts[last], before, self._totals[last]
        )
        return covered

    def uncovered(self, starts: Integers, ends: Integers) -> Integers:
        """How much of each interval lies outside the union."""
        result = ends - starts
        for part in slices(len(starts) if len(self.starts) else 0):
            result[part] -= self.until(ends[part]) - self.until(starts[part])
        return result


def without_overlap(starts: Integers, ends: Integers, reached: int) -> tuple[Integers, Integers]:
    """Where intervals overlap, the one that began first keeps the time. They are in order.

    `reached` is the latest end of those that came before them.
    """
    latest = np.maximum.accumulate(np.concatenate([[reached], ends]))
    return np.maximum(starts, latest[:-1]), np.maximum(starts, latest[1:])


def cut(starts: Integers, ends: Integers, edges: Integers) -> tuple[Integers, ...]:
    """Cut intervals at the edges. For each piece: its interval, start, end and the edges before.

    The first pieces of all intervals come first.
    """
    first = places_among(edges, starts)
    whole = np.arange(len(starts)), starts, ends, first
    limits = edges.take(first, mode="clip") if len(edges) else ends
    if not len(long := np.flatnonzero((ends > limits) & (first < len(edges)))):
        return whole
    extra = places_among(edges, ends[long] - 1) - first[long]
    rows = np.repeat(long, extra)
    places = first[rows] + 1 + np.arange(len(rows)) - np.repeat(np.cumsum(extra) - extra, extra)
    closes = np.where(places < len(edges), edges.take(places, mode="clip"), ends[rows])
    later = rows, edges[places - 1], np.minimum(closes, ends[rows]), places
    pieces = tuple(map(np.concatenate, zip(whole, later, strict=True)))
    pieces[2][long] = limits[long]
    return pieces
