"""Reads every segment, and puts the answers into one report."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import asdict

from dsw_agent.errors import UsageError
from dsw_agent.report import findings
from dsw_agent.report.answers import (
    activity,
    compare,
    drift,
    gpu_time,
    kernel_classes,
    kernels,
    missing,
    outside,
    ranges,
    runs,
    steps,
)
from dsw_agent.report.answers.recording import Part, Recording
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.inputs import Inputs, NoTrace, Source, Unreadable, is_export
from dsw_agent.report.model import Coverage, Details, Report, Segment, Transfer
from dsw_agent.report.read import attach
from dsw_agent.report.read.reader import Reader
from dsw_agent.report.summary.segment import Summary


def build(
    inputs: Inputs,
    announce: Callable[[str], None],
    *,
    step: str | None = None,
    against: Inputs | None = None,
) -> Report:
    """`announce` is told the name of each report as its turn comes."""
    profilers = {each.profiler for each in (inputs, against or inputs)}  # which refuses a mix
    if "ncu" in profilers and len(profilers) > 1:
        raise UsageError("--against cannot compare nsys with ncu, which replays each kernel alone.")
    new = _answer(inputs, _read(inputs, announce, step), step)
    report = new.report
    if against is not None:
        old = _answer(against, _read(against, announce, step), step)
        report.comparison, warnings = compare.compare(old, new)
        report.warnings += [f"In the old run: {each}" for each in old.report.warnings] + warnings
        report.details.old_typical_step = old.report.details.typical_step
    return report


def _read(inputs: Inputs, announce: Callable[[str], None], step: str | None) -> Recording:
    recording = Recording()
    other_json = []
    with contextlib.closing(Reader(inputs, step)) as reader:
        for path in inputs.to_read:
            source = inputs.sources[path]
            announce(source.segment.report)
            try:
                summary = reader.read(path)
            except (Unreadable, OSError) as error:
                source.segment.problem = str(error)
                other_json += [path] * (isinstance(error, NoTrace) and source.from_folder)
                continue
            if twin := next((p for p in recording.parts if _is_twin(p, path, summary)), None):
                inputs.warnings.append(
                    f"{inputs.sources.pop(path).segment.report} is skipped: "
                    f"it is the same recording as {twin.segment.report}."
                )
                continue
            _place(source, summary)
            recording.add(path, source, summary)
    if not (recording.parts or inputs.attached):
        problems = [each.segment for each in inputs.sources.values() if each.segment.problem]
        causes = [f"{segment.report}: {segment.problem}" for segment in problems]
        heading = ["none of the reports can be read."] if len(causes) > 1 else []
        raise UsageError("\n".join(heading + causes))
    for path in other_json:
        del inputs.sources[path]
    recording.sort()
    if inputs.profiler != "ncu":  # each run of ncu measures a few launches, which do add up
        runs.refuse_several(recording.parts, inputs)
    return recording


def _is_twin(part: Part, path: Path, summary: Summary) -> bool:
    """One recording in two formats, such as a report and its export under another name."""
    forms = {"parquet" if each.is_dir() else each.suffix for each in (part.path, path)}
    facts = [(each.started, each.seconds, each.pids) for each in (part.summary, summary)]
    exported = is_export(path) or is_export(part.path) or ".gz" in forms
    return exported and len(forms) == 2 and summary.started is not None and facts[0] == facts[1]


def _place(source: Source, summary: Summary) -> None:
    """Put a segment on the clock. It covers no more than its report does, whatever its slot did."""
    segment = source.segment
    if source.exact_times and segment.ended is not None:
        return
    if segment.started is None:
        segment.started = summary.started
    if segment.started is not None and summary.seconds is not None:
        segment.ended = min(segment.ended or math.inf, segment.started + summary.seconds)


def _answer(inputs: Inputs, recording: Recording, step: str | None) -> compare.Run:
    parts, watched = recording.parts, _watched(inputs, recording)
    segments = [source.segment for source in inputs.sources.values()]
    if all(part.segment.started is not None for part in parts):
        segments.sort(key=lambda each: math.inf if each.started is None else each.started)
    tables = {name: recording.tallies.pop(name).timings() for name in list(recording.tallies)}
    if is_ncu := inputs.profiler == "ncu":
        tables["kernels"] = [kernels.with_counters(row, recording) for row in tables["kernels"]]

    spans = gpu_time.spans(parts)
    tree = ranges.tree(parts, spans)
    steady = SteadyState(parts)
    if step is not None:
        steps.check_wanted(step, tree, steady)
    dram = kernels.bandwidths(recording)
    gpus, about_metrics = gpu_time.gpus(parts, spans, steady)
    report = Report(
        profiler=inputs.profiler,
        findings=[],
        warnings=[f"{s.report} is left out: {s.problem}" for s in segments if s.problem],
        runs=inputs.runs,
        coverage=_coverage(segments, inputs.moments),
        segments=segments,
        gpus=gpus,
        idle_calls=gpu_time.idle_calls(steady),
        steps=steps.steps(steady),
        ranges=tree,
        top_kernel=None if is_ncu else kernels.top(tables["kernels"], dram, steady),
        kernel_classes=kernel_classes.table(tables["kernels"], steady),
        kernels=tables["kernels"],
        graphs=tables["graphs"],
        cuda_api=tables["cuda_api"],
        memory=[
            Transfer(**asdict(t), bytes=recording.bytes_moved[t.name]) for t in tables["memory"]
        ],
        nvtx=tables["nvtx"],
        osrt=tables["osrt"],
        dram=dram,
        drift=drift.of_kernels(parts),
        range_drift=drift.of_ranges(steady),
        idle_drift=drift.of_idle_time(steady),
    )
    if steady.lead:
        report.details = Details(partial(steps.table, steady.lead), *steps.drawings(steady.lead))
    report.details.kernel_shares = kernel_classes.shares(steady)
    outside.add(report, steady, watched)
    report.warnings += inputs.warnings + missing.warnings(parts, report) + about_metrics
    report.no_ranges = missing.about_ranges(parts, report)
    if not is_ncu:
        report.no_steps = report.no_steps or steps.why_none(steady)
        report.findings, report.no_findings = findings.find(report, steady)
    return compare.Run(report, steady)


def _watched(inputs: Inputs, recording: Recording) -> attach.Watched:
    if not inputs.attached:
        return attach.Watched()
    watched = attach.read(inputs.attached)
    if not (watched.started or recording.parts):
        run = inputs.runs[0]
        causes = [f"{s.segment.report}: {s.segment.problem}" for s in inputs.sources.values()]
        causes += ["The first piece comes after 5 seconds."] * (run.state == "running")
        heading = f"the run in {run.folder} has nothing to show (its state is {run.state})."
        raise UsageError("\n".join([heading, *causes, *watched.warnings, *inputs.warnings]))
    inputs.moments += [watched.started, watched.ended] * bool(watched.started)
    activity.number_as_nvml_does(recording.parts, watched)
    return watched


def _coverage(segments: list[Segment], moments: list[float]) -> Coverage | None:
    recorded, reached = 0.0, -math.inf
    for segment in segments:  # in order of time, if all have one
        if segment.problem is None:
            if segment.started is None or segment.ended is None:
                return None
            recorded += max(0.0, segment.ended - max(segment.started, reached))
            reached = max(reached, segment.ended)
    moments = moments + [t for s in segments for t in (s.started, s.ended) if t is not None]
    started, ended = min(moments), max(moments)
    if ended <= started:
        return None
    return Coverage(started, ended, round(recorded, 6), round(recorded / (ended - started), 6))
