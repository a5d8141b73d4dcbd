"""Reduces the CSV that `ncu --import` prints to a summary."""

import csv
import math
from collections import Counter
from pathlib import Path

import numpy as np

from dsw_agent.report.inputs import Unreadable
from dsw_agent.report.range_names import SEPARATOR
from dsw_agent.report.summary.arrays import Numbering
from dsw_agent.report.summary.segment import MAX_BLOCKS, Role, Summary, Timeline
from dsw_agent.report.summary.sums import Sums

_NAME = "Kernel Name"
_DURATION = "gpu__time_duration.sum"
_OF_PEAK = "pct_of_peak_sustained_elapsed"

IMPORT_OPTIONS = (
    "--config-file=off",  # a user's defaults could rename the kernels or change the format
    "--csv",
    "--page=raw",
    "--print-units=base",
    "--metrics=regex:^(gpu__time_duration|gpu__dram_throughput|dram__throughput|dram__bytes).*",
)


def read(path: Path) -> Summary:
    lines = path.read_text(encoding="utf-8", errors="backslashreplace").splitlines()
    summary = Summary(warnings=[line for line in lines if line.startswith("==WARNING==")])
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    launches = [row for row in rows if row.get(_NAME)]  # the row of units has no name
    if not launches:
        raise Unreadable("ncu found no kernel in it")

    names, durations = [], []
    for launch in launches:
        metrics = {key: n for key, text in launch.items() if (n := _number(text)) is not None}
        if _DURATION not in metrics:
            continue
        names.append(launch[_NAME])
        durations.append(round(metrics[_DURATION]))
        sums = summary.counters.setdefault(names[-1], {})
        for column, value in _dram(metrics).items():
            weighted, so_far_ns = sums.get(column, (0.0, 0))
            sums[column] = weighted + value * durations[-1], so_far_ns + durations[-1]
    if not names:
        raise Unreadable(f"it holds no durations; add {_DURATION} to ncu's --metrics")
    if untimed := len(launches) - len(names):
        summary.warnings.append(f"Launches without a duration are left out ({untimed} in all).")
    if not any(summary.counters.values()):
        summary.warnings.append("No DRAM throughput. Record it with `--section SpeedOfLight`.")
    tally = summary.tallies["kernels"]
    tally.add(tally.names.of(names), np.array(durations, np.int64))
    summary.timelines = [_blocks(names, durations)]
    return summary


def _dram(metrics: dict[str, float]) -> dict[str, float]:
    """The report's columns, from whichever metrics the user chose."""

    def rate(counter: str) -> float | None:
        if (size := metrics.get(f"{counter}.sum")) is not None and metrics[_DURATION]:
            return metrics.get(f"{counter}.sum.per_second", size * 1e9 / metrics[_DURATION])
        return metrics.get(f"{counter}.sum.per_second")

    def both(read: float | None, write: float | None) -> float | None:
        return None if read is None or write is None else read + write

    read, write = rate("dram__bytes_read"), rate("dram__bytes_write")
    shares = (metrics.get(f"dram__bytes_{way}.sum.{_OF_PEAK}") for way in ("read", "write"))
    choices = {
        "dram_percent": [
            metrics.get(f"gpu__dram_throughput.avg.{_OF_PEAK}"),
            metrics.get(f"dram__throughput.avg.{_OF_PEAK}"),
            metrics.get(f"dram__bytes.sum.{_OF_PEAK}"),
            both(*shares),
        ],
        "dram_bytes_per_second": [rate("dram__bytes"), both(read, write)],
        "dram_read_bytes_per_second": [read],
        "dram_write_bytes_per_second": [write],
    }
    return {c: v for c, values in choices.items() for v in reversed(values) if v is not None}


def _blocks(names: list[str], durations: list[int]) -> Timeline:
    """ncu has no timeline, so each kernel's launches are dealt out to the blocks in turn."""
    numbers, turns = Numbering[str](), Counter[str]()
    places = []
    for name in names:
        places.append(turns[name] % MAX_BLOCKS)
        turns[name] += 1
    sums = Sums(MAX_BLOCKS, "total", "count")
    sums.add(numbers.of(names), np.array(places), total=np.array(durations), count=1)
    return Timeline(
        gpu=None,
        pid=0,
        edges=np.zeros(MAX_BLOCKS + 1, np.int64),
        roles=np.full(MAX_BLOCKS, Role.NO_LOOP),
        numbers=np.full(MAX_BLOCKS, -1),
        blocks=np.arange(MAX_BLOCKS),
        work=sums.blocks([f"compute{SEPARATOR}{name}" for name in numbers].__getitem__),
    )


def _number(text: str | None) -> float | None:
    try:
        number = float(str(text).replace(",", ""))
    except ValueError:  # empty, or "n/a"
        return None
    return number if math.isfinite(number) else None
