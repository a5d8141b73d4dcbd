"""The answers, in the words and numbers that the terminal and the HTML page share."""

from pathlib import Path

from dsw_agent.report.model import (
    READ,
    SM,
    TENSOR,
    WRITE,
    Bandwidth,
    CountedKernel,
    Drift,
    Gpu,
    GpuTime,
    Range,
    Report,
)
from dsw_agent.report.names import clipped, nanoseconds, short_name, short_names
from dsw_agent.report.output import outside
from dsw_agent.report.output.tables import (
    MISSING,
    Bar,
    Row,
    Table,
    drift_cells,
    make,
    more,
    timing_cells,
)
from dsw_agent.text import printable
from dsw_agent.units import format_duration

USES = {"compute": "Compute", "communication": "Communication", "copy": "Copies", "idle": "Idle"}
_METRICS = {SM: "SM", TENSOR: "Tensor", READ: "Read", WRITE: "Write"}
_METRICS_NOTE = "SM, Tensor and DRAM Read and Write are % of peak"
_SAMPLE_NS = 100_000  # a range with less kernel time in each call shares its samples with others
_STEADY_DIFFERS = 0.05
_SLOW = 1.25  # times the median, to be worth a mention
_MIN_ROW_SHARE = 0.01  # of its outermost range
_MIN_DRIFT_SHARE = 0.02  # of all kernel time


def title(reports: list[str]) -> str:
    """The name of a run: its folder, or its only file."""
    paths = [Path(report).absolute() for report in reports]
    if len(paths) == 1 and not paths[0].name.startswith("segment-"):
        is_generic = paths[0].stem == "report" or ".json" in paths[0].name
        return "/".join(paths[0].parts[-2:]) if is_generic else paths[0].name
    return clipped(", ".join(dict.fromkeys(path.parent.name for path in paths)))


def headline(report: Report) -> str:
    if report.profiler == "attach":
        return outside.headline(report)
    read = sum(segment.problem is None for segment in report.segments)
    total = len(report.segments)
    words = f"{read}{f' of {total}' if read < total else ''} segment{'s' if total > 1 else ''}"
    if (coverage := report.coverage) is None:
        return f"{words} from {report.profiler}"
    recorded = format_duration(coverage.recorded_seconds)
    whole = format_duration(coverage.ended - coverage.started)
    return f"{words} from {report.profiler}: {recorded} of {whole} recorded ({coverage.share:.1%})"


def about_the_run(report: Report) -> list[str]:
    lines = []
    for run in report.runs:
        gpus = [f"{run.gpus.count(name)} x {name}" for name in dict.fromkeys(run.gpus)]
        is_attach = report.profiler == "attach"  # its version is nsys's, and it has no job's code
        program = "nsys" if is_attach else report.profiler
        version = run.profiler_version and f"{program} {run.profiler_version}"
        state = {"running": "still running", "failed": "the run failed"}.get(run.state)
        exited = run.exit_code is not None and not is_attach and f"exit code {run.exit_code}"
        facts = [run.host and f"host {run.host}", *gpus, version, state, exited]
        if known := ", ".join(fact for fact in facts if fact):
            lines.append(f"Run {run.folder}: {known}")
        lines += [f"Note: {run.note}"] if run.note else []
    notes = [f"{Path(s.report).stem}: {s.note}" for s in report.segments if s.note]
    if notes:
        lines.append(f"Captures: {'; '.join(notes[:5])}{'; ...' if len(notes) > 5 else ''}")
    return list(map(printable, lines))


def gpu_time(report: Report) -> Table:
    rows = []
    for gpu in report.gpus:
        host = gpu.host if any(other.host != gpu.host for other in report.gpus) else None
        names = [host, gpu.rank is not None and f"rank {gpu.rank}", f"GPU {gpu.gpu} {gpu.name}"]
        label = printable(", ".join(name for name in names if name).strip())
        rows.append(_gpu_row(gpu, label, gpu.metrics))
        whole, steady = _shares(gpu), _shares(gpu.steady)
        if steady and any(abs(whole[use] - steady[use]) >= _STEADY_DIFFERS for use in USES):
            rows.append(_gpu_row(gpu.steady, "steady state", {})._replace(depth=1))
    notes = [f"{_METRICS_NOTE}."] if any(gpu.metrics for gpu in report.gpus) else []
    if any(row.depth for row in rows):
        notes.append("Findings use the steady state, which leaves out start-up and warm-up.")
    return make("gpus", "GPU time", rows, " ".join(notes), legend=USES)


def idle_calls(report: Report, limit: int) -> Table:
    """Only where the ranges do not explain the idle time."""
    idle_ns = sum(gpu.idle_ns for gpu in report.gpus)
    step = report.steps.name if report.steps else None
    parts = {tuple(row.path): row for row in report.ranges if row.count > 1 and row.name != step}
    explained_ns = sum(row.idle_ns for path, row in parts.items() if path[:-1] not in parts)
    total_ns = sum(call.idle_ns for call in report.idle_calls)
    matters = total_ns >= _STEADY_DIFFERS * sum(gpu.steady.span_ns for gpu in report.gpus)
    calls = report.idle_calls[:limit] if matters and 2 * explained_ns < idle_ns else []
    rows = [
        Row(
            call.name,
            printable(call.name),
            {"Share": f"{call.idle_ns / total_ns:.1%}", "GPU idle": nanoseconds(call.idle_ns)},
            bars=[[Bar("idle", call.idle_ns / total_ns, nanoseconds(call.idle_ns))]],
        )
        for call in calls
        if call.idle_ns >= total_ns / 100
    ]
    return make("idle-calls", "What the CPU did while the GPU was idle", rows)


def steps(report: Report, limit: int) -> list[str]:
    """The first line sums up the others."""
    if (found := report.steps) is None:
        return []
    source = f"from one `{printable(found.name)}` to the next"
    if found.source != "ranges":
        source = f"found in the GPU's {found.source}"
    lines = [
        f"{found.count:,}, {source}: mean {nanoseconds(found.mean_ns)}, "
        f"median {nanoseconds(found.median_ns)}, p95 {nanoseconds(found.p95_ns)}"
    ]
    if slow := [step for step in found.slowest if step.duration_ns > _SLOW * found.median_ns]:
        listed = (
            f"step {step.number} ({nanoseconds(step.duration_ns)}"
            + (f", in `{printable(clipped(step.where))}`)" if step.where else ")")
            for step in slow[: limit // 2]
        )
        lines.append(f"Slowest: {', '.join(listed)}")
    if found.left_out:
        lines.append(f"Left out: {', '.join(found.left_out)}")
    if len(found.segment_medians_ns) > 1:
        medians = [MISSING if ns is None else nanoseconds(ns) for ns in found.segment_medians_ns]
        lines.append(f"Median by segment: {_both_ends(medians, limit)}")
    if len(found.processes) > 1:
        means = [
            f"{nanoseconds(p.mean_ns)} ({p.pid if p.rank is None else f'rank {p.rank}'})"
            for p in sorted(found.processes, key=lambda process: -process.mean_ns)
        ]
        lines.append(f"Mean by process, slowest first: {_both_ends(means, limit)}")
    return lines


def ranges(report: Report, limit: int) -> Table:
    """The ranges with the most time, in the order of the tree."""
    by_path = {tuple(row.path): row for row in report.ranges}
    # Parts of a step that a segment's start or end has cut appear again at the top level.
    step = report.steps.name if report.steps else None
    in_steps = {row.name: row for row in report.ranges if step in row.path[:-1]}
    chosen: set[tuple[str, ...]] = set()
    for row in sorted(report.ranges, key=lambda row: -max(row.total_ns, row.kernel_ns)):
        root = by_path[tuple(row.path[:1])]
        if root.name != step and root.name in in_steps and root.count <= in_steps[root.name].count:
            continue
        small = max(row.total_ns, row.kernel_ns) < _MIN_ROW_SHARE * root.total_ns
        if small and len(row.path) > 2 and row.path[-2] != step:
            continue
        wanted = chosen | {tuple(row.path[: depth + 1]) for depth in range(len(row.path))}
        if len(wanted) > limit:
            break
        chosen = wanted
    shown = [row for path, row in by_path.items() if path in chosen]
    longest = max((max(row.total_ns, row.kernel_ns) for row in shown), default=0) or 1
    has_gpu = any(row.launches or row.idle_ns for row in shown)
    rows = [_range_row(row, longest, has_gpu) for row in shown]
    note = "Metrics are measured while the range's kernels ran." * any(row.metrics for row in shown)
    note = f"{note} {more(len(report.ranges) - len(rows), 'ranges')}".strip()
    legend = {"cpu": "Time in the range", "compute": "Its kernels", "idle": "GPU idle"}
    return make("ranges", "Ranges", rows, note, size=len(report.ranges), legend=legend)


def drifting(report: Report, limit: int) -> list[tuple[Drift, str]]:
    """The ranges and kernels whose drift matters, with their labels."""
    found: list[tuple[Drift, str]] = [
        (row, printable(" > ".join(row.path))) for row in (report.range_drift or [])[:limit]
    ]
    # A kernel's median moves with the shapes that a short segment happens to hold.
    counts = {row.name: row.count for row in report.kernels}
    least_ns = _MIN_DRIFT_SHARE * sum(row.total_ns for row in report.kernels)
    return (
        found
        + [
            (row, short_name(row.name))
            for row in report.drift or []
            if abs(row.last_median_ns - row.first_median_ns) * counts[row.name] >= least_ns
        ][:limit]
    )


def drift(report: Report, limit: int) -> Table:
    rows = [
        Row(row.name, label, drift_cells(row), verdict=_verdict(row.change_percent))
        for row, label in drifting(report, limit)
    ]
    for idle in (report.idle_drift or [])[:limit]:
        change = idle.last_percent - idle.first_percent
        cells = {"First": f"{idle.first_percent:.0f}%", "Last": f"{idle.last_percent:.0f}%"}
        cells["Change"] = f"{change:+.0f} points"
        name = f"idle time of GPU {idle.gpu}"
        rows.append(Row(name, name, cells, verdict=_verdict(change)))
    return make("changes", "Drift, from the first third of the run to the last", rows)


def kernel_classes(report: Report, limit: int) -> Table:
    rows = []
    for row in report.kernel_classes[:limit]:
        cells = {"Share": f"{row.share:.1%}", "Total": nanoseconds(row.total_ns)}
        cells["Count"] = f"{row.count:,}"
        label = f"{row.name}, {row.precision}" if row.precision else row.name
        rows.append(Row(label, label, cells, bars=[[Bar(row.name, row.share, cells["Share"])]]))
    note = more(len(report.kernel_classes) - limit, "kernel_classes")
    return make("kernel-classes", f"Kernel classes, by {_base(report)}", rows, note)


def kernels(report: Report, limit: int) -> Table:
    timings = sorted(report.kernels + report.graphs, key=lambda row: -row.total_ns)
    total_ns = sum(row.total_ns for row in timings)
    shares = report.details.kernel_shares or {
        t.name: t.total_ns / max(total_ns, 1) for t in timings
    }
    timings.sort(key=lambda row: -shares.get(row.name, 0))
    fits = {row.name: row for row in reversed(report.dram) if row.fit_reliable}
    rows = []
    labels = short_names([timing.name for timing in timings[:limit]])
    for timing, label in zip(timings, labels, strict=False):
        cells = timing_cells(total_ns, timing)
        for heading in ("Mean", "Min", "Max", "Std dev"):
            del cells[heading]
        cells["Time"] = f"{(share := shares.get(timing.name, 0)):.1%}"
        if not isinstance(timing, CountedKernel):
            cells |= _fit_cells(fits.get(timing.name))
        bar = Bar("compute", share / (max(shares.values()) or 1), cells["Time"])
        rows.append(Row(timing.name, label, cells, bars=[[bar]]))
    note = ""
    if report.dram and any(timing.name not in fits for timing in timings[:limit]):
        note = "Activity is shown only where its fit is reliable. ncu measures it exactly."
    if report.graphs:
        note += " To see the kernels in a graph, record with --cuda-graph-trace=node."
    return make(
        "top-kernels", f"Kernels, by {_base(report)}", rows, note.strip(), size=len(timings)
    )


def bandwidth(report: Report, limit: int) -> Table:
    rows = []
    for fit in [row for row in report.dram if row.fit_reliable][:limit]:
        read, write = fit.fitted_read_percent or 0, fit.fitted_write_percent or 0
        cells = {"GPU": str(fit.gpu), "Read": f"{read:.0f}", "Write": f"{write:.0f}"}
        bars = [Bar("read", read / 100, cells["Read"]), Bar("write", write / 100, cells["Write"])]
        rows.append(Row(fit.name, short_name(fit.name), cells, bars=[bars]))
    return make(
        "bandwidth", "DRAM bandwidth, % of peak", rows, legend={"read": "Read", "write": "Write"}
    )


def ncu_hint(report: Report) -> str:
    name = report.top_kernel.name if report.top_kernel else ""
    return f"To profile `{clipped(short_name(name), 45)}` with ncu:"


def _base(report: Report) -> str:
    timed = "the GPU's time after start-up"
    return f"share of {timed if report.details.kernel_shares else 'all kernel time'}"


def _verdict(change: float) -> str:
    return "slower" if change > 0 else "faster"


def _both_ends(items: list[str], limit: int) -> str:
    if len(items) > limit:
        items = [*items[: limit // 2], "...", *items[-(limit // 2) :]]
    return ", ".join(items)


def _shares(time: Gpu | GpuTime) -> dict[str, float]:
    return {use: getattr(time, f"{use}_ns") / time.span_ns for use in USES} if time.span_ns else {}


def _metric_cells(metrics: dict[str, float | None] | dict[str, float]) -> dict[str, str]:
    values = {heading: metrics.get(key) for key, heading in _METRICS.items()}
    return {heading: MISSING if v is None else f"{v:.0f}" for heading, v in values.items()}


def _gpu_row(time: Gpu | GpuTime, label: str, metrics: dict[str, float]) -> Row:
    shares = _shares(time)
    cells = {"Span": nanoseconds(time.span_ns) if shares else MISSING}
    for use, heading in USES.items():
        shown = shares.get(use) or (shares and use in ("compute", "idle"))
        cells[heading] = f"{shares[use]:.1%}" if shown else MISSING
    bars = [Bar(use, share, f"{USES[use]} {share:.1%}") for use, share in shares.items()]
    return Row(label, label, cells | _metric_cells(metrics), bars=[bars])


def _range_row(row: Range, longest: int, has_gpu: bool) -> Row:
    cells = {
        "Count": f"{row.count:,}",
        "Median": nanoseconds(row.median_ns),
        "Total": nanoseconds(row.total_ns),
        "Kernels": nanoseconds(row.kernel_ns) if row.launches else MISSING,
        "GPU idle": nanoseconds(row.idle_ns) if row.idle_ns else MISSING,
        **_metric_cells(row.metrics if row.kernel_ns >= _SAMPLE_NS * row.count else {}),
    }
    bars = [[Bar("cpu", row.total_ns / longest, cells["Total"])]]
    if has_gpu:
        kernel_share = row.kernel_ns / longest
        idle = Bar("idle", min(row.idle_ns / longest, 1 - kernel_share), cells["GPU idle"])
        bars.append([Bar("compute", kernel_share, cells["Kernels"]), idle])
    return Row(" > ".join(row.path), printable(row.name), cells, len(row.path) - 1, bars)


def _fit_cells(fit: Bandwidth | None) -> dict[str, str]:
    if fit is None:
        return _metric_cells({}) | {"Limited by": MISSING}
    values = {SM: fit.fitted_sm_percent, TENSOR: fit.fitted_tensor_percent}
    values |= {READ: fit.fitted_read_percent, WRITE: fit.fitted_write_percent}
    return _metric_cells(values) | {"Limited by": fit.limited_by or MISSING}
