"""Tells a model's layers from its steps, in a recording that may hold less than one step."""

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import UNKNOWN
from dsw_agent.report.steps.from_kernels import MAX_LAYERS, Sequence, Turns
from dsw_agent.report.steps.from_ranges import Ranges
from dsw_agent.report.summary.arrays import Integers

MIN_LAYER_FAMILIES = 3  # fewer kernels that repeat are a benchmark's loop


def are_layers(
    turns: Turns, sequence: Sequence, ranges: Ranges, events: Events, synchronized: Integers
) -> bool:
    """`synchronized` has the moments at which the CPU began to wait for the GPU."""
    if len(turns.anchors) > 2 * MAX_LAYERS:  # a layer can hold two turns
        return False
    starts = sequence.starts[turns.anchors]
    launched = sequence.column("launched")[turns.anchors]
    moments = np.where(launched == UNKNOWN, starts, launched)
    first, last = moments[0], moments[-1]

    if any(start <= first and last <= end for start, end in events.model_calls):
        return True
    if turns.trains:
        return False
    for layer in ranges.repeating(range_names.LAYER.search):
        # One for each turn. Where a turn holds all layers, there are many more.
        inside = np.count_nonzero((layer.ends >= first) & (layer.starts <= last))
        if len(moments) / 2 <= inside <= len(moments) + 1 and _are_different(layer.numbers):
            return True
    if turns.takes_input or turns.holds_layers:
        return False
    for step in ranges.all(range_names.is_clearly_a_step):
        if np.any((step.starts <= first) & (last <= step.ends)):
            return bool(np.count_nonzero(turns.families) >= MIN_LAYER_FAMILIES)
    # A loop that waits for the GPU in every turn is timing or using each result.
    waits = np.count_nonzero((synchronized >= first) & (synchronized <= last))
    return int(waits) < len(turns.regular) and _has_a_beginning_and_an_end(turns, sequence)


def _are_different(numbers: Integers) -> bool:
    """`layer 0` once in each turn marks steps, but `layer 0`, `layer 1`... mark layers."""
    return len(np.unique(numbers)) > 1


def _has_a_beginning_and_an_end(turns: Turns, sequence: Sequence) -> bool:
    """Other kernels run just before the loop and just after it, as an embedding and a head do."""
    if np.count_nonzero(turns.families) < MIN_LAYER_FAMILIES:
        return False
    starts = sequence.starts
    first, last = turns.anchors[[0, -1]]
    near = (starts[last] - starts[first]) * (1 + 2 / (len(turns.anchors) - 1))
    since, until = np.searchsorted(starts, [starts[first] - near, starts[last] + near])
    around = sequence.families_in(since, turns.anchors[1]), sequence.families_in(last, until)
    return all((counts[~turns.families] > 0).any() for counts in around)
