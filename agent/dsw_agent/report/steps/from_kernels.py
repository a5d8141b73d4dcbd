"""Loops nest and follow each other. This decides which is the step, and where a step begins."""

import numpy as np

from dsw_agent.report.read.work import UNKNOWN
from dsw_agent.report.steps.loop import Loop
from dsw_agent.report.steps.sequence import Sequence
from dsw_agent.report.steps.turns import TURNS_CHECKED, Turns, find_loops
from dsw_agent.report.summary.arrays import Floats, Integers

OWN_FAMILIES = 3  # of kernels: a loop around another has these, or is only a pattern in its turns
MAX_LAYERS = 130  # no model repeats more often in a step
_MIN_LAYERS = 5  # turns in a step, to be sure that they are layers


def main_loop(sequence: Sequence, first: int = 0) -> Turns | None:
    loops = find_loops(sequence, first)
    loops = [each for each in loops if not any(_is_start_up(each, other) for other in loops)]
    if not loops:
        return None
    longest = max(loops, key=lambda each: each.time)
    nested = [each for each in loops if each.overlaps(longest.anchors)]
    nested.sort(key=lambda each: -each.launches)
    step, *inside = (each for each in nested if 2 * each.time >= longest.time)
    for inner in inside:
        if _is_the_step(sequence, inner, step):
            step = inner
    step.holds_the_model = step.mostly(sequence.column("tid"), _has_both_passes) or any(
        _fills(step, each) for each in nested
    )
    return step


def loop_after(sequence: Sequence, moment: int) -> tuple[int, int] | None:
    if moment >= sequence.work.last:
        return None
    first = int(np.searchsorted(sequence.starts, moment))
    turns = main_loop(sequence, first) if len(sequence.starts) - first >= 3 else None
    return None if turns is None else tuple(sequence.starts[turns.anchors[[0, -1]]].tolist())


def steps(sequence: Sequence, turns: Turns) -> Loop:
    places = _beginnings(sequence, turns)
    edges, launched = sequence.starts[places], sequence.column("launched")[places]
    cpu_edges = np.where(launched == UNKNOWN, edges, np.minimum(launched, edges))
    cpu_edges = np.minimum.accumulate(cpu_edges[::-1])[::-1]
    return Loop(edges, cpu_edges, "kernels", sure_starts=turns.takes_input or turns.trains)


def _is_the_step(sequence: Sequence, inner: Turns, outer: Turns) -> bool:
    """Rather than one of its layers or micro-batches."""
    own = outer.families & ~inner.families
    if (own & sequence.is_optimizer).any() and not inner.trains:
        return False
    turns = np.count_nonzero(inner.regular[_within(inner, outer)]) / len(outer.regular)
    if inner.trains and turns >= 4:
        return True  # the outer loop logs, saves or evaluates
    if turns * inner.launches < 0.6 * outer.launches or np.mean(inner.regular) < 0.75:
        return False
    if turns > MAX_LAYERS or (inner.takes_input and turns >= 4 and inner.launches >= 3):
        return True
    return int(own.sum()) < OWN_FAMILIES and not (own & sequence.is_input).any()


def _has_both_passes(tids: Integers) -> bool:
    """PyTorch launches the backward pass from a second thread."""
    shares = np.unique(tids[tids != 0], return_counts=True)[1] / len(tids)
    return bool(sum(shares > 0.2) > 1)


def _beginnings(sequence: Sequence, turns: Turns) -> Integers:
    """Move from the anchors back to where a step begins.

    That is its input, or what follows its optimizer, or else the end of its longest gap.
    """
    streams = sequence.column("stream")
    own = np.flatnonzero(streams == np.median(streams[turns.anchors]))
    anchors = np.searchsorted(own, turns.anchors)
    lengths = np.diff(anchors)
    length = int(np.bincount(lengths).argmax())
    if not length or np.any(streams[turns.anchors] != streams[turns.anchors[0]]):
        return turns.anchors
    # A row for each usual turn, from the anchor backwards.
    ends = anchors[1:][lengths == length]
    table = own[ends[:: 1 + len(ends) // TURNS_CHECKED, None] - np.arange(length)]
    gaps = np.median(sequence.column("gap")[table], axis=0)
    families = sequence.family_of[sequence.kinds[table[0]]]
    if len(inputs := np.flatnonzero(sequence.is_input[families])):
        back = _after_longest_pause(inputs, length, gaps)
    elif len(updates := np.flatnonzero(sequence.is_optimizer[families])):
        back = (updates[np.argmax(np.diff(updates, prepend=updates[-1] - length))] - 1) % length
    else:
        back = int(np.argmax(gaps))
    places = np.append(anchors, anchors[-1] + length) - back
    places = own[places[(places >= 0) & (places < len(own))]]
    # The first and the last may belong to something else.
    fits = sequence.family_of[sequence.kinds[places]] == families[back]
    places = np.unique(places[int(not fits[0]) : len(places) - int(not fits[-1])])
    return places if len(places) >= 2 else turns.anchors


def _after_longest_pause(backwards: Integers, length: int, gaps: Floats) -> int:
    """Of several copies in a turn, the one before which the GPU waits longest."""
    distances = np.diff(backwards, append=backwards[0] + length)
    return int(backwards[np.lexsort((distances, gaps[backwards] * (distances > 1)))[-1]])


def _fills(step: Turns, layers: Turns) -> bool:
    """Whether a loop of layers makes up much of a usual turn."""
    count = np.median(np.diff(np.searchsorted(layers.anchors, step.anchors))[step.regular])
    is_rich = layers.families.sum() >= _MIN_LAYERS - 1
    return bool(is_rich and count >= _MIN_LAYERS and count * layers.launches >= 0.4 * step.launches)


def _within(inner: Turns, outer: Turns) -> slice:
    return slice(*np.searchsorted(inner.anchors[:-1], outer.anchors[[0, -1]]))


def _is_start_up(loop: Turns, later: Turns) -> bool:
    """Loading weights and tuning kernels repeat too, before a loop that does far more."""
    richer = np.count_nonzero(later.families) >= 3 * np.count_nonzero(loop.families)
    repeats = len(later.anchors) >= 3 and later.is_surely_a_step and not loop.trains
    return bool(loop.anchors[-1] <= later.anchors[0] and richer and repeats)
