"""Finds all loops in the order of a GPU's work.

Nearly every loop has an *anchor*: a kernel that runs once in each turn, so that about the same
number of launches lies between its runs. Timing plays little part, since a step that stalls is
still a step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dsw_agent.report.steps.sequence import Sequence
from dsw_agent.report.summary.arrays import Floats, Integers, Mask

LENGTH_FACTOR = 1.5  # between a turn's launches and the usual number
MAX_DIFFERENCE = 0.15  # the share of a turn's launches that are not those of the next turn
TURNS_CHECKED = 24
_FEW_NAMES = 32  # with more, some kernel runs only once in a step
_VERY_FEW_NAMES = 4
_MIN_LAUNCHES = 10  # of a loop in all


@dataclass
class Turns:
    """One loop."""

    anchors: Integers  # places in the sequence
    regular: Mask  # for each turn
    launches: float  # in a turn
    time: float
    families: Mask  # those that run in most turns
    takes_input: bool
    trains: bool
    has_a_loss: bool
    holds_the_model: bool = False  # a turn holds layers, or both passes

    @property
    def is_surely_a_step(self) -> bool:
        return self.takes_input or self.trains or self.has_a_loss or self.holds_the_model

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.regular))

    def mostly(self, column: Integers, holds: Callable[[Integers], bool]) -> bool:
        """Whether that is true of most turns. One turn can hold a part of something else."""
        parts = [column[self.anchors[n] : self.anchors[n + 1]] for n in _sample(self.regular)]
        return 2 * sum(map(holds, parts)) > len(parts)

    def overlaps(self, anchors: Integers) -> bool:
        return bool(self.anchors[0] < anchors[-1] and anchors[0] < self.anchors[-1])


def find_loops(sequence: Sequence, first: int) -> list[Turns]:
    """One for each length of turn and part of the job."""
    found = (_regular_part(sequence, anchors + first) for anchors in _anchors(sequence, first))
    loops: list[Turns] = []
    for time, launches, anchors, regular in sorted(filter(None, found), key=lambda f: -f[0]):
        alike = (e for e in loops if abs(launches - e.launches) <= MAX_DIFFERENCE * launches)
        if any(each.overlaps(anchors) for each in alike):
            continue
        if (families := _content(sequence, anchors, regular)) is None:
            continue
        if trimmed := _trimmed(
            sequence, anchors, regular & _consist_of(sequence, families, anchors)
        ):
            time, anchors, regular = trimmed
            takes_input = bool(families[sequence.is_input].any())
            has_a_loss = bool(families[sequence.is_loss].any())
            trains = 0 < families[sequence.is_optimizer].sum() < families.sum() - 1
            loops.append(
                Turns(anchors, regular, launches, time, families, takes_input, trains, has_a_loss)
            )
    return loops


def _anchors(sequence: Sequence, first: int) -> Iterator[Integers]:
    """The places of each name. With few names, also of each grid and each pair."""
    tokens = [sequence.kinds[first:]]
    names = np.count_nonzero(np.bincount(tokens[0]))
    if names <= _VERY_FEW_NAMES:
        sizes = np.unique(sequence.column("size")[first:], return_inverse=True)[1]
        if 0 < sizes.max(initial=0) < _FEW_NAMES:
            tokens.append(sizes * len(sequence.work.kinds) + tokens[0])
    if 1 < names <= _FEW_NAMES or len(tokens) > 1:
        single = tokens[-1].astype(np.int64)
        tokens.append(np.concatenate([[-1], single[:-1] * (single.max() + 1) + single[1:]]))
    for each in tokens:
        order = np.argsort(each, kind="stable")
        ordered = each[order]
        yield from np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)


def _regular_part(
    sequence: Sequence, anchors: Integers
) -> tuple[float, float, Integers, Mask] | None:
    """The time and launches of the turns, from the first regular one to the last."""
    if len(anchors) < 2:
        return None
    lengths = np.diff(anchors)
    usual = _lower_median(lengths)
    factor = LENGTH_FACTOR if len(lengths) >= 5 else 1 + MAX_DIFFERENCE
    regular = (lengths <= usual * factor) & (lengths >= usual / factor)
    is_graph = sequence.work.kinds[sequence.kinds[anchors[0]]].table == "graphs"
    if np.mean(regular) < 0.6 or (usual * len(anchors) < _MIN_LAUNCHES and not is_graph):
        return None
    if len(regular) > 1 and not np.any(regular[:-1] & regular[1:]):
        return None  # long and short by turns: this kernel runs twice in a step
    trimmed = _trimmed(sequence, anchors, regular)
    return trimmed and (trimmed[0], usual, *trimmed[1:])


def _trimmed(
    sequence: Sequence, anchors: Integers, regular: Mask
) -> tuple[float, Integers, Mask] | None:
    """Without stray turns before and after the loop, such as those of a kernel's tuning."""
    bounds = np.flatnonzero(np.diff(regular, prepend=False, append=False)).reshape(-1, 2)
    if not len(bounds):
        return None
    sizes = bounds[:, 1] - bounds[:, 0]
    first, after = bounds[4 * sizes >= np.max(sizes)].ravel()[[0, -1]]
    anchors, regular = anchors[first : after + 1], regular[first:after]
    periods = np.diff(sequence.starts[anchors])[regular]
    typical = _lower_median(periods)
    # One long pause must not make a short loop the main one.
    return typical + float(periods.clip(max=10 * typical).sum()), anchors, regular


def _consist_of(sequence: Sequence, families: Mask, anchors: Integers) -> Mask:
    """Which turns do."""
    foreign = ~families[sequence.family_of][sequence.kinds[anchors[0] : anchors[-1]]]
    counts = np.add.reduceat(foreign, anchors[:-1] - anchors[0], dtype=np.int32)
    mostly: Mask = counts <= 2 * MAX_DIFFERENCE * np.diff(anchors)
    return mostly


def _content(sequence: Sequence, anchors: Integers, regular: Mask) -> Mask | None:
    """The families of a turn, or None if the turns do different things."""
    counts = np.array([sequence.families_in(anchors[n], anchors[n + 1]) for n in _sample(regular)])
    if len(counts) == 1:
        is_a_step = counts[0][sequence.is_optimizer | sequence.is_input | sequence.is_loss].any()
        alike = is_a_step and _comes_again(sequence, *anchors.tolist())
    else:
        alike = np.median(_difference(counts[:-1], counts[1:])) <= MAX_DIFFERENCE
    if not alike:
        return None
    families: Mask = np.mean(counts > 0, axis=0) > 0.6
    return families


def _sample(regular: Mask) -> Integers:
    turns = np.flatnonzero(regular)
    return turns[:: 1 + len(turns) // TURNS_CHECKED // 2 * 2]  # odd, for turns in pairs


def _comes_again(sequence: Sequence, first: int, after: int) -> bool:
    """Whether most of a single turn is repeated by what lies before it and after it."""
    length = after - first
    repeated = 0
    for start, size in ((first, len(sequence.kinds) - after), (max(first - length, 0), first)):
        size = min(size, length)
        one, other = (sequence.families_in(at, at + size) for at in (start, start + length))
        repeated += size * bool(_difference(one, other) <= MAX_DIFFERENCE)
    return repeated >= 0.7 * length


def _difference(one: Integers, other: Integers) -> Floats:
    """The share of launches in which two counts of families differ."""
    shares = [each / np.maximum(each.sum(axis=-1, keepdims=True), 1) for each in (one, other)]
    difference: Floats = np.abs(shares[0] - shares[1]).sum(axis=-1) / 2
    return difference


def _lower_median(values: Integers) -> float:
    return float(np.partition(values, middle := (len(values) - 1) // 2)[middle])
