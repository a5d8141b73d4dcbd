"""Where an export comes from: its host, its rank, its session and its report.

These tables also hold the job's whole environment, so nothing else may be taken from them.
"""

import mmap
import re
from pathlib import Path

from dsw_agent.profiling.manifest import RANK_VARIABLES
from dsw_agent.report.read.nsys.export import Export
from dsw_agent.report.summary.segment import Summary

TABLES = ("META_DATA_CAPTURE", "TARGET_INFO_SYSTEM_ENV")


def read(export: Export, into: Summary) -> None:
    capture, system = (
        [(name, str(value)) for name, value in export.rows(table, "name", "value")]
        for table in TABLES
    )
    into.host = dict(system).get("Hostname")
    into.session = dict(capture).get("PROFILING_SESSION_UUID")
    into.began_mid_job = any(
        name.endswith("START_TRIGGER") and value != "Immediate" for name, value in capture
    )
    # nsys 2023 has all variables in one value.
    variables = [value for _, value in capture] + dict(system).get("DeviceEnvironment", "").split(
        ";"
    )
    matches = (re.fullmatch(r'(\w+)="?(\d{1,9})"?', variable) for variable in variables)
    ranks = {match[1]: int(match[2]) for match in matches if match}
    into.rank = next((ranks[name] for name in RANK_VARIABLES if name in ranks), None)


def is_export_of(export: Export, report: Path) -> bool:
    """A report holds the nanoseconds at which it began and ended, as protobuf writes numbers."""
    times = next(iter(export.rows("ANALYSIS_DETAILS", "startTime", "stopTime")), (None,))
    if not all(isinstance(time, int) and time > 1 << 28 for time in times[-1:]):
        return False
    if not report.stat().st_size:
        return False
    with report.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        stop = content.rfind(_varint(times[1]))
        return stop >= 0 and _varint(times[0] or 0) in content[max(stop - 32, 0) : stop + 32]


def _varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])
