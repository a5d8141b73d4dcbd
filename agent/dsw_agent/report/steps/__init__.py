"""Finds the steps: the turns of the job's main loop. This is the one place that chooses them."""

from typing import NamedTuple

import numpy as np

from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import Work
from dsw_agent.report.steps import from_kernels, layers
from dsw_agent.report.steps.from_ranges import Ranges
from dsw_agent.report.steps.loop import Loop
from dsw_agent.report.steps.sequence import Sequence
from dsw_agent.report.summary.arrays import Integers


class Found(NamedTuple):
    loop: Loop | None
    only_layers: bool = False  # something repeats, but it is less than a step
    later_loop: tuple[int, int] | None = None  # the start and end of a loop after the steps


def find(events: Events, pid: int, work: Work | None, waits: Integers, wanted: str | None) -> Found:
    """`waits` has the moments at which the CPU synchronized. `wanted` is the user's `--step`."""
    ranges = Ranges(events, pid, work)
    marked = ranges.named(wanted) if wanted else ranges.clear_step()
    if work is None:
        return Found(marked or (None if wanted else ranges.outermost() or ranges.of_pytorch()))

    sequence = Sequence(work)
    loop, only_layers = marked, False
    if marked is None and not wanted:
        turns = from_kernels.main_loop(sequence)
        only_layers = turns is not None and layers.are_layers(
            turns, sequence, ranges, events, waits
        )
        if turns is not None and not only_layers:
            loop = ranges.name(from_kernels.steps(sequence, turns))
        # The same few kernels can repeat many times in a step. Only a range can show that.
        if not only_layers and not (turns and turns.is_surely_a_step):
            outer = ranges.outermost()
            if outer and (loop is None or 2 * len(outer.edges) <= len(loop.edges) + 1):
                loop = outer
    if loop is None:
        return Found(None, only_layers)
    # What follows the last start is first of all the last step, whose layers repeat too.
    last_end = loop.edges[-1] + 1.2 * np.median(np.diff(loop.edges))
    return Found(loop, False, from_kernels.loop_after(sequence, int(last_end)))
