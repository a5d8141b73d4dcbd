"""How busy a GPU was from moment to moment, to be laid beside the Python stacks of that time."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dsw_agent.report.summary.arrays import Floats

NOT_SAMPLED = 255
IDLE_PERCENT = 2  # an idle GPU still shows a percent now and then
WORKING_SHARE = 0.005  # of a segment's time; a GPU with less is not in use
STALL_SECONDS = 2


class Busy(Struct):
    started: float  # a Unix time
    bin_seconds: float
    percent: NDArray[np.uint8]  # of each bin, the time with a kernel or a copy

    @property
    def ended(self) -> float:
        return self.started + self.bin_seconds * len(self.percent)

    @property
    def edges(self) -> Floats:
        return self.started + self.bin_seconds * np.arange(len(self.percent) + 1.0)

    @property
    def sampled_percent(self) -> Floats:
        """NaN where samples were lost."""
        return np.where(self.percent == NOT_SAMPLED, np.nan, self.percent)

    @property
    def works(self) -> bool:
        return bool(np.nan_to_num(self.sampled_percent).mean() >= 100 * WORKING_SHARE)

    def idle_at(self, moments: Floats) -> tuple[Floats, Floats]:
        """At each moment: the idle seconds so far, and the share of idle time right then."""
        idle = np.nan_to_num(1 - self.sampled_percent / 100)
        so_far = np.append(0, np.cumsum(idle)) * self.bin_seconds
        bins = ((moments - self.started) / self.bin_seconds).astype(int).clip(0, len(idle) - 1)
        return np.interp(moments, self.edges, so_far), idle[bins]
