"""Which steps are far slower than the others, and what takes the extra time?"""

from typing import NamedTuple

import numpy as np

from dsw_agent.report.answers.track import Track
from dsw_agent.report.summary.arrays import Mask
from dsw_agent.report.timeline.cells import SLOW_FACTOR

_ENOUGH_FOR_A_TREND = 30  # steps


class SlowSteps(NamedTuple):
    cells: Mask
    median_ns: float
    excess_ns: float  # beyond the median, in all
    by_label: dict[str, float]  # the excess; empty without GPU work


def of(track: Track) -> SlowSteps | None:
    if not track.is_step.any():
        return None
    lengths = track.lengths[track.is_step]
    median = track.quantiles[0] if track.is_step.all() else float(np.median(lengths))
    # The late steps of a slowdown are all slow, so each third has its own usual length.
    parts = np.array_split(lengths, 3 if len(lengths) >= _ENOUGH_FOR_A_TREND else 1)
    usual = [max(float(np.median(part)), median) for part in parts]
    found = [part > SLOW_FACTOR * ns for part, ns in zip(parts, usual, strict=True)]
    slow = track.is_step.copy()
    slow[track.is_step] = np.concatenate(found)
    if not slow.any():
        return None
    excess = sum(
        float((part[rows] - ns).sum()) for part, rows, ns in zip(parts, found, usual, strict=True)
    )
    growth = {
        label: max(0.0, float(ns[slow].sum() - ns[track.is_step & ~slow].mean() * slow.sum()))
        for label, ns in track.labels.items()
    }
    scale = excess / max(sum(growth.values()), 1)
    return SlowSteps(slow, median, excess, {label: ns * scale for label, ns in growth.items()})
