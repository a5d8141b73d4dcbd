"""Cuts a timeline into cells and blocks, and gives each cell its role."""

from typing import NamedTuple

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.model import MIN_STEADY_LAUNCHES
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import COPY, Work
from dsw_agent.report.steps import Found
from dsw_agent.report.summary.arrays import Integers, places_among
from dsw_agent.report.summary.intervals import LONG_AGO
from dsw_agent.report.summary.segment import MAX_BLOCKS, Role

WARM_UP_FACTOR = 1.5  # a first step that takes this many times the median is start-up
SLOW_FACTOR = 2  # and a later one that takes this many times is slow
_SAMPLE_SIZE = 10_000
_ENOUGH_STEPS = 5  # for all that came before them to be start-up


class Cells(NamedTuple):
    edges: Integers
    cpu_edges: Integers  # the same moments as the CPU passed them
    roles: Integers
    numbers: Integers
    blocks: Integers  # the first cell of each
    warm_up: int  # the cells that the job calls so
    settled: int  # the first cell after what looks like start-up

    @property
    def lengths(self) -> Integers:
        return np.diff(self.edges)

    @property
    def block_of(self) -> Integers:
        return np.searchsorted(self.blocks, np.arange(len(self.roles)), side="right") - 1

    @property
    def steps(self) -> Integers:
        """The cells that are steps, without start-up."""
        return self.settled + np.flatnonzero(self.roles[self.settled :] == Role.STEP)

    def holding(self, moments: Integers) -> Integers:
        return places_among(self.edges[1:-1], moments)


def start_up_steps(durations: Integers, median: float) -> int:
    """How many of a job's first steps are start-up. At least half of the steps stay."""
    half = len(durations) // 2
    slow = durations > WARM_UP_FACTOR * median
    count = int(np.argmin(np.append(slow, False)))
    # Compilers and allocators often come back in the second or third step.
    early = min(_ENOUGH_STEPS, len(durations) // 4)
    if len(late := np.flatnonzero(slow[:early])) and not slow[max(early, count) :].any():
        count = max(count, int(late[-1]) + 1)
    if len(durations) >= _ENOUGH_STEPS and durations[0] > max(1.1 * median, durations[1:].max()):
        count = max(count, 1)
    return min(count, half)


def cut(events: Events, pid: int, work: Work | None, found: Found) -> Cells:
    first, last, since, until = _limits(events, pid, work)
    if (loop := found.loop) is None:
        since = min(max(since, _end_of_warm_up(events, pid, until - (until - since) // 10)), until)
        middle = since + (until - since) // MAX_BLOCKS * np.arange(MAX_BLOCKS)
        edges = np.concatenate([[first], middle, [until, last]])
        roles = np.array([Role.OPENING, *[Role.NO_LOOP] * MAX_BLOCKS, Role.FRINGE])
        return Cells(edges, edges, roles, np.full(len(roles), -1), np.arange(len(roles)), 0, 1)

    durations = np.diff(loop.edges)
    period, opens, closes = int(np.median(durations)), int(loop.edges[0]), int(loop.edges[-1])
    if len(durations) >= _ENOUGH_STEPS or closes - opens >= opens - since:
        since = opens
    # The steps that the recording cut, and a later loop, count as time in loops.
    cut_step = max(min(first, opens), opens - period)
    before = [min(first, opens), min(since, cut_step), cut_step]
    after = [closes + period, *(found.later_loop or (closes, closes)), until, last]
    after = np.maximum.accumulate(np.clip(after, closes, max(last, closes))).tolist()
    if after[1] - after[0] < period:
        after[1] = after[0]  # the later loop's first turn
    edges = np.concatenate([before, loop.edges, after])
    cpu_edges = np.concatenate([before, loop.cpu_edges, after])
    cpu_edges = np.minimum.accumulate(cpu_edges[::-1])[::-1]
    roles = np.full(len(edges) - 1, Role.STEP)
    roles[:3] = Role.OPENING, Role.NO_LOOP, Role.FRINGE
    roles[-5:] = Role.FRINGE, Role.NO_LOOP, Role.OTHER_LOOP, Role.NO_LOOP, Role.FRINGE
    numbers = np.full(len(roles), -1)
    if loop.numbers is not None:
        numbers[3:-5] = loop.numbers

    warm_until = _end_of_warm_up(events, pid, int(loop.cpu_edges[-2]))
    middles = (loop.cpu_edges[:-1] + loop.cpu_edges[1:]) // 2
    named = min(int(np.searchsorted(middles, warm_until)), len(durations) - 1)
    rest = durations[named:]
    settled = named + start_up_steps(rest, float(np.median(rest)))
    size = min(MAX_BLOCKS, len(durations) - settled)
    even = settled + np.arange(size) * (len(durations) - settled) // size
    blocks = np.concatenate([np.arange(4), [3 + named], 3 + even, len(roles) - np.arange(1, 6)])
    warm_up = 3 + named if named else 0
    return Cells(edges, cpu_edges, roles, numbers, np.unique(blocks), warm_up, 3 + settled)


def _limits(events: Events, pid: int, work: Work | None) -> tuple[int, int, int, int]:
    """The first and last moment, and the same without start-up and the job's last launches."""
    if work is None:
        first = min(int(calls.starts[0]) for calls in events.tree.calls(pid))
        last = max(int(calls.ends.max()) for calls in events.tree.calls(pid))
        return first, last, first, last
    launches = int(work.counts[work.uses != COPY].sum())
    if launches < MIN_STEADY_LAUNCHES:
        return work.first, work.last, work.first, work.last
    stride = 1 + launches // _SAMPLE_SIZE
    first_starts, sample, seen = np.full(len(work.kinds), -LONG_AGO), [], 0
    for starts, kinds in work.pieces("start", "kind"):
        if not (rows := work.uses[kinds] != COPY).all():
            starts, kinds = starts[rows], kinds[rows]
        np.minimum.at(first_starts, kinds, starts)
        sample.append(starts[-seen % stride :: stride].copy())
        seen += len(starts)
    starts = np.concatenate(sample)
    # Start-up is over when the job launches no new kernels, which takes a third of them at most.
    news = first_starts[first_starts <= starts[len(starts) // 3]]
    since = max(int(news.max()), int(starts[1 + len(starts) // 50]))
    return work.first, work.last, since, int(starts[-1 - len(starts) // 100])


def _end_of_warm_up(events: Events, pid: int, latest: int) -> int:
    """When the last range ended that the job itself calls warm-up, unless that comes back later."""
    end = LONG_AGO
    for path, number in events.tree.paths.items():
        if range_names.WARM_UP.search(range_names.name_of(path)):
            ends = (calls.ends[calls.paths == number] for calls in events.tree.calls(pid))
            last = max((int(each.max(initial=LONG_AGO)) for each in ends), default=LONG_AGO)
            end = max(end, last if last <= latest else LONG_AGO)
    return end
