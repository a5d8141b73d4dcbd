"""Labels the time in which a GPU works."""

import numpy as np

from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import COMMUNICATION, COMPUTE, COPY, UNKNOWN, Work
from dsw_agent.report.summary.arrays import Integers, Mask
from dsw_agent.report.summary.intervals import LONG_AGO, cut, without_overlap
from dsw_agent.report.summary.segment import Device
from dsw_agent.report.timeline.labels import SMALL_GRID, Labels, can_have_a_small_grid, label_of

LONG_KERNEL_NS = 100_000  # a shorter one is over before more blocks could help


def label(events: Events, work: Work, into: Labels) -> None:
    for use in (COMPUTE, COMMUNICATION, COPY):
        if work.has(use):
            _label_use(events, work, use, into)


def _label_use(events: Events, work: Work, use: int, into: Labels) -> None:
    names = list(map(label_of, work.kinds))
    usual = into.numbers.of(names)
    small = into.numbers.of(
        f"compute/{SMALL_GRID}" if can_have_a_small_grid(n) else n for n in names
    )
    multiprocessors = events.devices.get(work.gpu, Device()).multiprocessors
    hidden_by = work.busy(use - 1) if use != COMPUTE else None
    pid, reached = work.pids[0], LONG_AGO
    for piece in work.pieces("start", "end", "kind", "size", "launched", "tid", "pid"):
        if not (rows := work.uses[piece[2]] == use).any():
            continue
        starts, ends, kinds, sizes, launched, tids, pids = (
            piece if rows.all() else [column[rows] for column in piece]
        )
        kinds = kinds.astype(np.int64)
        opens, closes = without_overlap(starts, ends, reached)
        reached = int(closes[-1])
        is_small = (sizes > 0) & (2 * sizes <= multiprocessors) & (ends - starts >= LONG_KERNEL_NS)
        labels = np.where(is_small & _run_alone(starts, ends, opens), small[kinds], usual[kinds])
        paths = events.tree.places(pid, tids, launched)
        paths[(launched == UNKNOWN) | (pids != pid)] = -1

        rows, opens, closes, cells = cut(opens, closes, into.cells.edges[1:-1])
        owned = hidden_by.uncovered(opens, closes) if hidden_by else closes - opens
        into.add_time(labels[rows], cells, paths[rows], owned)
        into.add_work(labels[rows], cells, kinds[rows], owned=owned)
        totals = {"total": ends - starts, "size": sizes}
        into.add_work(labels, into.cells.holding(starts), kinds, count=1, **totals)


def _run_alone(starts: Integers, ends: Integers, opens: Integers) -> Mask:
    """Kernels on other streams can fill the rest of the GPU."""
    alone: Mask = (opens == starts) & (np.append(starts[1:], ends[-1]) >= ends)
    return alone
