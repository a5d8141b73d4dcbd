"""Which steps are far slower than the others, and what takes the extra time?"""

from typing import NamedTuple

import numpy as np

from dsw_agent.report.answers.track import Track
from dsw_agent.report.summary.arrays import Mask
from dsw_agent.report.timeline.cells import SLOW_FACTOR


class SlowSteps(NamedTuple):
    cells: Mask
    median_ns: float
    excess_ns: float  # beyond the median, in all
    by_label: dict[str, float]  # the excess; empty without GPU work


def of(track: Track) -> SlowSteps | None:
    if not track.is_step.any():
        return None
    median = float(np.median(track.lengths[track.is_step]))
    if not (slow := track.is_step & (track.lengths > SLOW_FACTOR * median)).any():
        return None
    excess = float((track.lengths[slow] - median).sum())
    growth = {
        label: max(0.0, float(ns[slow].sum() - ns[track.is_step & ~slow].mean() * slow.sum()))
        for label, ns in track.labels.items()
    }
    scale = excess / max(sum(growth.values()), 1)
    return SlowSteps(slow, median, excess, {label: ns * scale for label, ns in growth.items()})
