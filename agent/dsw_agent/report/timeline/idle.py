"""Gives each gap in a GPU's work its cause."""

from typing import NamedTuple

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import COPY, UNKNOWN, Work
from dsw_agent.report.steps.loop import Loop
from dsw_agent.report.summary.arrays import Integers, Mask
from dsw_agent.report.summary.intervals import cut
from dsw_agent.report.summary.segment import Role
from dsw_agent.report.timeline.calls import Calls
from dsw_agent.report.timeline.cells import Cells
from dsw_agent.report.timeline.labels import Labels

# "queued" is a wait for something else than the CPU, such as another stream or GPU.
CAUSES = ("launches", "sync", "allocator", "input", "cpu", "queued")
LAUNCHES, SYNC, ALLOCATOR, INPUT, CPU, QUEUED = range(len(CAUSES))

TINY_NS = 5_000  # what the GPU itself needs between two kernels
SHORT_NS = 50_000  # what a framework needs to launch one kernel
LONG_NS = 1_000_000
MANY_GAPS = 10  # in a step
MANY_WAITS = 4  # in a step; one or two are a loss that is printed and a batch that is copied
_CHECKPOINT_BYTES = 1 << 20


class Gaps(NamedTuple):
    """Those that are not tiny, with their causes."""

    starts: Integers
    ends: Integers
    causes: Integers


class _Evidence(NamedTuple):
    starts: Integers
    ends: Integers
    between_launches: Mask  # of short work
    queued: Mask  # the next kernel had been launched in good time
    before_input: Mask
    while_saving: Mask  # in a step that copies far more to the host than the others do


def label(events: Events, work: Work, calls: Calls, loop: Loop | None, into: Labels) -> Gaps:
    labels = into.numbers.of(f"idle/{cause}" for cause in CAUSES)
    pid = work.pids[0]
    ranges = events.tree.innermost(pid, (loop and loop.thread) or pid)
    inner_edges = into.cells.edges[1:-1]
    # Nothing launches a page fault's migration.
    of_tiny = labels[np.where(work.named("Unified"), CPU, LAUNCHES)]
    for starts, gaps, kinds in work.pieces("start", "gap", "kind"):
        tiny = np.flatnonzero((gaps > 0) & (gaps < TINY_NS))
        rows, opens, closes, cells = cut(starts[tiny] - gaps[tiny], starts[tiny], inner_edges)
        into.add_time(of_tiny[kinds[tiny[rows]]], cells, ranges.at(opens), closes - opens)

    seen = _evidence(work, into.cells)
    causes = _causes(seen, calls, into.cells, loop)
    # The range that the CPU is in can say more than the gap's place in the step.
    rows, starts, ends, places = cut(seen.starts, seen.ends, ranges.bounds)
    paths, causes = ranges.paths[places], causes[rows]
    names = [*events.tree.paths, ""]
    loads = np.array(list(map(range_names.is_loading, names)))
    no_input = np.array(list(map(range_names.is_other_work, names)))
    causes[(causes == INPUT) & no_input[paths]] = CPU
    causes[loads[paths] & (causes != QUEUED)] = INPUT

    rows, opens, closes, cells = cut(starts, ends, inner_edges)
    rest = calls.allocating.uncovered(opens, closes)
    allocating = closes - opens - rest
    into.add_time(labels[causes[rows]], cells, paths[rows], rest)
    into.add_time(np.full(len(rows), labels[ALLOCATOR]), cells, paths[rows], allocating)
    causes[rows[allocating > rest]] = ALLOCATOR
    return Gaps(starts, ends, causes)


def _evidence(work: Work, cells: Cells) -> _Evidence:
    is_download, is_migration = work.named("Device-to-Host"), work.named("Unified")
    downloaded = np.zeros(len(cells.roles), np.int64)
    none = np.zeros(1, bool)
    found = [[np.array([cells.edges[0]]), np.array([work.first]), none, none, none]]
    last = [work.first, work.first]
    for piece in work.pieces("start", "end", "kind", "size", "gap", "launched"):
        starts, ends, kinds, sizes, gaps, launched = piece
        downloads = is_download[kinds]
        np.add.at(downloaded, cells.holding(starts[downloads]), sizes[downloads])
        rows = np.flatnonzero(gaps >= TINY_NS)
        opened, closed = (np.append(*pair)[rows] for pair in zip(last, (starts, ends), strict=True))
        last = [starts[-1], ends[-1]]
        # A batch's first copy can be its few labels, or follow a memset.
        is_input = np.append(work.is_input(kinds, sizes), [False] * 2)
        is_copy = np.append(work.uses[kinds] == COPY, False)
        soon = is_input[rows + 1] | is_copy[rows + 1] & is_input[rows + 2]
        found.append(
            [
                starts[rows] - gaps[rows],
                starts[rows],
                (closed - opened < LONG_NS) & ~is_migration[kinds[rows]],
                (launched[rows] != UNKNOWN) & (launched[rows] < opened) & ~is_copy[rows],
                is_input[rows] | is_copy[rows] & soon,
            ]
        )
    if cells.edges[-1] > work.last:  # the last step can end after its work does
        found.append([np.array([work.last]), cells.edges[-1:], none, none, none])
    starts, ends, short, queued, batch = map(np.concatenate, zip(*found, strict=True))
    usual = np.median(downloaded[cells.steps]) if len(cells.steps) else 0
    saves = downloaded > 2 * usual + _CHECKPOINT_BYTES
    return _Evidence(starts, ends, short, queued, batch, saves[cells.holding(starts - 1)])


def _causes(seen: _Evidence, calls: Calls, cells: Cells, loop: Loop | None) -> Integers:
    lengths = seen.ends - seen.starts
    is_step = cells.roles == Role.STEP
    in_steps = is_step[cells.holding(seen.starts)] if loop else np.ones(len(lengths), bool)
    steps = np.count_nonzero(is_step) or 5  # with no steps, the whole is taken for a few

    def per_step(gaps: Mask) -> float:
        return np.count_nonzero(gaps & in_steps) / steps

    causes = np.full(len(lengths), CPU)
    short = (lengths < LONG_NS) & seen.between_launches
    causes[short if per_step(short) >= MANY_GAPS else short & (lengths < SHORT_NS)] = LAUNCHES
    causes[seen.queued & (lengths >= SHORT_NS)] = QUEUED

    # A wait counts if it began while the GPU worked or just after, and ended in the gap.
    opens, closes = calls.synchronizing
    gap = np.searchsorted(seen.ends, closes).clip(max=len(lengths) - 1)
    waited = np.zeros(len(lengths), bool)
    waited[gap[(closes >= seen.starts[gap]) & (opens <= seen.starts[gap] + SHORT_NS)]] = True
    if per_step(waited := waited & ~seen.queued) >= MANY_WAITS:
        causes[waited] = SYNC

    if loop is not None:
        causes[_before_a_batch(seen, cells, loop) & ~seen.while_saving] = INPUT
    return causes


def _before_a_batch(seen: _Evidence, cells: Cells, loop: Loop) -> Mask:
    """Long gaps between two steps, or before a step's first copy to the GPU."""
    lengths = (seen.ends - seen.starts) * ~seen.queued
    long = lengths >= LONG_NS
    next_edge = loop.edges[np.searchsorted(loop.edges, seen.starts).clip(max=len(loop.edges) - 1)]
    between = long & (seen.starts <= next_edge) & (next_edge <= seen.ends)
    first_copy = np.zeros(len(long), bool)
    copies = np.flatnonzero(seen.before_input)
    first_copy[copies[np.unique(cells.holding(seen.ends[copies]), return_index=True)[1]]] = True
    # A rare pause between steps, with no batch after it, is more likely a log or a save.
    usual = loop.sure_starts and 2 * np.count_nonzero(between) >= len(loop.edges) - 1
    # A copy is evidence enough for a shorter gap, if that is a good part of a short step.
    first_copy &= long | (lengths >= max(4 * SHORT_NS, float(np.median(np.diff(loop.edges))) / 10))
    found: Mask = first_copy | between & (seen.before_input | usual)
    return found
