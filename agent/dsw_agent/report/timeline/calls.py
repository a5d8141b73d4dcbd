"""What one process's CUDA and OS calls say about the GPU's time."""

import re

import numpy as np

from dsw_agent.report.read.events import LAUNCH_CALL, Events
from dsw_agent.report.summary.arrays import Integers
from dsw_agent.report.summary.intervals import LONG_AGO, Union, cut, without_overlap
from dsw_agent.report.summary.segment import Blocks
from dsw_agent.report.summary.sums import Sums
from dsw_agent.report.timeline.cells import Cells

FULL_QUEUE_NS = 100_000  # a launch or an asynchronous copy takes this long only if it waits
_SYNCHRONIZE = re.compile(r"cu(da)?(\w+Synchronize|Memcpy(DtoH|HtoD)?(_v2)?(_pt\w+)?$)")
_MAY_WAIT = re.compile(rf"{LAUNCH_CALL.pattern}|cu(da)?(Memcpy|Memset|Free)")
ALLOCATE = re.compile(
    r"cuda(Malloc|Free|Host(Alloc|Register|Unregister))|cuMem(Alloc|Free|HostAlloc|Create|Map|Unmap"
    r"|Release|SetAccess)"
)


class Calls:
    def __init__(self, events: Events, pid: int) -> None:
        self._spool, self._pid = events.spool, pid
        self._names = list(events.call_names)
        self.recorded = next(self._spool.pieces(("cuda_api", pid), "name"), None) is not None
        self.synchronizing = self._matching(_SYNCHRONIZE)  # starts and ends
        self.allocating = Union(*self._matching(ALLOCATE))
        waits = np.concatenate(
            [self.synchronizing, self._matching(_MAY_WAIT, FULL_QUEUE_NS)], axis=1
        )
        self.waiting = Union(*waits)

    def waiting_in(self, cells: Cells, busy: Union) -> Integers:
        """For each cell, how long the CPU waited while the GPU worked."""
        starts, ends = self.waiting.starts, self.waiting.ends
        totals = np.concatenate([[0], np.cumsum(busy.until(ends) - busy.until(starts))])
        whole = np.searchsorted(ends, cells.edges)
        begun = np.minimum(np.append(starts, -LONG_AGO)[whole], cells.edges)
        waited: Integers = np.diff(totals[whole] + busy.until(cells.edges) - busy.until(begun))
        return waited

    def while_idle(self, cells: Cells, busy: Union) -> Blocks:
        """Idle time goes to a CUDA call on any thread, or else to the main thread's OS call."""
        sums = Sums(len(cells.blocks), "total")
        cuda, system = ("cuda_api", self._pid), ("osrt", self._pid)
        self._add_uncovered(cuda, busy, cells, sums)
        if next(self._spool.pieces(system, "name"), None):
            starts = np.concatenate([busy.starts, self._spool.load(cuda, "start")])
            ends = np.concatenate([busy.ends, self._spool.load(cuda, "end")])
            self._add_uncovered(system, Union(starts, ends), cells, sums)
        return sums.blocks(self._names.__getitem__)

    def _add_uncovered(self, key: tuple[str, int], union: Union, cells: Cells, sums: Sums) -> None:
        edges, reached = cells.edges[np.append(cells.blocks, -1)], int(cells.edges[0])
        for starts, ends, names in self._spool.in_order(key, "start", "end", "name"):
            opens, closes = without_overlap(starts, ends, reached)
            reached = int(closes[-1])
            opens, closes = np.minimum(opens, edges[-1]), np.minimum(closes, edges[-1])
            rows, opens, closes, blocks = cut(opens, closes, edges[1:-1])
            sums.add(names[rows], blocks, total=union.uncovered(opens, closes))

    def _matching(self, pattern: re.Pattern[str], least_ns: int = 0) -> Integers:
        wanted = np.array([pattern.match(name) is not None for name in self._names], bool)
        found = [np.empty((2, 0), np.int64)]
        pieces = self._spool.pieces(("cuda_api", self._pid), "start", "end", "name")
        for starts, ends, names in pieces if wanted.any() else ():
            rows = np.flatnonzero(wanted[names] & (ends - starts >= least_ns))
            found.append(np.stack([starts[rows], ends[rows]]))
        return np.concatenate(found, axis=1)
