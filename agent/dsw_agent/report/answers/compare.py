"""What changed between two runs, and is it more than noise?"""

from typing import NamedTuple

import numpy as np

from dsw_agent.report.answers import steps
from dsw_agent.report.answers.noise import MIN_BLOCKS, change_percent, is_significant
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.answers.track import Row, Track
from dsw_agent.report.model import Change, Comparison, Finding, GpuChange, RangeChange, Report
from dsw_agent.report.range_names import SEPARATOR, name_of
from dsw_agent.report.summary.arrays import Floats, Integers
from dsw_agent.report.summary.segment import USES

MIN_SHARE = 0.005  # of a step; the CPU's own jitter changes short ranges by more than 5%

Measure = tuple[float, Floats]  # over the whole run, and in each block


class Run(NamedTuple):
    report: Report
    steady: SteadyState


class _Side:
    """One track's times, per step or else per call and per second."""

    def __init__(self, track: Track, per_step: bool) -> None:
        self.track, self._per_step = track, per_step
        self._units = track.by_block(np.ones_like(track.lengths) if per_step else track.lengths)

    def of_row(self, row: Row | None, column: str = "total") -> Measure:
        if row is None:
            return 0.0, np.zeros(len(self._units))
        return _ratio(row[column], self._units if self._per_step else row["count"])

    def of_cells(self, time: Integers) -> Measure:
        return _ratio(self.track.by_block(time), self._units / (1 if self._per_step else 1e9))


def compare(before: Run, after: Run) -> tuple[Comparison, list[str]]:
    """The comparison, with the largest changes first, and warnings about it."""
    per_step = bool(before.steady.lead and after.steady.lead)
    comparison = Comparison(
        against=[part.segment.report for part in before.steady.parts],
        per="step" if per_step else "call",
        steps=None,
        gpus=[],
        ranges=[],
        kernels=[],
        span=None if before.steady.lead or after.steady.lead else _span(before, after),
        conclusive=False,
        time=[],
        waiting=None,
        findings_gone=_missing_from(after.report.findings, before.report.findings),
        findings_new=_missing_from(before.report.findings, after.report.findings),
    )
    blocks = 0
    if before.steady.main and after.steady.main:
        old, new = _Side(before.steady.main, per_step), _Side(after.steady.main, per_step)
        least_ns = MIN_SHARE * 1e9
        if per_step:
            means = _mean_step(old.track), _mean_step(new.track)
            comparison.steps = Change(new.track.step or "step", *_change(*means))
            blocks = min(len(each) for _, each in means)
            comparison.conclusive = blocks >= MIN_BLOCKS
            least_ns = MIN_SHARE * min(mean for mean, _ in means)
        else:
            blocks = min(map(_most_blocks, (old.track, new.track)))
        comparison.ranges = _ranges(old, new, least_ns * per_step)
        comparison.kernels = _kernels(old, new)
        comparison.gpus = _gpus(before.steady, after.steady, per_step, least_ns)
        _add_time(comparison, old, new, least_ns)
    return comparison, _warnings(before, after, blocks)


def _mean_step(track: Track) -> Measure:
    return round(float(track.lengths.mean()), 1), steps.block_means(track)


def _span(before: Run, after: Run) -> Change | None:
    """One length on each side has no noise to measure, so it is never significant."""
    lengths = []
    for report, steady in (before, after):
        if report.profiler == "attach":
            return None
        first, last = steady.parts[0], steady.parts[-1]
        whole = not (first.summary.began_mid_job or last.summary.ended_mid_job)
        if not whole or last.source.job_continued or first.is_before(last):
            return None
        lengths.append(max(part.summary.seconds or 0 for part in steady.parts) * 1e9)
    old, new = lengths
    return Change("span", old, new, change_percent(old, new), False) if old and new else None


def _ranges(old: _Side, new: _Side, least_ns: float) -> list[RangeChange]:
    old_rows = {_renamed(path, old.track, new.track): row for path, row in old.track.ranges.items()}
    changes = []
    for path in old_rows | new.track.ranges:
        was, now = old_rows.get(path), new.track.ranges.get(path)
        change = _change(old.of_row(was), new.of_row(now), least_ns)
        waits = old.of_row(was, "waiting")[0], new.of_row(now, "waiting")[0]
        changes.append(RangeChange(name_of(path), *change, path.split(SEPARATOR), *waits))
    # Ranges that only one recording has say nothing about the job.
    return sorted(changes, key=_size) if old_rows and new.track.ranges else []


def _renamed(path: str, old: Track, new: Track) -> str:
    """The step may have another name now."""
    root, separator, rest = path.partition(SEPARATOR)
    renamed = root == old.step and root not in new.ranges and new.step in new.ranges
    return f"{new.step}{separator}{rest}" if renamed and new.step not in old.ranges else path


def _kernels(old: _Side, new: _Side) -> list[Change]:
    was, now = old.track.kernels, new.track.kernels
    changes = (
        Change(name, *_change(old.of_row(was.get(name)), new.of_row(now.get(name))))
        for name in was | now
    )
    return sorted(changes, key=_size)


def _gpus(
    before: SteadyState, after: SteadyState, per_step: bool, least_ns: float
) -> list[GpuChange]:
    changes = []
    tracks = (each.with_steps if per_step else each.tracks for each in (before, after))
    for pair in zip(*tracks, strict=False):
        if None not in (pair[0].id.gpu, number := pair[1].id.gpu):
            for use in USES:
                old, new = (_Side(track, per_step).of_cells(track.time(use)) for track in pair)
                changes.append(GpuChange(use, *_change(old, new, least_ns), gpu=number or 0))
    return changes


def _add_time(comparison: Comparison, old: _Side, new: _Side, least_ns: float) -> None:
    if not (old.track.labels and new.track.labels):
        return
    groups = {"/".join(label.split("/")[:2]) for label in old.track.labels | new.track.labels}
    for group in groups:
        was, now = (side.of_cells(side.track.time(group)) for side in (old, new))
        comparison.time.append(Change(group, *_change(was, now, least_ns)))
    comparison.time = sorted((c for c in comparison.time if c.before_ns or c.after_ns), key=_size)
    if old.track.waiting is not None and new.track.waiting is not None:
        waits = old.of_cells(old.track.waiting), new.of_cells(new.track.waiting)
        comparison.waiting = Change("waiting", *_change(*waits, least_ns))


def _missing_from(these: list[Finding], others: list[Finding]) -> list[Finding]:
    known = {(finding.kind, finding.cause) for finding in these}
    return [finding for finding in others if (finding.kind, finding.cause) not in known]


def _ratio(totals: Integers, units: Integers | Floats) -> Measure:
    totals, units = totals[units > 0], units[units > 0]
    return (round(float(totals.sum() / units.sum()), 1) if len(units) else 0.0), totals / units


def _change(
    old: Measure, new: Measure, least_ns: float = 0
) -> tuple[float, float, float | None, bool]:
    (before, old_blocks), (after, new_blocks) = old, new
    significant = abs(after - before) >= least_ns and is_significant(
        before, after, old_blocks, new_blocks
    )
    return before, after, change_percent(before, after), significant


def _size(row: Change) -> tuple[float, str]:
    return -abs(row.after_ns - row.before_ns), row.name


def _most_blocks(track: Track) -> int:
    rows = [*track.ranges.values(), *track.kernels.values()]
    return max((int(np.count_nonzero(row["count"])) for row in rows), default=0)


def _warnings(before: Run, after: Run, blocks: int) -> list[str]:
    warnings = []
    old, new = before.report.steps, after.report.steps
    if old and new and old.source == new.source == "ranges" and old.name != new.name:
        warnings.append(
            f"A step is `{old.name}` in the old run and `{new.name}` in the new one. "
            "Use --step to compare one range."
        )
    if (old is None) != (new is None):
        warnings.append(f"Only the {'old' if old else 'new'} run has steps, so times are per call.")
    if blocks < MIN_BLOCKS:
        warnings.append("Too little repeats to tell a change from noise. Record for longer.")
    if before.report.profiler != after.report.profiler:
        warnings.append("Two profilers made these, and each slows a job by a different amount.")
    if (counts := [len(run.steady.gpus) for run in (before, after)])[0] != counts[1]:
        warnings.append(
            f"The number of GPUs in use differs: {counts[0]} before, {counts[1]} after."
        )
    names = [sorted({gpu.name for gpu in run.report.gpus if gpu.name}) for run in (before, after)]
    if all(names) and names[0] != names[1]:
        warnings.append(
            f"The GPUs differ: {', '.join(names[0])} before, {', '.join(names[1])} after."
        )
    return warnings
