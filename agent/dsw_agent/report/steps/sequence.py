"""The launches and the copies of input that the job's own threads make, in order.

Other copies come and go with the allocator, and a loader's threads work in bursts.
"""

import re
from functools import cached_property

import numpy as np

from dsw_agent.report.kernel_classes import classify, family
from dsw_agent.report.read.work import COPY, Work
from dsw_agent.report.summary.arrays import Integers, Mask, Numbering

_LOSS = re.compile(r"(?i)loss|cross_?entropy|mse_")


class Sequence:
    def __init__(self, work: Work) -> None:
        self.work = work
        names = Numbering[str]()
        self.family_of = names.of(family(kind.name) for kind in work.kinds)  # by kind
        self._families = len(names)
        optimizer = [classify(kind.name).name == "optimizer" for kind in work.kinds]
        self.is_optimizer = np.bincount(self.family_of, optimizer, len(names)) > 0  # by family
        self.is_input = np.bincount(self.family_of, work.uses == COPY, len(names)) > 0
        self.is_loss = self.families_named(_LOSS)

    @cached_property
    def _rows(self) -> Mask | None:
        work, drivers = self.work, [0, *self.work.drivers]
        rows = np.concatenate(
            [
                ((work.uses[kinds] != COPY) | work.is_input(kinds, sizes)) & np.isin(tids, drivers)
                for kinds, sizes, tids in work.pieces("kind", "size", "tid")
            ]
        )
        return None if rows.all() else rows

    @cached_property
    def starts(self) -> Integers:
        return self.column("start")

    @cached_property
    def kinds(self) -> Integers:
        return self.column("kind").astype(np.min_scalar_type(len(self.work.kinds)))

    def column(self, name: str) -> Integers:
        return self.work.load(name, self._rows)

    def families_in(self, first: int, after: int) -> Integers:
        """How often each family runs."""
        return np.bincount(self.family_of[self.kinds[first:after]], minlength=self._families)

    def kinds_named(self, pattern: re.Pattern[str]) -> Mask:
        return np.array([bool(pattern.search(kind.name)) for kind in self.work.kinds], bool)

    def families_named(self, pattern: re.Pattern[str]) -> Mask:
        """Those whose kernels all match."""
        others = ~self.kinds_named(pattern)
        matching: Mask = np.bincount(self.family_of, others, self._families) == 0
        return matching
