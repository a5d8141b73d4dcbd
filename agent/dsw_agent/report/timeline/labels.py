"""The labels of one timeline, and their sums."""

import numpy as np

from dsw_agent.report.kernel_classes import PRODUCTS, classify, is_unfused
from dsw_agent.report.range_names import SEPARATOR
from dsw_agent.report.read.events import Kind
from dsw_agent.report.summary.arrays import Integers, Numbering
from dsw_agent.report.summary.segment import Timeline
from dsw_agent.report.summary.sums import Sums
from dsw_agent.report.timeline.cells import SLOW_FACTOR, Cells

SMALL_GRID = "small_grid"
_LABELS = 128  # more than there can be


def label_of(kind: Kind) -> str:
    if kind.table == "memory":
        if "Unified" in kind.name:
            return "copy/unified"
        if "Host" in kind.name:
            return "copy/pageable" if kind.pageable else "copy/not_overlapped"
        return "copy/on_device"
    if kind.table == "graphs":
        return "compute/graph"
    name, precision = classify(kind.name)
    if name == "communication":
        return name
    detail = "unfused" if name == "elementwise" and is_unfused(kind.name) else precision
    return f"compute/{name}/{detail}" if detail else f"compute/{name}"


def can_have_a_small_grid(label: str) -> bool:
    """Libraries choose their grids with care, and communication wants few blocks."""
    return label.startswith("compute/") and label.split("/")[1] not in (*PRODUCTS, "graph")


class Labels:
    def __init__(self, cells: Cells) -> None:
        self.numbers = Numbering[str]()
        self.cells = cells
        self._block_of = cells.block_of
        self._time = Sums(len(cells.roles), "total")
        self._work = Sums(len(cells.blocks), "total", "count", "size", "owned")
        self._places = Sums(len(cells.blocks), "total")
        self._is_slow = np.zeros(len(cells.roles), bool)
        if len(steps := cells.steps):
            self._is_slow[steps] = cells.lengths[steps] > SLOW_FACTOR * np.median(
                cells.lengths[steps]
            )

    def add_time(self, labels: Integers, cells: Integers, paths: Integers, ns: Integers) -> None:
        self._time.add(labels, cells, total=ns)
        # What makes a step slow has a finding of its own, and is not the place of the others.
        ns = ns * (~self._is_slow[cells] | (labels == self.numbers["idle/input"]))
        self._places.add((paths + 1) * _LABELS + labels, self._block_of[cells], total=ns)

    def add_work(
        self, labels: Integers, cells: Integers, kinds: Integers, **values: Integers | int
    ) -> None:
        self._work.add(kinds * _LABELS + labels, self._block_of[cells], **values)

    def store(self, kinds: list[Kind], paths: list[str], into: Timeline) -> None:
        labels, paths = list(self.numbers), ["", *paths]
        time = self._time.blocks(labels.__getitem__)
        into.time = dict(zip(time.names, time.columns["total"], strict=True))
        into.work = self._work.blocks(
            lambda key: labels[key % _LABELS] + SEPARATOR + kinds[key // _LABELS].name
        )
        into.places = self._places.blocks(
            lambda key: labels[key % _LABELS] + SEPARATOR + paths[key // _LABELS]
        )
