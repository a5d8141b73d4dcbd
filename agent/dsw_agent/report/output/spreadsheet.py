"""One table of the report as CSV, with the columns of the JSON."""

import csv
import sys
from collections.abc import Sequence

from msgspec import Struct

from dsw_agent.report import model
from dsw_agent.text import say, spreadsheet_safe

_ROW_TYPES: dict[str, type[Struct]] = {
    "memory": model.Transfer,
    "dram": model.Bandwidth,
    "drift": model.Drift,
    "segments": model.Segment,
    "findings": model.Finding,
    "gpus": model.Gpu,
    "kernel_classes": model.KernelClass,
    "ranges": model.Range,
    "range_drift": model.RangeDrift,
    "stacks": model.Line,
    "stalls": model.Stall,
}

Table = tuple[Sequence[str], Sequence[Sequence[object]]]  # the headings and the rows


def write(report: model.Report, table: str) -> None:
    headings, rows = {"steps": _steps, "comparison": _comparison}.get(table, _listed)(report, table)
    if not rows:
        say(f"these reports give no rows for the table {table}.")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows(map(_cell, row) for row in rows)


def _listed(report: model.Report, table: str) -> Table:
    rows = getattr(report, table) or []
    row_type = type(rows[0]) if rows else _ROW_TYPES.get(table, model.Timing)
    # A dictionary of metrics becomes a column for each, and other nested values are left out.
    fields = [name for name in row_type.__struct_fields__ if name not in ("steady", "ranks")]
    headings = [n for name in fields for n in (model.METRICS if name == "metrics" else [name])]
    return headings, [
        [
            row.metrics.get(name) if name in model.METRICS else getattr(row, name)
            for name in headings
        ]
        for row in rows
    ]


def _steps(report: model.Report, _: str) -> Table:
    return model.STEP_COLUMNS, list(zip(*report.details.steps(), strict=True))


def _comparison(report: model.Report, _: str) -> Table:
    """All of its changes, each with the name of its list."""
    fields = *model.Change.__struct_fields__, "gpu", "path", "waiting_before_ns", "waiting_after_ns"
    rows = []
    for table in ("steps", "span", "waiting", "time", "gpus", "ranges", "kernels"):
        changes = getattr(report.comparison, table) or []
        for change in changes if isinstance(changes, list) else [changes]:
            rows.append([table, *(getattr(change, name, None) for name in fields)])
    return ("table", *fields), rows


def _cell(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return spreadsheet_safe(" > ".join(value))
    if isinstance(value, list):
        return " ".join("null" if item is None else str(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return spreadsheet_safe(value) if isinstance(value, str) else value
