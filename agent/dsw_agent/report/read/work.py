"""One GPU's work in order of time, each piece with the call that launched it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsw_agent.report.kernel_classes import is_communication
from dsw_agent.report.read.events import Events
from dsw_agent.report.summary.arrays import Integers, Mask, distinct, groups, made_ahead
from dsw_agent.report.summary.intervals import LONG_AGO, Union

COMPUTE, COMMUNICATION, COPY = range(3)  # places in `USES`
UNKNOWN = LONG_AGO  # when work was launched, if that was before the segment began
MIN_INPUT_BYTES = 1024  # a smaller copy to the GPU is a scalar, not a batch


class Work:
    """Its columns are those of `Events.add_work`, "launched" and "tid", and "gap": how long the
    GPU had been idle when the piece began.
    """

    def __init__(self, events: Events, gpu: int) -> None:
        self.gpu = gpu
        self.kinds = list(events.kinds)
        self.uses = np.array(
            [COPY if k.table == "memory" else int(is_communication(k.name)) for k in self.kinds]
        )
        self.counts = np.zeros(len(self.kinds), np.int64)  # by kind
        self.pids = [pid for (number, pid), _ in events.work.most_common() if number == gpu]
        self.first, self.last = -LONG_AGO, LONG_AGO
        self._spool, self._key = events.spool, ("sorted work", gpu)
        self._sort({pid: _Launches(events, pid) for pid in self.pids})

    def pieces(self, *columns: str) -> Iterator[list[NDArray[Any]]]:
        return self._spool.pieces(self._key, *columns)

    def load(self, column: str, rows: Mask | None = None) -> NDArray[Any]:
        whole = self._spool.load(self._key, column)
        return whole if rows is None or rows.all() else whole[rows]

    def has(self, use: int) -> bool:
        return bool(self.counts[self.uses == use].any())

    def named(self, text: str) -> Mask:
        """By kind."""
        return np.array([kind.table == "memory" and text in kind.name for kind in self.kinds])

    def is_input(self, kinds: Integers, sizes: Integers) -> Mask:
        is_input: Mask = self.named("memcpy Host-to-Device")[kinds] & (sizes >= MIN_INPUT_BYTES)
        return is_input

    def busy(self, up_to: int = COPY) -> Union:
        """The time of this use and of those that take precedence over it."""
        left_out = self.counts[self.uses > up_to].any()
        rows = (self.uses <= up_to)[self.load("kind")] if left_out else None
        return Union(self.load("start", rows), self.load("end", rows))

    @cached_property
    def drivers(self) -> list[int]:
        """The threads that launch on the busiest stream. A loader's threads have their own."""
        time: Counter[int] = Counter()
        threads: dict[int, set[int]] = defaultdict(set)
        weights = self.uses == COMPUTE if self.has(COMPUTE) else self.uses >= 0
        for starts, ends, kinds, streams, tids in self.pieces(
            "start", "end", "kind", "stream", "tid"
        ):
            durations = (ends - starts) * weights[kinds]
            for stream, rows in groups(streams):
                time[stream] += int(durations[rows].sum())
                threads[stream].update(distinct(tids[rows][durations[rows] > 0])[0])
        return sorted(threads[time.most_common(1)[0][0]])

    def _sort(self, launches: dict[int, "_Launches"]) -> None:
        names = "start", "end", "kind", "stream", "size", "pid", "correlation"
        for *columns, ids in made_ahead(self._spool.in_order(("work", self.gpu), *names)):
            table = dict(zip(names, columns, strict=False))
            starts = table["start"]
            table["end"] = np.maximum(starts, table["end"])
            if starts[0] < self.first:
                self.first = self.last = int(starts[0])
            reached = np.maximum.accumulate(np.concatenate([[self.last], table["end"]]))
            table["gap"], self.last = np.maximum(starts - reached[:-1], 0), int(reached[-1])
            table["launched"], table["tid"] = np.empty_like(starts), np.empty(len(ids), np.int32)
            for pid, rows in groups(table["pid"]):
                table["launched"][rows], table["tid"][rows] = launches[pid].of(ids[rows])
            self.counts += np.bincount(table["kind"], minlength=len(self.counts))
            self._spool.add(self._key, **table)


class _Launches:
    """The CUDA calls of one process, by the id that they share with their work."""

    def __init__(self, events: Events, pid: int) -> None:
        columns = [events.spool.load(("cuda_api", pid), n) for n in ("correlation", "start", "tid")]
        if np.any(columns[0][1:] < columns[0][:-1]):
            order = np.argsort(columns[0], kind="stable")
            for place, column in enumerate(columns):
                columns[place] = column[order]
        self._ids, self._times, self._tids = columns

    def of(self, ids: Integers) -> tuple[Integers | int, Integers | int]:
        """When each was launched, and by which thread."""
        if not len(self._ids):
            return UNKNOWN, 0
        calls = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1)
        known = (self._ids[calls] == ids) & (ids != 0)
        return np.where(known, self._times[calls], UNKNOWN), self._tids[calls] * known
