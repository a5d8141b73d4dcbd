"""Finds steps in the order of a GPU's work.

Nearly every loop has an *anchor*: a kernel that runs once in each turn, so that about the same
number of launches lies between its runs. Loops nest, and most of this file decides which of them
is the step. Timing plays little part, since a step that stalls is still a step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dsw_agent.report.kernel_classes import classify, family
from dsw_agent.report.read.work import COPY, UNKNOWN, Work
from dsw_agent.report.steps.loop import Loop
from dsw_agent.report.summary.arrays import Floats, Integers, Mask, Numbering

LENGTH_FACTOR = 1.5  # between a turn's launches and the usual number
MAX_DIFFERENCE = 0.15  # the share of a turn's launches that are not those of the next turn
OWN_FAMILIES = 3  # of kernels: a loop around another has these, or is only a pattern in its turns
MAX_LAYERS = 130  # no model repeats more often in a step
_FEW_NAMES = 32  # with more, some kernel runs only once in a step
_VERY_FEW_NAMES = 4
_TURNS_CHECKED = 24
_MIN_LAYERS = 4  # turns in a step, and families in each, to be sure that they are layers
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
    holds_layers: bool = False

    @property
    def is_surely_a_step(self) -> bool:
        return self.takes_input or self.trains or self.holds_layers

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.regular))

    def overlaps(self, anchors: Integers) -> bool:
        return bool(self.anchors[0] < anchors[-1] and anchors[0] < self.anchors[-1])


class Sequence:
    """Launches and copies of input, in order. Other copies come and go with the allocator."""

    def __init__(self, work: Work) -> None:
        self._work = work
        names = Numbering[str]()
        self._family_of = names.of(family(kind.name) for kind in work.kinds)  # by kind
        self._families = len(names)
        optimizer = [classify(kind.name).name == "optimizer" for kind in work.kinds]
        self._is_optimizer = np.bincount(self._family_of, optimizer, len(names)) > 0  # by family
        self._is_input = np.bincount(self._family_of, work.uses == COPY, len(names)) > 0

    @cached_property
    def _rows(self) -> Mask | None:
        if not self._work.has(COPY):
            return None
        pieces = self._work.pieces("kind", "size")
        uses, is_input = self._work.uses, self._work.is_input
        return np.concatenate([(uses[k] != COPY) | is_input(k, sizes) for k, sizes in pieces])

    @cached_property
    def starts(self) -> Integers:
        return self.column("start")

    @cached_property
    def kinds(self) -> Integers:
        return self.column("kind").astype(np.min_scalar_type(len(self._work.kinds)))

    def column(self, name: str) -> Integers:
        return self._work.load(name, self._rows)

    def families_in(self, first: int, after: int) -> Integers:
        """How often each family runs."""
        return np.bincount(self._family_of[self.kinds[first:after]], minlength=self._families)

    def main_loop(self, first: int = 0) -> Turns | None:
        loops = self._loops(first)
        loops = [each for each in loops if not any(_is_start_up(each, other) for other in loops)]
        if not loops:
            return None
        longest = max(loops, key=lambda each: each.time)
        nested = [each for each in loops if each.overlaps(longest.anchors)]
        nested.sort(key=lambda each: -each.launches)
        step, *inside = (each for each in nested if 2 * each.time >= longest.time)
        for inner in inside:
            if self._is_the_step(inner, step):
                step = inner
        step.holds_layers = any(
            each.count >= _MIN_LAYERS * step.count and each.families.sum() >= _MIN_LAYERS
            for each in nested
        )
        return step

    def loop_after(self, moment: int) -> tuple[int, int] | None:
        if moment >= self._work.last:
            return None
        first = int(np.searchsorted(self.starts, moment))
        turns = self.main_loop(first) if len(self.starts) - first >= 3 else None
        return None if turns is None else tuple(self.starts[turns.anchors[[0, -1]]].tolist())

    def steps(self, turns: Turns) -> Loop:
        places = self._beginnings(turns)
        edges, launched = self.starts[places], self.column("launched")[places]
        cpu_edges = np.where(launched == UNKNOWN, edges, np.minimum(launched, edges))
        cpu_edges = np.minimum.accumulate(cpu_edges[::-1])[::-1]
        return Loop(edges, cpu_edges, "kernels", sure_starts=turns.takes_input or turns.trains)

    def _loops(self, first: int) -> list[Turns]:
        """One for each length of turn and part of the job."""
        found = (self._regular_part(anchors + first) for anchors in self._anchors(first))
        loops: list[Turns] = []
        for time, launches, anchors, regular in sorted(filter(None, found), key=lambda f: -f[0]):
            alike = (e for e in loops if abs(launches - e.launches) <= MAX_DIFFERENCE * launches)
            if any(each.overlaps(anchors) for each in alike):
                continue
            if (families := self._content(anchors, regular)) is None:
                continue
            if trimmed := self._trimmed(anchors, regular & self._consist_of(families, anchors)):
                time, anchors, regular = trimmed
                facts = (bool((families & of).any()) for of in (self._is_input, self._is_optimizer))
                loops.append(Turns(anchors, regular, launches, time, families, *facts))
        return loops

    def _anchors(self, first: int) -> Iterator[Integers]:
        """The places of each name. With few names, also of each grid and each pair."""
        tokens = [self.kinds[first:]]
        names = np.count_nonzero(np.bincount(tokens[0]))
        if names <= _VERY_FEW_NAMES:
            sizes = np.unique(self.column("size")[first:], return_inverse=True)[1]
            if 0 < sizes.max(initial=0) < _FEW_NAMES:
                tokens.append(sizes * len(self._work.kinds) + tokens[0])
        if 1 < names <= _FEW_NAMES or len(tokens) > 1:
            single = tokens[-1].astype(np.int64)
            tokens.append(np.concatenate([[-1], single[:-1] * (single.max() + 1) + single[1:]]))
        for each in tokens:
            order = np.argsort(each, kind="stable")
            ordered = each[order]
            yield from np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)

    def _regular_part(self, anchors: Integers) -> tuple[float, float, Integers, Mask] | None:
        """The time and launches of the turns, from the first regular one to the last."""
        if len(anchors) < 2:
            return None
        lengths = np.diff(anchors)
        usual = _lower_median(lengths)
        factor = LENGTH_FACTOR if len(lengths) >= 5 else 1 + MAX_DIFFERENCE
        regular = (lengths <= usual * factor) & (lengths >= usual / factor)
        if np.mean(regular) < 0.6 or usual * len(anchors) < _MIN_LAUNCHES:
            return None
        trimmed = self._trimmed(anchors, regular)
        return trimmed and (trimmed[0], usual, *trimmed[1:])

    def _trimmed(self, anchors: Integers, regular: Mask) -> tuple[float, Integers, Mask] | None:
        """Without stray turns before and after the loop, such as those of a kernel's tuning."""
        bounds = np.flatnonzero(np.diff(regular, prepend=False, append=False)).reshape(-1, 2)
        if not len(bounds):
            return None
        sizes = bounds[:, 1] - bounds[:, 0]
        first, after = bounds[4 * sizes >= np.max(sizes)].ravel()[[0, -1]]
        anchors, regular = anchors[first : after + 1], regular[first:after]
        periods = np.diff(self.starts[anchors])[regular]
        typical = _lower_median(periods)
        # One long pause must not make a short loop the main one.
        return typical + float(periods.clip(max=10 * typical).sum()), anchors, regular

    def _consist_of(self, families: Mask, anchors: Integers) -> Mask:
        """Which turns do."""
        foreign = ~families[self._family_of][self.kinds[anchors[0] : anchors[-1]]]
        counts = np.add.reduceat(foreign, anchors[:-1] - anchors[0], dtype=np.int32)
        mostly: Mask = counts <= 2 * MAX_DIFFERENCE * np.diff(anchors)
        return mostly

    def _content(self, anchors: Integers, regular: Mask) -> Mask | None:
        """The families of a turn, or None if the turns do different things."""
        chosen = np.flatnonzero(regular)
        chosen = chosen[:: 1 + len(chosen) // _TURNS_CHECKED // 2 * 2]  # odd, for turns in pairs
        counts = np.array([self.families_in(anchors[n], anchors[n + 1]) for n in chosen])
        if len(counts) == 1:  # with two anchors, the second turn is what lies around the first
            rest = self.families_in(0, anchors[0]) + self.families_in(anchors[1], len(self.kinds))
            counts = np.stack([counts[0], rest])
            if not counts[0][self._is_optimizer | self._is_input].any():
                return None
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        if np.median(np.abs(np.diff(shares, axis=0)).sum(axis=1)) > 2 * MAX_DIFFERENCE:
            return None
        families: Mask = np.mean(counts > 0, axis=0) > 0.6
        return families

    def _is_the_step(self, inner: Turns, outer: Turns) -> bool:
        """Rather than one of its layers or micro-batches."""
        own = outer.families & ~inner.families
        if (own & self._is_optimizer).any() and not inner.trains:
            return False
        turns = np.count_nonzero(inner.regular[_within(inner, outer)]) / len(outer.regular)
        if inner.trains and turns >= 4:
            return True  # the outer loop logs, saves or evaluates
        if turns * inner.launches < 0.6 * outer.launches or np.mean(inner.regular) < 0.75:
            return False
        if turns > MAX_LAYERS or (inner.takes_input and turns >= 4 and inner.launches >= 3):
            return True
        return int(own.sum()) < OWN_FAMILIES and not (own & self._is_input).any()

    def _beginnings(self, turns: Turns) -> Integers:
        """Move from the anchors back to where a step begins.

        That is its input, or what follows its optimizer, or else the end of its longest gap.
        """
        streams = self.column("stream")
        own = np.flatnonzero(streams == np.median(streams[turns.anchors]))
        anchors = np.searchsorted(own, turns.anchors)
        lengths = np.diff(anchors)
        length = int(np.bincount(lengths).argmax())
        if not length or np.any(streams[turns.anchors] != streams[turns.anchors[0]]):
            return turns.anchors
        # A row for each usual turn, from the anchor backwards.
        ends = anchors[1:][lengths == length]
        table = own[ends[:: 1 + len(ends) // _TURNS_CHECKED, None] - np.arange(length)]
        gaps = np.median(self.column("gap")[table], axis=0)
        families = self._family_of[self.kinds[table[0]]]
        if len(inputs := np.flatnonzero(self._is_input[families])):
            back = _after_longest_pause(inputs, length, gaps)
        elif len(updates := np.flatnonzero(self._is_optimizer[families])):
            back = (updates[np.argmax(np.diff(updates, prepend=updates[-1] - length))] - 1) % length
        else:
            back = int(np.argmax(gaps))
        places = np.append(anchors, anchors[-1] + length) - back
        places = own[places[(places >= 0) & (places < len(own))]]
        # The first and the last may belong to something else.
        fits = self._family_of[self.kinds[places]] == families[back]
        places = np.unique(places[int(not fits[0]) : len(places) - int(not fits[-1])])
        return places if len(places) >= 2 else turns.anchors


def _after_longest_pause(backwards: Integers, length: int, gaps: Floats) -> int:
    """Of several copies in a turn, the one before which the GPU waits longest."""
    distances = np.diff(backwards, append=backwards[0] + length)
    return int(backwards[np.lexsort((distances, gaps[backwards] * (distances > 1)))[-1]])


def _lower_median(values: Integers) -> float:
    return float(np.partition(values, middle := (len(values) - 1) // 2)[middle])


def _within(inner: Turns, outer: Turns) -> slice:
    return slice(*np.searchsorted(inner.anchors[:-1], outer.anchors[[0, -1]]))


def _is_start_up(loop: Turns, later: Turns) -> bool:
    """Loading weights and tuning kernels repeat too, before a loop that does far more."""
    richer = np.count_nonzero(later.families) >= 3 * np.count_nonzero(loop.families)
    repeats = len(later.anchors) >= 3 and later.is_surely_a_step and not loop.trains
    return bool(loop.anchors[-1] <= later.anchors[0] and richer and repeats)
