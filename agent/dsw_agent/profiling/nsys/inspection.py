"""What a report really holds. nsys can exit 0 without the events or metrics it was asked for."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import Space, bytes_under
from dsw_agent.host.nsys.call import one_line
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.profiling.run_folder import RunFolder

_SMALL_BYTES = 1e6  # a larger report is not empty, and a whole export of it takes seconds
_LARGEST_WHOLE_EXPORT_BYTES = 50e6
_SMALL_TABLES = (
    "ANALYSIS_DETAILS",
    "DIAGNOSTIC_EVENT",
    "TARGET_INFO_GPU_METRICS",
    "TARGET_INFO_SESSION_START_TIME",
)
_METRIC_TABLES = ("GPU_METRICS", "GENERIC_EVENTS")  # the second up to 2023.1
_GPU_TABLES = (*_SMALL_TABLES, *_METRIC_TABLES, "GENERIC_EVENT_TYPES", "TARGET_INFO_GPU")
_READ_NAMES = ("GR Active", "SM% Active", "Tensor", "%RAM", "GPU Memory", "PCIe _X")  # by `report`
_READ_METRICS = (
    "SELECT timestamp, typeId, metricId, value FROM main.GPU_METRICS WHERE (typeId, metricId) IN"
    " (SELECT typeId, metricId FROM main.TARGET_INFO_GPU_METRICS WHERE "
    + " OR ".join(f"metricName LIKE '{name}%'" for name in _READ_NAMES)
    + ")"
)
_EVENT_TABLES = (
    "SELECT DISTINCT t.name FROM sqlite_master t, pragma_table_info(t.name) c"
    " WHERE t.type = 'table' AND c.name IN ('start', 'timestamp')"
    " AND t.name NOT IN ('DIAGNOSTIC_EVENT', 'PROFILER_OVERHEAD')"
)
_SPAN = (
    "SELECT utcEpochNs / 1e9, (utcEpochNs + duration) / 1e9"
    " FROM TARGET_INFO_SESSION_START_TIME, ANALYSIS_DETAILS"
)
_METRICS_NOTE = "SELECT text FROM DIAGNOSTIC_EVENT WHERE severity > 1 AND text LIKE '%GPU metric%'"


class Contents(NamedTuple):
    """None stands for what was not looked at."""

    span: tuple[float, float] | None = None  # when collection really began and ended
    has_events: bool | None = None
    has_metrics: bool | None = None
    metrics_note: str = ""  # nsys's own word on why there are none


def inspect(nsys: Nsys, report: Path, wants_metrics: bool) -> Contents:
    """Raises AgentError if the report is broken. One that there is no space to check passes."""
    try:
        return _inspect(nsys, report, wants_metrics)
    except sqlite3.Error as error:
        raise AgentError(f"its report is incomplete: {error}") from None
    except AgentError as error:
        if error.code != "no_space":
            raise AgentError(f"nsys cannot read its report: {error}") from None
    except OSError:
        pass
    return Contents()


def _inspect(nsys: Nsys, report: Path, wants_metrics: bool) -> Contents:
    size = 0 if report.suffix == ".sqlite" else bytes_under(report)
    whole = size < _SMALL_BYTES or not nsys.exports_single_tables
    if whole and size > (_LARGEST_WHOLE_EXPORT_BYTES if wants_metrics else _SMALL_BYTES):
        return Contents()
    with _exported(nsys, report, () if whole else _SMALL_TABLES) as database:
        span = database.execute(_SPAN).fetchone()
        event_tables = [name for (name,) in database.execute(_EVENT_TABLES)]
        has_events = _has_rows(database, event_tables) if whole else None
        has_metrics = _has_rows(database, _METRIC_TABLES if whole else ["TARGET_INFO_GPU_METRICS"])
        noted = _has_rows(database, ["DIAGNOSTIC_EVENT"])
        note = database.execute(_METRICS_NOTE).fetchone() if noted else None
    if wants_metrics and not (has_metrics or whole):  # quick, if they really are missing
        with _exported(nsys, report, ("ANALYSIS_DETAILS", *_METRIC_TABLES)) as database:
            has_metrics = _has_rows(database, _METRIC_TABLES)
    return Contents(span, has_events, has_metrics, one_line(note[0]) if note else "")


def strip(nsys: Nsys, report: Path, target: Path, folder: RunFolder) -> Path:
    """Export only the GPUs and their metrics. The environments are in other tables."""
    with _exported(nsys, report, _GPU_TABLES) as database:
        if bytes_under(report.parent) > folder.spare_bytes():
            raise AgentError("there is not enough space in the run's folder")
        target.touch(0o600)
        database.execute("ATTACH ? AS kept", [os.fsencode(target)])
        database.execute("CREATE TABLE kept.StringIds (id INTEGER PRIMARY KEY, value TEXT)")
        tables = _tables_in(database) & set(_GPU_TABLES)
        for name in tables:
            is_named = name == "GPU_METRICS" and "TARGET_INFO_GPU_METRICS" in tables
            rows = _READ_METRICS if is_named else f"SELECT * FROM main.{name}"
            database.execute(f"CREATE TABLE kept.{name} AS {rows}")
    return target


@contextlib.contextmanager
def _exported(nsys: Nsys, report: Path, tables: Sequence[str]) -> Iterator[sqlite3.Connection]:
    """Beside the report and not in TMPDIR, where the next segment needs the space."""
    with tempfile.TemporaryDirectory(prefix=".check-", dir=report.parent) as folder:
        if (export := report).suffix != ".sqlite":
            export = Path(folder, "export")
            nsys.export(report, "sqlite", export, tables, Space(report.parent).left)
        with contextlib.closing(sqlite3.connect(export)) as database:
            yield database


def _tables_in(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master")}


def _has_rows(database: sqlite3.Connection, tables: Sequence[str]) -> bool:
    queries = (f'SELECT 1 FROM "{name}" LIMIT 1' for name in _tables_in(database) & set(tables))
    return any(database.execute(query).fetchone() for query in queries)
