"""What was seen from outside the job, in the words that the terminal and the page share."""

from collections import defaultdict

from dsw_agent.report.model import Line, Report, Stall, StalledRank
from dsw_agent.report.names import clock, process_in_words
from dsw_agent.report.output.tables import MISSING, Bar, Row, Table, make, more
from dsw_agent.text import printable
from dsw_agent.units import format_duration, format_size

_SMALLEST_SHARE = 0.01
_BUSY_SHARE = 0.5


def headline(report: Report) -> str:
    activity, coverage = report.details.activity, report.coverage
    seconds = activity.ended - activity.started if activity else 0
    words = f"attach: {format_duration(seconds)} watched"
    if not (count := sum(segment.problem is None for segment in report.segments)) or not coverage:
        return f"{words}, with no GPU metrics"
    recorded = format_duration(coverage.recorded_seconds)
    return f"{words}, with GPU metrics for {recorded} in {count} segment{'s' * (count > 1)}"


def utilization(report: Report) -> Table:
    rows = []
    for gpu in report.utilization:
        percent, memory, watts = gpu.mean_percent, gpu.peak_memory_bytes, gpu.mean_power_watts
        cells = {
            "Utilisation": MISSING if percent is None else f"{percent:.0f}%",
            "Peak memory": MISSING if memory is None else format_size(memory),
            "Power": MISSING if watts is None else f"{watts:.0f} W",
        }
        label = printable(f"GPU {gpu.gpu} {gpu.name}")
        bar = Bar("compute", (percent or 0) / 100, cells["Utilisation"])
        rows.append(Row(label, label, cells, bars=[[bar]]))
    return make("utilization", "The whole run, from NVML", rows)


def stalls(report: Report, limit: int) -> Table:
    """Under the longest ones stand the ranks, side by side."""
    rows = []
    for place, stall in enumerate(report.stalls[:limit]):
        cells = {"Began": clock(stall.started), "Length": format_duration(stall.seconds)}
        cells["GPU"] = "idle" if stall.idle_gpus else MISSING
        label = printable(stall.where or "no Python stack")
        if len(stall.ranks) > 1 and stall.pid:
            whose = process_in_words(stall.pid, stall.rank)
            label = f"{whose} stands out: {label}" if stall.stands_out else label
        rows.append(
            Row(_path(stall.stack) or label, label, cells, verdict="slower" * stall.stands_out)
        )
        if len(stall.ranks) > 1 and place < limit // 3:
            rows += _side_by_side(stall)
    note = more(len(report.stalls) - limit, "stalls")
    return make("stalls", "Stalls, the longest first", rows, note, size=len(report.stalls))


def stacks(report: Report, limit: int, helpers: bool = False) -> Table:
    """Each line's mean among the processes."""
    by_place: dict[str, list[Line]] = defaultdict(list)
    for line in report.stacks:
        if line.helper == helpers and (line.own or not helpers):
            by_place[line.where].append(line)
    every = [line for lines in by_place.values() for line in lines]
    count = len({line.pid for line in every})
    measured = len({line.pid for line in every if line.idle_share is not None})
    shares = {
        where: (
            sum(line.share for line in lines) / count,
            sum(line.idle_share or 0 for line in lines) / max(measured, 1),
        )
        for where, lines in by_place.items()
    }
    places = sorted(shares, key=lambda where: -max(shares[where]))
    rows = []
    for where in [place for place in places if max(shares[place]) >= _SMALLEST_SHARE][:limit]:
        (share, idle), lines = shares[where], by_place[where]
        cells = {"Time": f"{share:.1%}", "GPU idle": f"{idle:.1%}" if measured else MISSING}
        most = max(lines, key=lambda line: line.share)
        is_uneven = count > 1 and most.share >= max(1.5 * share, 0.05)
        whose = f"{process_in_words(most.pid, most.rank)}: {most.share:.0%}"
        cells["Most in"] = whose if is_uneven else MISSING
        label = printable(where + (f" > {most.calls}" if most.calls else ""))
        bars = [[Bar("cpu", share, cells["Time"])], [Bar("idle", idle, cells["GPU idle"])]]
        rows.append(Row(label, label, cells, bars=bars[: 1 + bool(measured)]))
    title = "Python lines of helpers, such as loader workers" if helpers else "Python lines"
    title += f", mean of {count} processes" * (count > 1)
    note = "GPU idle is the line's share of the GPU's idle time." * bool(measured)
    legend = {"cpu": "Share of the time", "idle": "Share of the GPU's idle time"}
    return make("helper-stacks" if helpers else "stacks", title, rows, note, legend=legend)


def next_step(report: Report) -> str | None:
    """When `profile` would tell more."""
    if report.profiler != "attach":
        return None
    busy = [gpu.compute_ns / max(gpu.span_ns, 1) for gpu in report.gpus]
    busy = busy or [(gpu.mean_percent or 0) / 100 for gpu in report.utilization]
    when = "If the job is still slow once its GPU is busy,"
    if max(busy, default=0) >= _BUSY_SHARE:
        when = "To see which of them take the GPU's time,"
    return (
        f"`attach` cannot name kernels. {when} start it again under "
        "`dsw-agent profile -- nsys profile ...`."
    )


def _side_by_side(stall: Stall) -> list[Row]:
    """Ranks that did the same share a row."""
    groups: dict[tuple[str | None, bool | None], list[StalledRank]] = defaultdict(list)
    for rank in sorted(stall.ranks, key=lambda rank: rank.pid != stall.pid):
        groups[rank.where, rank.gpu_idle].append(rank)
    rows = []
    for (where, is_idle), ranks in groups.items():
        who = process_in_words(ranks[0].pid, ranks[0].rank)
        who += "".join(f", {r.pid if r.rank is None else r.rank}" for r in ranks[1:])
        state = {None: MISSING, True: "idle", False: "busy"}[is_idle]
        stack = ranks[0].stack
        inner = f" > {stack[-1]}" if stack and stack[-1] != where else ""
        label = printable(f"{who}: {where or 'no Python stack'}{inner}")
        rows.append(Row(_path(stack) or label, label, {"Began": "", "Length": "", "GPU": state}, 1))
    return rows


def _path(stack: list[str]) -> str:
    return " > ".join(stack)
