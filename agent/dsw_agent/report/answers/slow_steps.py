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
    median = float(np.median(lengths))
    usual = np.full(len(track.lengths), median)
    if len(lengths) >= _ENOUGH_FOR_A_TREND:  # the late steps of a slowdown are all slow
        thirds = np.array_split(lengths, 3)
        nearby = np.repeat(list(map(np.median, thirds)), list(map(len, thirds)))
        usual[track.is_step] = np.maximum(nearby, median)
    if not (slow := track.is_step & (track.lengths > SLOW_FACTOR * usual)).any():
        return None
    excess = float((track.lengths - usual)[slow].sum())
    growth = {
        label: max(0.0, float(ns[slow].sum() - ns[track.is_step & ~slow].mean() * slow.sum()))
        for label, ns in track.labels.items()
    }
    scale = excess / max(sum(growth.values()), 1)
    return SlowSteps(slow, median, excess, {label: ns * scale for label, ns in growth.items()})
