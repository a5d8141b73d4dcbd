"""Tells a model's layers from its steps, in a recording that may hold less than two steps."""

import re

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import UNKNOWN
from dsw_agent.report.steps.from_kernels import MAX_LAYERS
from dsw_agent.report.steps.from_ranges import Ranges
from dsw_agent.report.steps.sequence import Sequence
from dsw_agent.report.steps.turns import Turns
from dsw_agent.report.summary.arrays import Integers

MIN_FAMILIES = 3  # of a layer; fewer kernels that repeat are a benchmark's loop
MIN_SHARE = 0.25  # of the unbroken work around it; a smaller loop is a part of something
MIN_PAUSE = 0.2  # of a turn; the next layer is launched at once
_BACKWARD = re.compile(r"(?i)backward|bprop|bwd|[dw]grad|fmha_cutlassB")
_TRAINING = re.compile(f"{_BACKWARD.pattern}|multi_tensor_apply")
_PYTORCH = re.compile("at::native::")


def are_layers(
    turns: Turns, sequence: Sequence, ranges: Ranges, events: Events, synchronized: Integers
) -> bool:
    """`synchronized` has the moments at which the CPU began to wait for the GPU."""
    launched = sequence.column("launched")[turns.anchors]
    moments = np.where(launched == UNKNOWN, sequence.starts[turns.anchors], launched)
    first, last = moments[0], moments[-1]
    if any(start <= first and last <= end for start, end in events.model_calls):
        return True
    if turns.trains:
        return False
    if _is_a_small_part(turns, sequence) or _only_copies_for_later_work(turns, sequence):
        return True
    if len(moments) > 2 * MAX_LAYERS:  # a layer can hold two turns
        return False
    for layer in ranges.repeating(range_names.LAYER.search):
        # `layer 0`, `layer 1`... one for each turn. Where a turn holds all, there are many more.
        inside = np.count_nonzero((layer.ends >= first) & (layer.starts <= last))
        if len(moments) / 2 <= inside <= len(moments) + 1 and np.ptp(layer.numbers):
            return True
    if _is_in_a_backward_pass(turns, sequence):
        return True
    if turns.takes_input or turns.has_a_loss or turns.families.sum() < MIN_FAMILIES:
        return False
    for step in ranges.all(range_names.is_clearly_a_step):
        if np.any((step.starts <= first) & (last <= step.ends)):
            return True
    waits = int(np.count_nonzero((synchronized >= first) & (synchronized <= last)))
    return not turns.holds_the_model and _look_like_layers(turns, sequence, events, waits)


def _look_like_layers(turns: Turns, sequence: Sequence, events: Events, waits: int) -> bool:
    if _is_half_of_a_training_step(turns, sequence):
        return True
    # A loop that waits for the GPU in every turn, or pauses, is timing or using each result.
    if waits >= turns.count or _pauses(turns, sequence):
        return False
    return _lies_in_other_work(turns, sequence, events)


def _is_a_small_part(turns: Turns, sequence: Sequence) -> bool:
    starts = sequence.starts
    breaks = np.flatnonzero(sequence.column("gap") >= turns.time / 2)
    first = breaks[breaks <= turns.anchors[0]].max(initial=0)
    last = breaks[breaks > turns.anchors[-1]].min(initial=len(starts)) - 1
    return not turns.holds_the_model and turns.time < MIN_SHARE * int(starts[last] - starts[first])


def _only_copies_for_later_work(turns: Turns, sequence: Sequence) -> bool:
    """Such as the weights of a model, or the samples of a batch."""
    if (turns.families & ~sequence.is_input).any():
        return False
    later = sequence.families_in(turns.anchors[-1], len(sequence.starts))
    return bool(np.count_nonzero(later[~sequence.is_input]) >= MIN_FAMILIES)


def _is_in_a_backward_pass(turns: Turns, sequence: Sequence) -> bool:
    """PyTorch's own thread for that pass launches the whole turn. A step has a forward pass too."""
    if turns.has_a_loss or not turns.families[sequence.families_named(_PYTORCH)].any():
        return False
    is_backward = sequence.kinds_named(_BACKWARD)
    if not turns.mostly(sequence.kinds, lambda kinds: bool(is_backward[kinds].any())):
        return False
    main = [0, *sequence.work.pids]  # 0 is an unknown thread
    return turns.mostly(
        sequence.column("tid"), lambda tids: tids[0] not in main and not np.ptp(tids)
    )


def _is_half_of_a_training_step(turns: Turns, sequence: Sequence) -> bool:
    """The recording has a backward pass or an optimizer that the loop lacks."""
    others = sequence.families_named(_TRAINING) & ~turns.families
    return bool(sequence.families_in(0, len(sequence.starts))[others].any())


def _pauses(turns: Turns, sequence: Sequence) -> bool:
    gaps = sequence.column("gap")[: turns.anchors[-1]]
    longest = np.maximum.reduceat(gaps, turns.anchors[:-1])
    return bool(np.median(longest / np.diff(sequence.starts[turns.anchors]).clip(1)) >= MIN_PAUSE)


def _lies_in_other_work(turns: Turns, sequence: Sequence, events: Events) -> bool:
    """On each side there are other kernels, such as an embedding and a head, or else the recording
    cuts the loop there.
    """
    starts, anchors = sequence.starts, turns.anchors

    def other_families(first: int, after: int) -> int:
        return int(np.count_nonzero(sequence.families_in(first, after)[~turns.families]))

    between = (other_families(anchors[n], anchors[n + 1]) for n in np.flatnonzero(~turns.regular))
    if any(count >= MIN_FAMILIES for count in between):
        return True  # one step ends there, and the next begins
    first, last = starts[anchors[[0, -1]]]
    period = (last - first) / (len(anchors) - 1)
    near = last - first + 2 * period
    since, until = np.searchsorted(starts, [first - near, last + near])
    sides = [other_families(since, anchors[1]) > 0, other_families(anchors[-1], until) > 0]
    if not any(sides) and until - since == len(starts):
        return len(starts) % turns.launches != 0 and np.ptp(np.diff(anchors)) == 0
    if events.cuts_steps and events.recorded:
        sides[0] |= first - events.recorded[0] < 2 * period
        sides[1] |= events.recorded[1] - last < 2 * period
    return all(sides)
