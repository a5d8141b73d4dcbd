"""Is it getting slower, and which part? Compares the first third of a run with the last."""

from statistics import median
from typing import NamedTuple

import numpy as np

from dsw_agent.report.answers.noise import (
    MIN_BLOCKS,
    MIN_CHANGE_PERCENT,
    change_percent,
    is_significant,
)
from dsw_agent.report.answers.recording import Part
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.answers.track import Row, Track
from dsw_agent.report.model import Drift, IdleDrift, RangeDrift
from dsw_agent.report.range_names import SEPARATOR, name_of
from dsw_agent.report.summary.arrays import Floats, Integers, Mask

MIN_LAUNCHES = 10  # of a kernel, at each end
MIN_CALLS = 5  # of a range
MIN_SHARE = 0.005  # of the time; the CPU's own jitter changes short ranges by more than 5%
MIN_IDLE_POINTS = 5


class Ends(NamedTuple):
    """Which blocks are the run's first third and its last."""

    early: Mask
    late: Mask

    def ratios(self, totals: Integers, units: Integers) -> list[Floats]:
        """In each block of both ends."""
        return [totals[end & (units > 0)] / units[end & (units > 0)] for end in self]

    def have_enough(self, counts: Integers) -> bool:
        return all(
            counts[end].sum() >= MIN_CALLS and np.count_nonzero(counts[end]) >= MIN_BLOCKS
            for end in self
        )


def of_kernels(parts: list[Part]) -> list[Drift] | None:
    """The costliest change comes first."""
    if (third := _third(parts)) is None:
        return None
    found = []
    for name in {name for part in parts[:third] for name in part.kernels}:
        series = [part.kernels.get(name) for part in parts]
        early, late = (list(filter(None, end)) for end in (series[:third], series[-third:]))
        launches = [sum(timing.count for timing in end) for end in (early, late)]
        if min(launches) < MIN_LAUNCHES:
            continue
        first, last = (median(timing.median_ns for timing in end) for end in (early, late))
        if first > 0 and abs(change := 100 * (last / first - 1)) >= MIN_CHANGE_PERCENT:
            medians = [timing.median_ns if timing else None for timing in series]
            cost_ns = abs(last - first) * launches[1]
            found.append((-cost_ns, name, Drift(name, first, last, round(change, 1), medians)))
    return [drift for _, _, drift in sorted(found)]


def ends(track: Track | None) -> Ends | None:
    if track is None or _have_different_notes(parts := [each.part for each in track.stretches]):
        return None
    stretch = track.block_stretch
    if (third := _third(parts)) is not None:
        return Ends(stretch < third, stretch >= len(parts) - third)
    # Within one segment, only steps are sure to repeat the same work.
    if not track.is_step.all():
        return None
    sizes = np.bincount(stretch)[stretch]
    places = np.arange(len(sizes)) - np.searchsorted(stretch, stretch)
    return Ends(places < sizes // 3, places >= sizes - sizes // 3)


def of_ranges(steady: SteadyState) -> list[RangeDrift] | None:
    """The costliest change comes first. None if no range has enough calls at both ends."""
    if (track := steady.main) is None or (at := ends(track)) is None:
        return None
    testable = {path: row for path, row in track.ranges.items() if at.have_enough(row["count"])}
    found = []
    for path, row in testable.items():
        old, new = at.ratios(row["medians"], row["count"])
        first, last = median(old.tolist()), median(new.tolist())
        share = abs(growth_share(track, at, row, last - first))
        if first and share >= MIN_SHARE and is_significant(first, last, old, new):
            found.append((-share, path, first, last))
    medians = [
        {
            row.name: row.median_ns
            for row in part.summary.range_durations.renamed(track.key).timings()
        }
        for part in (steady.parts if found else ())
    ]
    rows = [
        RangeDrift(
            name_of(path),
            first,
            last,
            change_percent(first, last) or 0.0,
            [each.get(path) for each in medians],
            path.split(SEPARATOR),
        )
        for _, path, first, last in sorted(found)
    ]
    return rows if testable else None


def of_idle_time(steady: SteadyState) -> list[IdleDrift] | None:
    tested = [(track, at) for track in steady.gpus if (at := ends(track))]
    found = []
    for track, at in tested:
        idle, spans = track.by_block(track.time("idle")), track.by_block(track.lengths)
        steps = track.by_block(track.is_step.astype(np.int64))
        if at.have_enough(steps * (spans > 0) if steady.uses_steps else spans):
            first, last = (100 * float(idle[end].sum() / spans[end].sum()) for end in at)
            blocks = at.ratios(100 * idle, spans)
            if abs(last - first) >= MIN_IDLE_POINTS and is_significant(first, last, *blocks):
                found.append(IdleDrift(track.id.gpu or 0, round(first, 1), round(last, 1)))
    return found if tested else None


def growth_share(track: Track, at: Ends, row: Row, growth_ns: float) -> float:
    """The share of the last third's time that each call's growth amounts to."""
    available_ns = track.by_block(track.lengths)[at.late].sum()
    return float(growth_ns * row["count"][at.late].sum() / max(available_ns, 1))


def _third(parts: list[Part]) -> int | None:
    third = max(1, len(parts) // 3)
    if len(parts) < 2 or parts[third - 1].is_beside(parts[-third]) or _have_different_notes(parts):
        return None
    return third


def _have_different_notes(parts: list[Part]) -> bool:
    """Then the user captured different things, and their order is no trend."""
    return len({part.segment.note for part in parts}) > 1
