"""A timeline's ranges: their sums in each block, and which of them grew in a slow step."""

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.summary.arrays import Integers, sorted_by, sums_by
from dsw_agent.report.summary.intervals import Union
from dsw_agent.report.summary.segment import Blocks
from dsw_agent.report.summary.sums import Sums
from dsw_agent.report.summary.tree import Calls, Tree
from dsw_agent.report.timeline.cells import Cells

SLOWEST = 20  # steps, in which the range that grew is looked for


def blocks(tree: Tree, pids: list[int], cells: Cells, waiting: Union | None) -> Blocks:
    size = len(cells.blocks)
    sums = Sums(size, "total", "count", "waiting", "medians")
    edges = cells.cpu_edges[cells.blocks[1:]]
    for starts, ends, paths, _ in (calls for pid in pids for calls in tree.calls(pid)):
        durations = ends - starts
        places = np.searchsorted(edges, starts + durations // 2, side="right")
        waited = durations - waiting.uncovered(starts, ends) if waiting else 0
        sums.add(paths, places, total=durations, count=1, waiting=waited)
        keys, ordered = sorted_by(paths * size + places, durations)
        first = np.flatnonzero(np.diff(keys, prepend=-1))
        counts = np.diff(first, append=len(keys))
        medians = (ordered[first + (counts - 1) // 2] + ordered[first + counts // 2]) // 2
        sums.add(keys[first] // size, keys[first] % size, medians=medians * counts)
    return sums.blocks(list(tree.paths).__getitem__)


def that_grew(tree: Tree, calls: Calls | None, cells: Cells) -> dict[int, str]:
    """By cell: the innermost range that has half of what the step took beyond a typical one."""
    if calls is None or len(steps := cells.steps) < 2:
        return {}
    paths, lengths = list(tree.paths), cells.lengths
    reached = np.maximum.accumulate(calls.ends)

    def time_in(cell: int) -> Integers:
        since, until = cells.edges[cell : cell + 2]
        rows = slice(np.searchsorted(reached, since), np.searchsorted(calls.starts, until))
        inside = calls.ends[rows].clip(since, until) - calls.starts[rows].clip(since, until)
        return sums_by(calls.paths[rows], inside, len(paths))

    ranked = steps[np.argsort(lengths[steps], kind="stable")].tolist()
    typical = ranked[max((len(ranked) - 1) // 2 - 2, 0) : (len(ranked) + 1) // 2]
    usual = np.median([time_in(cell) for cell in typical], axis=0)
    grew = {}
    for cell in ranked[len(ranked) // 2 :][-SLOWEST:]:
        growth, excess = time_in(cell) - usual, lengths[cell] - lengths[typical[-1]]
        amounts = {paths[n]: float(growth[n]) for n in np.flatnonzero(2 * growth >= excess)}
        if 10 * excess >= lengths[typical[-1]]:
            grew[cell] = range_names.innermost(amounts, excess / 2) or ""
    return grew
