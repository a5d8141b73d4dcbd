"""The long tables, in the words and numbers that the terminal and the HTML page share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from dsw_agent.report.model import TITLES, Bandwidth, CountedKernel, Drift, Report, Timing, Transfer
from dsw_agent.report.names import nanoseconds, short_names
from dsw_agent.text import printable
from dsw_agent.units import format_size

MISSING = "-"
_FIT_PROBLEMS = {
    "too_brief": "it ran for too few sample periods",
    "uncertain": "the samples are noisy, or cannot tell it from what runs with it",
    "model_error": "it is too short, or overlaps others too much; a longer recording does not help",
    "above_peak": "the result is above the GPU's peak",
    "gpu_unknown": "the export does not say which GPU ran it; export with nsys 2025 or later",
}


class Bar(NamedTuple):
    kind: str  # a class in the page's style sheet
    share: float  # of the full width
    tip: str


class Row(NamedTuple):
    name: str
    label: str
    cells: dict[str, str]  # by heading
    depth: int = 0
    bars: Sequence[Sequence[Bar]] = ()  # for the page: tracks, each with bars end to end
    verdict: str = ""  # "slower" or "faster"


class Table(NamedTuple):
    key: str
    title: str
    rows: list[Row]
    size: int  # before the rows were cut
    notes: list[str]
    legend: Sequence[tuple[str, str]] = ()  # the kinds of bar, and what they mean


def make(
    key: str,
    title: str,
    rows: list[Row],
    *notes: str,
    size: int = 0,
    legend: dict[str, str] | None = None,
) -> Table:
    """A table without the columns that are empty in every row."""
    used = [h for h in (rows[0].cells if rows else ()) if any(r.cells[h] != MISSING for r in rows)]
    rows = [row._replace(cells={heading: row.cells[heading] for heading in used}) for row in rows]
    kinds = {bar.kind for row in rows for track in row.bars for bar in track if bar.share}
    shown = [(kind, meaning) for kind, meaning in (legend or {}).items() if kind in kinds]
    return Table(key, title, rows, max(size, len(rows)), [note for note in notes if note], shown)


def long_tables(report: Report, limit: int) -> list[Table]:
    """Each table that has any rows, cut to its first `limit`."""

    def table(key: str, title: str, cells: Callable[[Any], dict[str, str]], *notes: str) -> Table:
        items = getattr(report, key) or []
        names = [item.name for item in items[:limit]]
        labels = (
            short_names(names) if key in ("kernels", "dram", "drift") else map(printable, names)
        )
        rows = list(map(Row, names, labels, map(cells, items)))
        return make(key, title, rows, more(len(items) - limit, key), *notes, size=len(items))

    kernels, *others = (
        table(key, title, partial(timing_cells, sum(row.total_ns for row in getattr(report, key))))
        for key, title in TITLES.items()
    )
    dram = table(
        "dram", "Activity per kernel, % of peak", _bandwidth, *_fit_notes(report.dram[:limit])
    )
    drift = table("drift", "Kernel drift: the median, first segments to last", drift_cells)
    return [each for each in (kernels, dram, drift, *others) if each.rows]


def more(count: int, key: str) -> str:
    return f"{count:,} more in `--csv {key}`." if count > 0 else ""


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1f}"


def _rate(bytes_per_second: float | None) -> str:
    return MISSING if bytes_per_second is None else f"{bytes_per_second / 1e9:,.1f} GB/s"


def timing_cells(total_ns: int, row: Timing) -> dict[str, str]:
    cells = {
        "Time": f"{row.total_ns / total_ns:.1%}" if total_ns else MISSING,
        "Total": nanoseconds(row.total_ns),
        "Count": f"{row.count:,}",
        "Mean": nanoseconds(row.mean_ns),
        "Median": nanoseconds(row.median_ns),
        "Min": nanoseconds(row.min_ns),
        "Max": nanoseconds(row.max_ns),
        "Std dev": nanoseconds(row.stddev_ns),
    }
    if isinstance(row, Transfer):
        cells["Bytes"] = format_size(row.bytes)
    if isinstance(row, CountedKernel):
        cells |= {"DRAM %": percent(row.dram_percent), "DRAM": _rate(row.dram_bytes_per_second)}
        cells["Read rate"] = _rate(row.dram_read_bytes_per_second)
        cells["Write rate"] = _rate(row.dram_write_bytes_per_second)
    return cells


def drift_cells(row: Drift) -> dict[str, str]:
    return {
        "First": nanoseconds(row.first_median_ns),
        "Last": nanoseconds(row.last_median_ns),
        "Change": f"{row.change_percent:+.1f}%",
    }


def _bandwidth(row: Bandwidth) -> dict[str, str]:
    fitted = {
        "Read": percent(row.fitted_read_percent),
        "Read rate": _rate(row.fitted_read_bytes_per_second),
        "Write": percent(row.fitted_write_percent),
        "Write rate": _rate(row.fitted_write_bytes_per_second),
        "SM": percent(row.fitted_sm_percent),
        "Tensor": percent(row.fitted_tensor_percent),
        "Limited by": row.limited_by or MISSING,
    }
    return {
        "GPU": str(row.gpu),
        **(fitted if row.fit_reliable else dict.fromkeys(fitted, MISSING)),
        "Shared": f"{row.concurrent_share:.0%}",
        "Fit": (row.fit_problem or "reliable").replace("_", " "),
    }


def _fit_notes(rows: list[Bandwidth]) -> list[str]:
    legend = "Values are fitted from the GPU metrics, and shown only where they are reliable. "
    legend += "Shared is the time with another kernel running."
    return [legend] + [
        f"{problem.replace('_', ' ').capitalize()}: {meaning}."
        for problem, meaning in _FIT_PROBLEMS.items()
        if any(row.fit_problem == problem for row in rows)
    ]
