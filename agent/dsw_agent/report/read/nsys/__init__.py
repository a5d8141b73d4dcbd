"""Reads one nsys export."""

import contextlib
import re
from functools import partial
from pathlib import Path

from dsw_agent.report.inputs import Unreadable
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.nsys import activity, nvtx, origin, tables
from dsw_agent.report.read.nsys.export import Export
from dsw_agent.report.read.nsys.metrics import Metrics
from dsw_agent.report.read.nsys.sqlite import SqliteExport
from dsw_agent.report.summary.segment import Device, Summary

_START = "TARGET_INFO_SESSION_START_TIME"
_EVENT_TABLES = (*(w.table for w in tables.WORK), *(c.table for c in tables.CALLS), nvtx.TABLE)
TABLES = (
    *_EVENT_TABLES,
    *origin.TABLES,
    _START,
    "ANALYSIS_DETAILS",
    "DIAGNOSTIC_EVENT",
    "GPU_METRICS",
    "StringIds",
    "TARGET_INFO_CUDA_DEVICE",
    "TARGET_INFO_GPU",
    "TARGET_INFO_GPU_METRICS",
)

# Severity is no guide: "No OpenGL events collected" is a warning too.
_LOST_DATA = re.compile(
    r"could not parse|not been started correctly"
    r"|\b(lost|dropped|overflow\w*|incomplete|truncated)\b",
    re.IGNORECASE,
)
_UNFLUSHED = re.compile(r"not all .* collected", re.IGNORECASE)
_INFO, _ERROR = 1, 3


def read(path: Path, into: Events) -> None:
    with contextlib.closing(_open(path)) as export:
        if "StringIds" not in export.tables:
            kind = "a folder of Parquet tables" if path.is_dir() else "a SQLite database"
            raise Unreadable(f"it is {kind}, but not one that nsys exported")
        if export.tables.isdisjoint((*_EVENT_TABLES, _START, "ANALYSIS_DETAILS")):
            raise Unreadable(
                "it is what a failed export leaves behind; export the report again "
                "with the nsys that recorded it, or a newer one"
            )
        _read(export, into)


def is_complete(path: Path) -> bool:
    """Whether an export says that it holds all tables and times of its report."""
    with contextlib.suppress(Unreadable, OSError), contextlib.closing(_open(path)) as export:
        return bool(settings := _settings(export)) and not _is_limited(settings)
    return False


def is_export_of(path: Path, report: Path) -> bool:
    with contextlib.closing(_open(path)) as export:
        return origin.is_export_of(export, report)


def _open(path: Path) -> Export:
    if not path.is_dir():
        return SqliteExport(path)
    from dsw_agent.report.read.nsys.parquet import ParquetExport  # pyarrow is large

    return ParquetExport(path)


def _read(export: Export, into: Events) -> None:
    into.recorded = _read_clock(export, into.summary)
    into.cuts_steps = True
    origin.read(export, into.summary)
    nvtx.read(export, into)
    has_work = any(export.has_rows(work.table) for work in tables.WORK)
    metrics = Metrics(export, into.spool, alone=not has_work)
    into.samples = {gpu: partial(metrics.load, gpu) for gpu in metrics.gpus}
    columns = "id", "name", "memoryBandwidth", "smCount", "computeMajor"
    for number, name, *figures, bus_id in export.rows("TARGET_INFO_GPU", *columns, "busLocation"):
        peak, multiprocessors, major = (figure or 0 for figure in figures)
        into.devices[number] = Device(name or "", peak, multiprocessors, major, str(bus_id or ""))
    activity.read(export, into)
    _read_diagnostics(export, {pid for _, pid in into.work}, into.summary)


def _read_clock(export: Export, into: Summary) -> tuple[int, int] | None:
    """Gives the timestamps of the segment's start and end."""
    if (started_ns := export.value(_START, "utcEpochNs")) is None:
        into.warnings.append("No start time. Export it with the nsys that recorded it.")
    else:
        into.started = started_ns / 1e9
    if _is_limited(settings := _settings(export)):
        into.warnings.append("It was exported with --tables or --times, so parts may be missing.")
    # `nsys export --ts-normalize` and `--ts-shift` move every event, and say by how much.
    into.origin_ns = int(settings.get("EXPORT_CONFIG_TIME_SHIFT") or 0)
    if (duration_ns := export.value("ANALYSIS_DETAILS", "duration")) is None:
        return None
    into.seconds = duration_ns / 1e9
    return into.origin_ns, into.origin_ns + duration_ns


def _settings(export: Export) -> dict[str, str]:
    tables = "META_DATA_EXPORT", "EXPORT_META_DATA"
    return {name: value for table in tables for name, value in export.rows(table, "name", "value")}


def _is_limited(settings: dict[str, str]) -> bool:
    return any(settings.get(f"EXPORT_PARAM_{limit}_TO_EXPORT") for limit in ("TABLES", "TIMES"))


def _read_diagnostics(export: Export, cuda_pids: set[int], into: Summary) -> None:
    for severity, text, process in export.rows("DIAGNOSTIC_EVENT", "severity", "text", "globalPid"):
        if severity == _INFO or not text:
            continue
        # nsys says this of every helper process that does not use CUDA.
        helper = bool(cuda_pids and process) and (process >> 24 & 0xFFFFFF) not in cuda_pids
        if helper and "not been started correctly" in text:
            continue
        if severity == _ERROR or _LOST_DATA.search(text):
            into.warnings.append(f"nsys says: {text}")
        elif _UNFLUSHED.search(text):
            into.unflushed.append(f"nsys says: {text}")
