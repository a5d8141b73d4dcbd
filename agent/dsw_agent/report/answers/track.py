"""Some blocks of one GPU, or of one process, through all of its segments."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from dsw_agent.report.answers.recording import GpuId, Part
from dsw_agent.report.range_names import SEPARATOR
from dsw_agent.report.summary.arrays import Floats, Integers, Mask
from dsw_agent.report.summary.segment import Blocks, Role, Timeline

Row = dict[str, Integers]  # by column, with a value for each block
Value = TypeVar("Value")


class Stretch(NamedTuple):
    """One segment's part of a track."""

    place: int  # among the segments that were read
    part: Part
    timeline: Timeline
    blocks: Mask  # those that are in the track

    @property
    def sizes(self) -> Integers:
        """The cells in each block."""
        return np.diff(self.timeline.blocks, append=len(self.timeline.roles))

    @property
    def cells(self) -> Mask:
        return np.repeat(self.blocks, self.sizes)


class Track:
    def __init__(self, stretches: list[Stretch], step: str | None) -> None:
        self.stretches, self.step = stretches, step
        _, part, timeline, _ = stretches[0]
        self.id: GpuId = part.id_of(timeline.gpu)
        self.pid = timeline.pid
        self._cells = [stretch.cells for stretch in stretches]
        counts = [int(np.count_nonzero(cells)) for cells in self._cells]
        # For each stretch, its cells' places in the track:
        self.rows = [slice(*pair) for pair in pairwise(accumulate(counts, initial=0))]
        # For each cell:
        self.lengths = self._joined(lambda each: np.diff(each.edges))
        self.is_step: Mask = self._joined(lambda each: each.roles) == Role.STEP
        self.stretch_of = np.repeat(np.arange(len(stretches), dtype=np.int32), counts)
        # For each block:
        sizes = [stretch.sizes[stretch.blocks] for stretch in stretches]
        self.block_stretch = np.repeat(np.arange(len(stretches)), list(map(len, sizes)))
        self._firsts = np.cumsum(np.concatenate([[0], *sizes]))[:-1]

    def by_block(self, values: Integers) -> Integers:
        return np.add.reduceat(values, self._firsts, dtype=np.int64)

    def time(self, label: str) -> Integers:
        """For each cell, the time with this label or with a label below it."""
        chosen = (ns for name, ns in self.labels.items() if is_under(name, label))
        return sum(chosen, np.zeros_like(self.lengths))

    @cached_property
    def labels(self) -> dict[str, Integers]:
        def of(label: str) -> Integers:
            return self._joined(lambda each: each.time.get(label, 0 * each.numbers))

        return {label: of(label) for stretch in self.stretches for label in stretch.timeline.time}

    @cached_property
    def waiting(self) -> Integers | None:
        if all(stretch.timeline.waiting is None for stretch in self.stretches):
            return None
        return self._joined(lambda each: 0 * each.numbers if each.waiting is None else each.waiting)

    @cached_property
    def numbers(self) -> Integers:
        """The job's own numbers for its steps, or else a count from 0."""
        own = self._joined(lambda each: each.numbers)
        increase = np.concatenate([own[rows][1:] > own[rows][:-1] for rows in self.rows])
        if own.min() >= 0 and (not len(increase) or increase.mean() > 0.5):
            return own
        counted, before = [], 0
        for stretch, cells in zip(self.stretches, self._cells, strict=True):
            count = np.cumsum(stretch.timeline.roles == Role.STEP)
            counted.append(before + count[cells] - 1)
            before += int(count[-1])
        return np.concatenate(counted)

    @cached_property
    def seconds(self) -> Floats:
        """When each cell began, counted from the start of its segment."""
        starts = self._joined(lambda each: each.edges[:-1])
        for stretch, rows in zip(self.stretches, self.rows, strict=True):
            starts[rows] -= stretch.part.summary.origin_ns
        return starts / 1e9

    def started(self, index: int) -> float | None:
        began = self.stretches[self.stretch_of[index]].part.summary.started
        return None if began is None else round(began + float(self.seconds[index]), 6)

    def grew(self, index: int) -> str | None:
        """The range that made a step slow; "" if none did, and None if that is not known."""
        return self._grew.get(index)

    def by_index(self, found: Callable[[Timeline], dict[int, Value]]) -> dict[int, Value]:
        """What the timelines keep for a few of their cells, by those cells' places in the track."""
        return {
            int(rows.start + np.count_nonzero(cells[:cell])): value
            for stretch, rows, cells in zip(self.stretches, self.rows, self._cells, strict=True)
            for cell, value in found(stretch.timeline).items()
            if cells[cell]
        }

    @cached_property
    def _grew(self) -> dict[int, str]:
        return self.by_index(lambda each: each.grew)

    @cached_property
    def quantiles(self) -> tuple[float, float]:
        return quantiles(self.lengths)

    def key(self, path: str) -> str:
        """A path from the step on. A range around the steps is missing from most segments."""
        names = path.split(SEPARATOR)
        return SEPARATOR.join(names[names.index(self.step) :]) if self.step in names else path

    @cached_property
    def ranges(self) -> dict[str, Row]:
        return self._rows(lambda each: each.ranges, self.key)

    @cached_property
    def work(self) -> dict[str, Row]:
        """By label and name."""
        return self._rows(lambda each: each.work, str)

    @cached_property
    def kernels(self) -> dict[str, Row]:
        """By name; graphs too."""
        return self._rows(
            lambda each: each.work,
            lambda name: None if name.startswith("copy") else name.partition(SEPARATOR)[2],
        )

    @cached_property
    def places(self) -> dict[str, Row]:
        """By label and path."""

        def key(name: str) -> str:
            label, _, path = name.partition(SEPARATOR)
            return label + SEPARATOR + self.key(path)

        return self._rows(lambda each: each.places, key)

    @cached_property
    def idle_calls(self) -> dict[str, Row]:
        return self._rows(lambda each: each.idle_calls, str)

    def _joined(self, column: Callable[[Timeline], Integers]) -> Integers:
        pairs = zip(self.stretches, self._cells, strict=True)
        return np.concatenate([column(stretch.timeline)[cells] for stretch, cells in pairs])

    def _rows(
        self, table: Callable[[Timeline], Blocks], key: Callable[[str], str | None]
    ) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for place, stretch in enumerate(self.stretches):
            blocks = table(stretch.timeline)
            columns = {name: sums[:, stretch.blocks] for name, sums in blocks.columns.items()}
            used = np.flatnonzero(sum(sums.any(axis=1) for sums in columns.values()))
            own = slice(*np.searchsorted(self.block_stretch, [place, place + 1]))
            for number in used.tolist():
                if (name := key(blocks.names[number])) is not None:
                    if name not in rows:
                        rows[name] = {column: np.zeros_like(self._firsts) for column in columns}
                    for column, sums in columns.items():
                        rows[name][column][own] += sums[number]
        return rows


def is_under(label: str, outer: str) -> bool:
    return f"{label}/".startswith(f"{outer}/")


def quantiles(lengths: Integers) -> tuple[float, float]:
    """The median and p95."""
    median, high = np.percentile(lengths, [50, 95]).round(1).tolist()
    return median, high
