"""Running `report` from tests, and comparing its tables with those of `nsys stats`."""

import csv
import os
from pathlib import Path

import msgspec
import pytest

from dsw_agent.report import inputs
from dsw_agent.report.build import build

NSYS_STATS = {
    "kernels": "cuda_gpu_kern_sum",
    "cuda_api": "cuda_api_sum",
    "memory": "cuda_gpu_mem_time_sum",
    "nvtx": "nvtx_sum",
    "osrt": "osrt_sum",
}


def report_of(*paths, against=None, step=None):
    """What `--json` prints, without the cost of a new process."""
    old = inputs.find([against]) if against else None
    report = build(inputs.find(list(paths)), lambda _: None, step=step, against=old)
    return msgspec.json.decode(report.as_json())


def by_name(rows):
    return {row["name"]: row for row in rows}


def causes(report):
    return ["/".join(filter(None, (f["kind"], f["cause"]))) for f in report["findings"]]


def by_path(ranges):
    return {"/".join(row["path"]): row for row in ranges}


def recording(name):
    if not (folder := os.environ.get("DSW_TEST_RECORDINGS")):
        pytest.skip("DSW_TEST_RECORDINGS does not name a folder of real GPU recordings")
    return Path(folder) / name


def disk_with(free):
    """What `os.statvfs` says."""
    return os.statvfs_result((1, 1, 10**12, free, free, 0, 0, 0, 0, 255))


def read_csv(path):
    """The rows, or none if nsys had nothing to write."""
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def assert_equals_nsys_stats(rows, expected_rows):
    ours = by_name(rows)
    theirs = {row.get("Name") or row.get("Range") or row["Operation"]: row for row in expected_rows}
    assert len(theirs) == len(expected_rows)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        row = ours[name]
        count = expected.get("Instances") or expected.get("Num Calls") or expected["Count"]
        exact = [count, *(expected[f"{word} (ns)"] for word in ("Total Time", "Med", "Min", "Max"))]
        fields = "count", "total_ns", "median_ns", "min_ns", "max_ns"
        assert [row[field] for field in fields] == [float(value) for value in exact], name
        # Both round to a tenth, and may break a tie in different directions.
        assert row["mean_ns"] == pytest.approx(float(expected["Avg (ns)"]), abs=0.11), name
        assert row["stddev_ns"] == pytest.approx(float(expected["StdDev (ns)"]), abs=0.11), name
