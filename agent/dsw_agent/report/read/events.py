"""The events of one segment, in the same columns whichever profiler recorded them.

A reader fills an `Events`, and no later stage knows a schema. Times are nanoseconds.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dsw_agent.report.range_names import fold, number_in
from dsw_agent.report.read.spool import Spool
from dsw_agent.report.summary.arrays import Integers, Numbering, distinct, groups
from dsw_agent.report.summary.samples import Samples
from dsw_agent.report.summary.segment import Device, Summary
from dsw_agent.report.summary.tree import MAX_DEPTH, Tree

LAUNCH_CALL = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")


class Kind(NamedTuple):
    """One name of GPU work."""

    table: str  # "kernels", "graphs" or "memory"
    name: str  # copies are named as in `nsys stats`
    pageable: bool = False


class OpenRange(NamedTuple):
    """A range that had not ended when the recording did."""

    pid: int
    tid: int
    name: str  # as in the tree
    start: int
    number: int


class Events:
    """What a reader knows of the segment as a whole goes straight into `summary`."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.summary = Summary()
        self.recorded: tuple[int, int] | None = None  # the first and last moment
        self.cuts_steps = False  # the profiler starts and stops at any moment of a step
        self.devices: dict[int, Device] = {}
        self.gpus_guessed = False  # which GPU ran a kernel is not sure
        self.kinds = Numbering[Kind]()
        self.work: Counter[tuple[int, int]] = Counter()  # by GPU and process
        self.call_names = Numbering[str]()
        self.pids: set[int] = set()
        self.tree = Tree([])
        self.open_ranges: list[OpenRange] = []
        self.operators: set[str] = set()  # names of ranges that are not the user's
        self.model_calls: list[tuple[int, int]] = []  # the start and end of each `nn.Module` call
        self.samples: dict[int, Callable[[], Samples | None]] = {}  # by GPU, loaded on demand
        self.samples_joined = False  # they come from another file, so they cannot be fitted
        self._range_names = Numbering[str]()
        self._ranges: dict[tuple[int, int], list[Integers]] = {}

    def add_work(self, gpu: int, pid: int, *columns: Integers) -> None:
        """`size` is a kernel's blocks (0 if unknown) or a copy's bytes."""
        start, end, kind, stream, size, correlation = columns
        self.spool.add(
            ("work", gpu),
            start=start,
            end=end,
            kind=kind.astype(np.int32),
            stream=stream.astype(np.int32),
            size=size,
            correlation=correlation.astype(np.uint32),
            pid=np.full(len(start), pid, np.int32),
        )
        self.work[gpu, pid] += len(start)
        self.pids.add(pid)

    def add_calls(self, table: str, names: list[str], *columns: Integers) -> None:
        """`table` is "cuda_api" or "osrt". `name` is a place in `names`."""
        start, end, name, pid, tid, correlation = columns
        tally = self.summary.tallies[table]
        tally.add(tally.names.of(names)[name], end - start)
        kept = {"start": start, "end": np.maximum(start, end)}
        kept["name"] = self.call_names.of(names).astype(np.int32)[name]
        if table == "cuda_api":
            kept |= {"tid": tid.astype(np.int32), "correlation": correlation.astype(np.uint32)}
        # Other threads wait in OS calls all the time, which says nothing about the job.
        for owner, rows in groups(pid if table == "cuda_api" else np.where(pid == tid, pid, 0)):
            if owner > 0:
                self.spool.add((table, owner), **{n: column[rows] for n, column in kept.items()})
                self.pids.add(owner)

    def add_ranges(
        self, pid: int, tid: int, name_of: Callable[[int], str], table: Integers
    ) -> None:
        """The table's rows are starts, ends, ids of names, and whether each may overlap others.

        The main thread's tid is the pid. A name begins with its domain and a colon, if it has one.
        """
        starts, ends, ids, free = table
        present, places = distinct(ids)
        if names := list(map(name_of, present)):
            tally = self.summary.tallies["nvtx"]
            tally.add(tally.names.of(names)[places], ends - starts)
            folded = self._range_names.of(map(tree_name, names))[places]
            numbers = np.array(list(map(number_in, names)))[places]
            rows = starts, np.maximum(starts, ends), folded, numbers, free
            self._ranges.setdefault((pid, tid), []).append(np.stack(rows))
            self.pids.add(pid)

    def finish_ranges(self) -> None:
        self.tree = Tree(list(self._range_names))
        for pid, tid in sorted(self._ranges, key=lambda ids: (ids[0] != ids[1], ids)):
            self.tree.add(pid, tid, np.concatenate(self._ranges.pop((pid, tid)), axis=1))
        if self.tree.too_deep:
            self.summary.warnings.append(
                f"Ranges more than {MAX_DEPTH} levels deep are not in the tree. "
                "Check that every push has its pop."
            )


def tree_name(name: str) -> str:
    """The name in the tree, from `domain:text`."""
    return fold(name.removeprefix(":"))
