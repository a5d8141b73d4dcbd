"""When the job stood still, and what each rank was doing then.

There are two signs: a GPU that was working is idle, or a process stays on one line for much longer
than a step. The second also finds a hang in NCCL, in which the GPUs look busy.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dsw_agent.attach.pieces import ROOT, UNKNOWN, Process
from dsw_agent.report.answers.stacks import in_words
from dsw_agent.report.model import Stall, StalledRank
from dsw_agent.report.read.attach import LONGEST_READING_SECONDS, CallTree, Track, Watched
from dsw_agent.report.summary.arrays import Floats, Integers, Mask
from dsw_agent.report.summary.busy import IDLE_PERCENT, STALL_SECONDS, Busy

_WORKING_PERCENT = 10
_STEPS = 5  # "much longer than a step"
_FALSE_STALLS = 0.001  # expected in one process, from the chance that py-spy misses every change
_FROZEN_SECONDS = 10  # for a process that never moves, whose step is therefore unknown
_LOOP_SHARE = 0.5  # a line with more of the time holds the whole loop
_ROUTINE_SHARE, _ROUTINE_CHANGES = 0.25, 20
_WAITS_FOR_RANKS = re.compile(
    r"barrier|all_?reduce|all_?gather|reduce_scatter|broadcast|all_to_all|distributed_c10d",
    re.IGNORECASE,
)


class Steps(NamedTuple):
    """As the GPU's metrics show them."""

    seconds: float
    starts: Floats  # Unix times


class _Sign(NamedTuple):
    started: float
    ended: float
    gpu: int | None = None
    pid: int | None = None

    @property
    def seconds(self) -> float:
        return self.ended - self.started


def stalls(
    watched: Watched, busy: Mapping[int, Sequence[Busy]], steps: Steps | None
) -> list[Stall]:
    """Signs at the same time are one stall. The longest comes first."""
    signs = [sign for gpu in {*watched.gpus, *busy} for sign in _idle_gpu(gpu, watched, busy)]
    places = watched.tree.places()
    for process in watched.ranks:
        if track := watched.tracks.get(process.pid):
            spans = _stays(process, track, watched.tree, places, steps)
            signs += [_Sign(since, until, pid=process.pid) for since, until in spans]
    usual = {pid: _shares(track, places) for pid, track in watched.tracks.items()}
    found = [_stall(group, watched, places, usual) for group in _together(signs)]
    return sorted(found, key=lambda stall: -stall.seconds)


def _together(signs: list[_Sign]) -> list[list[_Sign]]:
    """Each group begins with its longest sign. Neighbours that only touch stay apart."""
    groups: list[list[_Sign]] = []
    for sign in sorted(signs, key=lambda sign: sign.started):
        longest = groups[-1][0] if groups else sign._replace(ended=-math.inf)
        overlap = min(longest.ended, sign.ended) - sign.started
        if overlap <= 0 or overlap < min(longest.seconds, sign.seconds) / 2:
            groups.append([sign])
        else:
            groups[-1].insert(0 if sign.seconds > longest.seconds else 1, sign)
    return groups


def _idle_gpu(gpu: int, watched: Watched, busy: Mapping[int, Sequence[Busy]]) -> Iterator[_Sign]:
    """NVML sees the whole run, and the metrics see their segments more exactly."""
    if readings := watched.gpus.get(gpu):
        # A reading tells of the time before it.
        yield from _idle_spans(gpu, readings.times, readings.utilization_percent[1:])
    for segment in busy.get(gpu, ()):
        yield from _idle_spans(gpu, segment.edges, segment.sampled_percent)


def _idle_spans(gpu: int, edges: Floats, percent: Floats) -> Iterator[_Sign]:
    has_worked = np.maximum.accumulate(percent >= _WORKING_PERCENT)
    idle = (percent <= IDLE_PERCENT) & has_worked & (np.diff(edges) <= LONGEST_READING_SECONDS)
    spans = edges[np.flatnonzero(np.diff(idle, prepend=False, append=False))].reshape(-1, 2)
    for since, until in spans[spans[:, 1] - spans[:, 0] >= STALL_SECONDS].tolist():
        yield _Sign(since, until, gpu=gpu)


def _stays(
    process: Process, track: Track, tree: CallTree, places: Integers, steps: Steps | None
) -> Iterator[tuple[float, float]]:
    """Long stays on one of the user's lines, or in one stack: a trainer's `fit` is one line."""
    if (step := steps.seconds if steps else _turn_seconds(track)) is None:
        is_in_a_job = process.gpus or process.rank is not None
        if is_in_a_job and track.seconds.max() >= max(_FROZEN_SECONDS, track.seconds.sum() / 2):
            longest = int(track.seconds.argmax())
            yield float(track.edges[longest]), float(track.edges[longest + 1])
        return
    on_lines = track.by(places[track.stacks])
    for level in (track, on_lines) if _turn_seconds(on_lines) else (track,):
        seconds = level.seconds
        shares = np.bincount(level.stacks + 1, seconds) / seconds.sum()
        is_long = seconds >= max(STALL_SECONDS, _STEPS * step)
        # A line that has most of the time can be seen many times in a row by chance.
        needed = math.log(max(1.0, float(seconds @ level.rates)) / _FALSE_STALLS)
        is_long &= seconds * level.rates * (1 - shares[level.stacks + 1]) >= needed
        for key in np.unique(level.stacks[is_long]):
            stays = np.flatnonzero(is_long & (level.stacks == key))
            if level is on_lines and len(stays) > 1 and shares[key + 1] > _LOOP_SHARE:
                continue
            usual = (
                _waits_for_steps(level, stays, steps)
                if steps
                else _are_routine(level, stays, track, tree)
            )
            for stay in stays[~usual].tolist():
                yield float(level.edges[stay]), float(level.edges[stay + 1])


def _waits_for_steps(level: Track, stays: Integers, steps: Steps) -> Mask:
    """A CPU that is far ahead waits while the GPU makes steps. Similar stays are the same wait."""
    made = np.diff(np.searchsorted(steps.starts, level.edges))[stays]
    seconds = level.seconds[stays]
    are_waits = (made >= _STEPS) & (made * steps.seconds >= STALL_SECONDS / 2)
    similar: Mask = seconds <= 2 * seconds[are_waits].max(initial=0)
    return similar


def _turn_seconds(track: Track) -> float | None:
    """How soon the thread usually comes back to where it was: no longer than a step, roughly."""
    order = np.argsort(track.stacks, kind="stable")
    stacks, times = track.stacks[order], track.edges[order]
    turns = np.diff(times)[(stacks[1:] == stacks[:-1]) & (stacks[1:] != UNKNOWN)]
    return float(np.median(turns)) if len(turns) >= _STEPS else None


def _are_routine(level: Track, stays: Integers, track: Track, tree: CallTree) -> Mask:
    """Whether each stay is a part of a long step, such as its backward pass.

    Those recur, take much of the time, and the function around them does little else.
    """
    seconds = level.seconds[stays]
    usual = seconds <= 2 * np.median(seconds)
    routine: Mask = (
        usual & (usual.sum() > 1) & (seconds[usual].sum() > _ROUTINE_SHARE * level.seconds.sum())
    )
    if routine.any():
        at = int(np.searchsorted(track.edges, level.edges[stays[-1]], "right")) - 1
        changes = _changes_around(track, tree, int(track.stacks[at - 1]), int(track.stacks[at]))
        routine &= changes < _ROUTINE_CHANGES * len(stays)
    return routine


def _changes_around(track: Track, tree: CallTree, one: int, other: int) -> int:
    """How often the thread moved within the innermost call that holds both stacks."""
    while one != other:
        one, other = (tree.callers[one], other) if one > other else (one, tree.callers[other])
    branches = [UNKNOWN] * (len(tree.callers) + 1)
    for stack, caller in enumerate(tree.callers):
        branches[stack] = (
            stack if caller == one else UNKNOWN if caller == ROOT else branches[caller]
        )
    return len(track.by(np.array(branches)[track.stacks]).stacks)


def _shares(track: Track, places: Integers) -> Floats:
    """By place, plus one."""
    shares: Floats = np.bincount(places[track.stacks] + 1, track.seconds) / track.seconds.sum()
    return shares


def _stall(
    signs: list[_Sign], watched: Watched, places: Integers, usual: Mapping[int, Floats]
) -> Stall:
    """Its time is that of the longest sign."""
    since, until = signs[0][:2]
    idle = sorted({sign.gpu for sign in signs if sign.gpu is not None})
    stayed = {sign.pid for sign in signs}
    ranks, oddness = [], {}
    for process in watched.ranks:
        track = watched.tracks.get(process.pid)
        part = track.during(since, until) if track else None
        if track and not (track.edges[0] < until and since < track.edges[-1]):
            continue  # it had ended, or not begun
        rank = _doing(process, part, watched.tree, places, idle)
        rank.stood_still = process.pid in stayed
        ranks.append(rank)
        if part and part.seconds.sum():
            oddness[process.pid] = -usual[process.pid][_shares(part, places).argmax()]
    odd = _odd_one(ranks, oddness)
    shown = odd or max(ranks, key=lambda r: (r.stood_still, bool(r.gpu_idle)), default=None)
    own = watched.processes[shown.pid].gpus if shown else ()
    gpus = [gpu for gpu in idle if gpu in own] or (own if len(own) == 1 else idle)
    return Stall(
        started=round(since, 3),
        seconds=round(until - since, 3),
        gpu=next(iter(gpus), None),
        pid=shown.pid if shown else None,
        rank=shown.rank if shown else None,
        stack=shown.stack if shown else [],
        where=shown.where if shown else None,
        idle_gpus=idle,
        stands_out=odd is not None,
        until_the_end=until >= watched.ended - LONGEST_READING_SECONDS / 2,
        ranks=ranks,
    )


def _doing(
    process: Process, part: Track | None, tree: CallTree, places: Integers, idle: list[int]
) -> StalledRank:
    """Its usual line in this time, and its usual stack on that line."""
    gpu_idle = any(gpu in idle for gpu in process.gpus) if process.gpus else None
    rank = StalledRank(process.pid, process.rank, gpu_idle)
    if part and part.seconds.sum():
        shares = _shares(part, places)
        here = (places[part.stacks] + 1 == shares.argmax()) & (part.stacks != UNKNOWN)
        stacks, positions = np.unique(part.stacks[here], return_inverse=True)
        stack = int(stacks[np.bincount(positions, part.seconds[here]).argmax()])
        rank.stack = list(map(in_words, tree.path(stack)))
        rank.where = in_words(tree.place(stack))
    return rank


def _odd_one(ranks: list[StalledRank], oddness: Mapping[int, float]) -> StalledRank | None:
    """The rank that the others waited for, if one stands out.

    A rank that waits in NCCL keeps its GPU busy, and all that wait do so on the same line.
    """
    suspects = [rank for rank in ranks if rank.gpu_idle]
    suspects = suspects or ranks
    if len(suspects) > 1:
        free = [r for r in suspects if not _WAITS_FOR_RANKS.search(" ".join(r.stack[-3:]))]
        suspects = [rank for rank in free if rank.stack] or suspects
    if len(suspects) > 1:
        crowds = Counter(rank.where for rank in suspects)
        alone = [rank for rank in suspects if rank.where and crowds[rank.where] == 1]
        still = [rank for rank in suspects if rank.stood_still]
        if len(alone) == 1 or len(still) == 1:
            suspects = alone if len(alone) == 1 else still
        elif len(alone) == len(suspects) == 2:  # the one that waits is on one of its usual lines
            first, second = sorted(alone, key=lambda rank: -oddness[rank.pid])
            suspects = [first] if oddness[first.pid] > oddness[second.pid] / 2 else suspects
    return suspects[0] if len(suspects) == 1 < len(ranks) else None
