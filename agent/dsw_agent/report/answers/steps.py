"""How long does a step take, and which steps are the slowest?"""

from collections import Counter
from typing import Any

import numpy as np

from dsw_agent.errors import UsageError
from dsw_agent.report import range_names
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.answers.track import Track, quantiles
from dsw_agent.report.model import Drawing, ProcessSteps, Range, SlowStep, StepPoint, Steps
from dsw_agent.report.summary.arrays import Floats, Integers, Mask
from dsw_agent.report.summary.segment import MAX_BLOCKS, USES
from dsw_agent.report.timeline.cells import SLOW_FACTOR

MAX_SLOWEST = 10
_NAMES_SUGGESTED = 8


def check_wanted(wanted: str, ranges: list[Range], steady: SteadyState) -> None:
    """`--step` must give steps."""
    times: Counter[str] = Counter()
    for each in ranges:
        times[each.name] += each.total_ns
    names = [known for known, _ in times.most_common()]
    if range_names.meant_by(wanted, names) is None:
        listed = ", ".join(f"`{known}`" for known in names[:_NAMES_SUGGESTED])
        hint = (
            f"The ranges with the most time are {listed}." if names else "No ranges were recorded."
        )
        raise UsageError(f"--step {wanted}: no NVTX range has this name.\n{hint}")
    if steady.lead is None:
        raise UsageError(
            f"--step {wanted}: a step lasts until the next one starts, and no segment holds two "
            "starts of this range with their GPU work."
        )


def steps(steady: SteadyState) -> Steps | None:
    if (lead := steady.lead) is None:
        return None
    by_segment: list[tuple[float, float] | None] = [None] * len(steady.parts)
    for track in steady.with_steps:  # each rank can have files of its own
        for stretch, rows in zip(track.stretches, track.rows, strict=True):
            if track is lead or by_segment[stretch.place] is None:
                by_segment[stretch.place] = quantiles(track.lengths[rows])
    processes = {(track.id.host, track.id.rank, track.pid): track for track in steady.with_steps}
    return Steps(
        name=lead.step or "step",
        source=steady.source,
        count=len(lead.lengths),
        mean_ns=_mean(lead.lengths),
        median_ns=lead.quantiles[0],
        p95_ns=lead.quantiles[1],
        max_ns=int(lead.lengths.max()),
        slowest=[
            SlowStep(int(lead.numbers[n]), lead.started(n), int(lead.lengths[n]), place(lead, n))
            for n in _slowest(lead.lengths)
        ],
        left_out=steady.left_out,
        segment_medians_ns=[each and each[0] for each in by_segment],
        segment_p95s_ns=[each and each[1] for each in by_segment],
        processes=[
            ProcessSteps(
                pid,
                len(track.lengths),
                *track.quantiles,
                _mean(track.lengths),
                host,
                rank,
            )
            for (host, rank, pid), track in processes.items()
        ],
        over_time=_over_time(lead),
    )


def why_none(steady: SteadyState) -> str | None:
    if steady.lead is not None:
        return None
    if steady.only_layers:
        return (
            "The recording holds one step at most: what repeats in it is a model's layers. "
            "Record several steps to time them."
        )
    return "No loop was found. The job may have none, or the recording holds less than two steps."


def place(track: Track, index: int) -> str | None:
    """The range that made a step slow."""
    name = range_names.name_of(track.grew(index) or "")
    return (
        name if name and (name != track.step or not range_names.is_clearly_a_step(name)) else None
    )


def table(track: Track) -> list[list[object]]:
    """The columns of `STEP_COLUMNS`."""
    indexes = range(len(track.lengths))
    uses: list[list[Any]] = [
        track.time(use).tolist() if track.labels else [None] * len(indexes) for use in USES
    ]
    return [
        track.numbers.tolist(),
        [track.stretches[n].place for n in track.stretch_of.tolist()],
        list(map(track.started, indexes)),
        track.lengths.tolist(),
        *uses,
    ]


def drawings(track: Track) -> tuple[Drawing | None, Drawing | None]:
    """The steps that were drawn: the nearest to the median, and the slowest if it is another."""
    drawn = [
        Drawing(drawing.duration_ns, drawing.lanes, int(track.numbers[index]))
        for index, drawing in track.by_index(lambda each: each.drawings).items()
    ]
    median, _ = track.quantiles
    typical = min(drawn, key=lambda each: abs(each.duration_ns - median), default=None)
    slowest = max(drawn, key=lambda each: each.duration_ns, default=None)
    return typical, None if slowest is typical else slowest


def period_of(track: Track, slow: Mask) -> int | None:
    """How many steps lie from one of these to the next, if that is mostly the same."""
    indexes = np.flatnonzero(slow)
    distances = np.diff(indexes)[np.diff(track.stretch_of[indexes]) == 0]
    distances = distances[distances > 1]
    if not len(distances):
        return None
    counts = np.bincount(distances)
    return int(counts.argmax()) if counts.max() >= 0.6 * len(distances) else None


def block_means(track: Track) -> Floats:
    """The mean step of a few blocks. Where slow steps recur, a block holds whole periods."""
    lengths = track.lengths
    # Half of the steps can be slow, and then the median is one of them.
    slow = lengths > SLOW_FACTOR * np.percentile(lengths, 25)
    count = int(np.count_nonzero(slow))
    period = period_of(track, slow) or (len(lengths) // count if count >= 3 else 1)
    period = period if len(lengths) >= 3 * period else 1
    size = period * -(-(len(lengths) // period) // MAX_BLOCKS)
    means: Floats = lengths[: len(lengths) // size * size].reshape(-1, size).mean(axis=1)
    return means


def _over_time(track: Track) -> list[StepPoint]:
    sizes = track.by_block(np.ones_like(track.lengths))
    firsts = np.cumsum(sizes) - sizes
    return [
        StepPoint(
            track.stretches[track.stretch_of[first]].place,
            round(float(track.seconds[first]), 6),
            float(np.median(lengths)),
            _mean(lengths),
        )
        for first, lengths in zip(firsts, np.split(track.lengths, firsts[1:]), strict=True)
    ]


def _slowest(lengths: Integers) -> list[int]:
    some = np.argpartition(-lengths, min(MAX_SLOWEST, len(lengths)) - 1)[:MAX_SLOWEST]
    return sorted(some.tolist(), key=lambda index: (-lengths[index], index))


def _mean(lengths: Integers) -> float:
    return round(float(lengths.mean()), 1)
