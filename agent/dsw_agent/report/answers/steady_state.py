"""The job without its start-up: what findings, drift and comparisons are made from."""

from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.answers.recording import GpuId, Part
from dsw_agent.report.answers.track import Stretch, Track
from dsw_agent.report.names import nanoseconds
from dsw_agent.report.steps.turns import LENGTH_FACTOR
from dsw_agent.report.summary.arrays import Integers, Mask, sums_by
from dsw_agent.report.summary.segment import Role, Timeline
from dsw_agent.report.timeline.cells import start_up_steps

MIN_IN_LOOPS = 0.8  # of the time after start-up; with less, the steps do not describe the job


class SteadyState:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        found = [_Series(stretches) for stretches in _series(parts)]
        found = _of_the_main_loop([each for each in found if each.steps]) or found
        # Ranks have the same period. If they are independent, the middle one speaks for them.
        found.sort(key=lambda each: float(each.steps.lengths.mean()) if each.steps else 0)
        lead = found[len(found) // 2] if found else None
        self.lead = lead.steps if lead else None  # it holds steps and nothing else
        self.source = lead.main.source if lead and lead.main else ""
        self.left_out = lead.left_out if lead else []
        self.only_layers = self.lead is None and any(each.only_layers for each in found)
        self.uses_steps = bool(lead and lead.steps and lead.in_loops >= MIN_IN_LOOPS)

        found.sort(key=lambda each: (each.id.order(), each.pid))
        self.with_steps = [each.steps for each in found if each.steps]
        self.tracks = self.with_steps if self.uses_steps else [each.span for each in found]
        self.gpus = [track for track in self.tracks if track.id.gpu is not None]
        self.span_ns = sum(int(track.lengths.sum()) for track in self.tracks)

    @property
    def main(self) -> Track | None:
        """The track that speaks for the job, with or without steps."""
        return self.lead or max(self.tracks, key=lambda each: len(each.stretches), default=None)

    def time(self, label: str) -> int:
        return sum(int(track.time(label).sum()) for track in self.gpus)

    def kernel_totals(self, column: str) -> Counter[str]:
        totals: Counter[str] = Counter()
        for track in self.tracks:
            totals.update({name: int(row[column].sum()) for name, row in track.kernels.items()})
        return totals


def _series(parts: list[Part]) -> list[list[Stretch]]:
    """The timelines of each GPU that computes, or else of each that copies, or of each process."""
    found: dict[tuple[GpuId, int], list[Stretch]] = defaultdict(list)
    for place, part in enumerate(parts):
        for timeline in part.summary.timelines:
            everything = np.ones(len(timeline.blocks), bool)
            found[part.id_of(timeline.gpu), timeline.pid].append(
                Stretch(place, part, timeline, everything)
            )

    def weight(stretches: list[Stretch]) -> int:
        labels = {label.split("/")[0] for each in stretches for label in each.timeline.time}
        return bool(labels) + bool(labels & {"compute", "communication"})

    most = max(map(weight, found.values()), default=0)
    return [stretches for stretches in found.values() if weight(stretches) == most]


def _of_the_main_loop(found: list["_Series"]) -> list["_Series"]:
    """With no GPU work to tell, a loader's worker has a loop too. The parent has the lower id."""
    if not found or found[0].id.gpu is not None:
        return found

    def rank(series: _Series) -> tuple[bool, bool, int]:
        name = series.step or ""
        return (
            not range_names.is_clearly_a_step(name),
            range_names.is_loading(name),
            series.pid,
        )

    name = min(found, key=rank).step
    return [each for each in found if each.step == name]


class _Series:
    """Decides what is start-up, and which loop is the main one, for one GPU or process."""

    def __init__(self, stretches: list[Stretch]) -> None:
        timelines = [stretch.timeline for stretch in stretches]
        looping = [(each, int(_durations(each).sum())) for each in timelines if each.step]
        self.main = max(
            (each for each, _ in looping),
            key=lambda one: (
                sum(ns for other, ns in looping if _same_loop(one, other)),
                one.source == "ranges",
            ),
            default=None,
        )
        self.only_layers = any(each.only_layers for each in timelines)
        roles = [self._roles(each, later=place > 0) for place, each in enumerate(timelines)]
        # Metrics alone are taken in the middle of a job.
        has_start = self.main and self.main.source != "metrics"
        start_up = self._mark_start_up(timelines, roles) if has_start else 0

        time = np.sum(list(map(_time_by_role, timelines, roles)), axis=0)
        self.in_loops = 1 - time[Role.NO_LOOP] / max(time.sum() - time[Role.OPENING], 1)
        self.left_out = [f"{start_up} step{'s' * (start_up > 1)} of start-up"] * (start_up > 0) + [
            f"{nanoseconds(time[role])} {words}"
            for role, words in ((Role.OTHER_LOOP, "in other loops"), (Role.NO_LOOP, "in no loop"))
            if time[role] > 0.02 * time[Role.STEP]
        ]
        self.id, self.pid = stretches[0].part.id_of(timelines[0].gpu), timelines[0].pid
        self.step = self.main.step if self.main else None
        self.steps = _track(stretches, [each == Role.STEP for each in roles], self.step)
        self._stretches, self._all_roles = stretches, roles

    @cached_property
    def span(self) -> Track:
        """All the time after start-up, without the job's last launches."""
        cells = [each != Role.OPENING for each in self._all_roles]
        cells[-1][-1] &= self._all_roles[-1][-1] != Role.FRINGE
        return _track(self._stretches, cells, self.step) or Track(self._stretches, self.step)

    def _roles(self, timeline: Timeline, later: bool) -> Integers:
        roles = timeline.roles.copy()
        if later:
            roles[roles == Role.OPENING] = Role.NO_LOOP
        if self.main and timeline.step and not _same_loop(self.main, timeline):
            roles[roles == Role.STEP] = Role.OTHER_LOOP
        return roles

    def _mark_start_up(self, timelines: list[Timeline], roles: list[Integers]) -> int:
        """It can be several segments long, and ends where a block does. Gives its steps."""
        is_step = [each == Role.STEP for each in roles]
        pairs = list(zip(timelines, is_step, strict=True))
        durations = np.concatenate([np.diff(each.edges)[steps] for each, steps in pairs])
        # For each block of steps: how many steps come before it, its segment and its first cell.
        blocks: list[tuple[int, int, int]] = []
        seen = 0
        for place, (timeline, steps) in enumerate(pairs):
            firsts = timeline.blocks[steps[timeline.blocks]].tolist()
            blocks += [(seen + cell - firsts[0], place, cell) for cell in firsts]
            seen += int(np.count_nonzero(steps))
        first = blocks[0][1]
        named = int(np.count_nonzero(is_step[first][: timelines[first].warm_up]))
        least = named + start_up_steps(durations[named:], float(np.median(durations[named:])))
        count, place, cell = next((each for each in blocks if each[0] >= least), blocks[-1])
        for earlier in roles[:place]:
            earlier[:] = Role.OPENING
        outside = np.diff(timelines[place].edges)[:cell][roles[place][:cell] == Role.NO_LOOP]
        if count or place or not outside.any():
            roles[place][:cell] = Role.OPENING
        return count


def _durations(timeline: Timeline) -> Integers:
    durations: Integers = np.diff(timeline.edges)[timeline.roles == Role.STEP]
    return durations


def _time_by_role(timeline: Timeline, roles: Integers) -> Integers:
    firsts = np.flatnonzero(np.diff(roles, prepend=roles[:1] - 1))  # of each run of one role
    lengths = np.diff(timeline.edges[np.append(firsts, len(roles))])
    return sums_by(roles[firsts], lengths, len(Role))


def _same_loop(one: Timeline, other: Timeline) -> bool:
    if one.step == other.step and one.source == other.source != "kernels":
        return True
    fewer, more = sorted((one.launches_per_step, other.launches_per_step))
    return 0 < more <= LENGTH_FACTOR * fewer


def _track(stretches: list[Stretch], cells: list[Mask], step: str | None) -> Track | None:
    pairs = zip(stretches, cells, strict=True)
    chosen = [each._replace(blocks=wanted[each.timeline.blocks]) for each, wanted in pairs]
    chosen = [each for each in chosen if each.blocks.any()]
    return Track(chosen, step) if chosen else None
