"""What is missing from the recording, and how can the user get it?"""

from collections import Counter

from dsw_agent.report.answers.recording import Part
from dsw_agent.report.model import DRAM_METRICS, Range, Report, has_untraced_work
from dsw_agent.report.names import clipped
from dsw_agent.report.read.events import tree_name
from dsw_agent.text import printable


def warnings(parts: list[Part], report: Report) -> list[str]:
    warned: dict[str, list[str]] = {}  # the segments that gave each warning
    for part in parts:
        found = part.summary.warnings + _lacks(part, report.profiler)
        found += [] if _job_continued(part, parts) else part.summary.unflushed
        for warning in dict.fromkeys(found):
            warned.setdefault(warning, []).append(part.segment.report)
    lines = [f"{_some(reports)}: {warning}" for warning, reports in warned.items()]
    if cut := _not_seen_whole(_cut(parts), report.ranges):
        lines.append(
            f"NVTX ranges open at a segment's end are not counted ({cut.total()} in all): "
            + _some([name for name, _ in cut.most_common()])
        )
    return lines + [
        f"GPU {gpu.gpu} was busy with work that the trace does not show, so its idle time is too "
        "high. Another process may use it, or nsys lost kernels."
        for gpu in filter(has_untraced_work, report.gpus)
    ]


def about_ranges(parts: list[Part], report: Report) -> str | None:
    """Why there are none, and what to do."""
    if report.ranges or report.profiler != "nsys" or report.details.activity:
        return None
    if cut := _cut(parts):
        name = clipped(printable(tree_name(cut.most_common(1)[0][0])))
        return (
            f"The job opened ranges, such as `{name}`, but closed "
            "none while it was recorded. Close each range: every push needs its pop."
        )
    if any(part.summary.ranges_lost for part in parts):
        return (
            "The job uses NVTX, but no range was recorded. A new `nvtx` package under an old nsys "
            "may be the cause: use a newer nsys, or `pip install 'nvtx<0.2.12'`."
        )
    return (
        "There are no NVTX ranges. To see which code takes the time, put "
        '`with torch.cuda.nvtx.range("data"):` around the parts of a step, and trace nvtx. '
        "If the job has ranges already, a new `nvtx` package under an old nsys may be the cause."
    )


def _lacks(part: Part, profiler: str) -> list[str]:
    summary = part.summary
    if summary.kernels_lost:
        cause = "The job may have crashed, or this nsys may be too old for the driver."
        return [
            f"The job launched kernels, but {profiler} recorded none, "
            "so the GPU's time is unknown. "
            + (cause if profiler == "nsys" else "Check that the profiler could load CUPTI.")
        ]
    if profiler != "nsys" or part.source.metrics_only or any(g.busy for g in summary.gpus.values()):
        return []
    if not part.has_events:
        return ["No CUDA, NVTX or OS runtime events. See nsys's --trace."]
    busy = [t.gpu for t in summary.timelines if any(name.startswith("com") for name in t.time)]
    lacking = [number for number, gpu in summary.gpus.items() if number in busy and not gpu.metrics]
    if lacking and not summary.has_metrics:
        return [
            "No GPU metrics were recorded. To see SM, tensor and DRAM activity, "
            "add --gpu-metrics-devices=all to `nsys profile`."
        ]
    return [
        f"GPU {number} ran kernels but has no DRAM samples. See --gpu-metrics-devices."
        for number, gpu in summary.gpus.items()
        if number in busy and not set(DRAM_METRICS) <= gpu.metrics.keys()
    ]


def _cut(parts: list[Part]) -> Counter[str]:
    return sum((Counter(part.summary.cut_ranges) for part in parts), Counter())


def _not_seen_whole(cut: Counter[str], tree: list[Range]) -> Counter[str]:
    """Every segment cuts a step. That matters only for a range that was seldom recorded whole."""
    surplus: Counter[str] = Counter()
    for row in tree:
        surplus[row.name] += row.count
    for name, count in cut.items():
        surplus[tree_name(name)] -= 2 * count
    return Counter({name: count for name, count in cut.items() if surplus[tree_name(name)] < 0})


def _job_continued(part: Part, parts: list[Part]) -> bool:
    """nsys always says that events may be missing when it stops while the job still runs."""
    if part.source.job_continued is not None:
        return part.source.job_continued
    later = (other for other in parts if part.is_before(other))
    return part.summary.ended_mid_job or any(
        set(part.summary.pids) & set(other.summary.pids) for other in later
    )


def _some(names: list[str]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]}, {names[1]} and {len(names) - 2} more"
