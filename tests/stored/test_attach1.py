"""A run of `attach` with pieces of format 1, from two ranks of which one stalled."""

from pathlib import Path

from report.reporting import report_of


def test_it_is_reported_whole():
    report = report_of(Path(__file__).with_name("attach1"))
    (stall,) = report["stalls"]
    assert (stall["rank"], stall["gpu"], stall["where"]) == (1, 1, "train.py:30 save")
    assert [gpu["name"] for gpu in report["utilization"]] == ["NVIDIA A100"] * 2
    assert {"load", "compute", "barrier"} <= {line["function"] for line in report["stacks"]}
