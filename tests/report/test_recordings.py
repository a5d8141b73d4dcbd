"""Real GPU recordings, against what NVIDIA's own tools say of them."""

import json
import os
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from dsw_agent.errors import UsageError
from dsw_agent.report.model import TITLES
from dsw_agent.report.read.nsys.tables import CALLS, WORK
from report.reporting import (
    NSYS_STATS,
    assert_equals_nsys_stats,
    by_name,
    by_path,
    causes,
    read_csv,
    recording,
    report_of,
)

WITH_SAMPLES = [
    "a100-back-to-back",
    "a100-isolated",
    "a100-tiny-kernels",
    "rtx3060-stray-metric",
    "rtx3090-metrics",
]
WITH_STATS = [
    *WITH_SAMPLES,
    "2x4090-no-kernels",
    "2xh100-pytorch-nvtx",
    "a4000-pytorch",
    "gb200-graphs",
    "h100-visible-devices",
    "t4-unified-memory",
]


@pytest.mark.parametrize("name", WITH_STATS)
def test_every_summary_equals_nsys_stats(name):
    folder = recording(name)
    report = report_of(folder / "report.sqlite")
    assert any(report[table] for table in NSYS_STATS)
    for table, stats in NSYS_STATS.items():
        assert_equals_nsys_stats(report[table], read_csv(folder / f"{stats}.csv"))
    sizes = read_csv(folder / "cuda_gpu_mem_size_sum.csv")
    assert {row["name"]: row["bytes"] / 1e6 for row in report["memory"]} == pytest.approx(
        {row["Operation"]: float(row["Total (MB)"]) for row in sizes}, abs=0.00051
    )


@pytest.mark.parametrize("name", ["a4000-pytorch", "gb200-graphs", "t4-unified-memory"])
def test_a_recording_cut_into_parts_gives_the_same_tables(name, tmp_path):
    whole = recording(name) / "report.sqlite"
    for part in range(3):
        connection = sqlite3.connect(shutil.copyfile(whole, tmp_path / f"{part}.sqlite"))
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        for table in tables & {"NVTX_EVENTS", *(kind.table for kind in (*WORK, *CALLS))}:
            shared = "AND eventType != 75" if table == "NVTX_EVENTS" else ""  # domains' names
            elsewhere = f"(rowid - 1) * 3 / (SELECT max(rowid) FROM {table}) != {part}"
            connection.execute(f"DELETE FROM {table} WHERE {elsewhere} {shared}")
        connection.commit()
        connection.close()
    expected, summed = report_of(whole), report_of(tmp_path)
    assert len(summed["segments"]) == 3
    assert [summed[table] for table in TITLES] == [expected[table] for table in TITLES]


@pytest.mark.parametrize("name", WITH_SAMPLES)
def test_sampled_values_are_nvidias(name):
    folder = recording(name)
    ours = by_name(report_of(folder / "report.sqlite")["dram"])
    expected = read_csv(folder / "dram_binary_inclusion.csv")
    assert ours.keys() == {row["demangled_name"] for row in expected}
    for theirs in expected:
        row = ours[theirs["demangled_name"]]
        assert (row["gpu"], row["count"]) == (int(theirs["gpu"]), int(theirs["launches"]))
        assert row["count"] - row["launches_sampled"] == int(theirs["launches_without_sample"])
        for direction in ("read", "write"):
            mean = theirs[f"{direction}_mean_pooled"]
            assert row[f"sampled_{direction}_percent"] == (float(mean) if mean else None)


@pytest.mark.parametrize("name", ["a100-back-to-back", "a100-isolated"])
def test_fitted_reads_match_the_bytes_that_the_code_reads(name):
    (row,) = report_of(recording(name) / "report.sqlite")["dram"]
    arithmetic = 400e6 * row["count"] / (row["total_ns"] / 1e9)
    assert row["fitted_read_bytes_per_second"] == pytest.approx(arithmetic, rel=0.03)
    assert row["fit_reliable"]


def test_tiny_kernels_are_marked_unreliable():
    (row,) = report_of(recording("a100-tiny-kernels") / "report.sqlite")["dram"]
    assert (row["fit_reliable"], row["fit_problem"]) == (False, "too_brief")


def test_an_old_export_gives_the_same_as_a_new_one():
    old = report_of(recording("rtx3090-metrics-2022-export") / "report.sqlite")
    new = report_of(recording("rtx3090-metrics") / "report.sqlite")
    assert len(old["dram"]) == 3
    for table in ("dram", "kernels", "cuda_api", "osrt"):
        assert old[table] == new[table]


def test_graph_launches_have_their_own_table():
    (graph,) = report_of(recording("gb200-graphs") / "report.sqlite")["graphs"]
    assert (graph["name"], graph["count"]) == ("[CUDA graph 1]", 1000)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a4000-pytorch", "Not all CUDA events might have been collected"),
        ("rtx3060-stray-metric", "CUPTI activity records"),
        ("h100-visible-devices", "--gpu-metrics-devices"),
        ("empty-2021-export", "No CUDA, NVTX or OS runtime events"),
    ],
)
def test_what_is_missing_is_said(name, words):
    assert words in "\n".join(report_of(recording(name) / "report.sqlite")["warnings"])


def test_a_complete_recording_has_no_warnings():
    assert report_of(recording("a100-back-to-back") / "report.sqlite")["warnings"] == []


def test_a_failed_export_is_refused():
    with pytest.raises(UsageError, match="failed export"):
        report_of(recording("failed-export") / "report.sqlite")


@pytest.mark.parametrize(
    ("name", "gpus", "findings"),
    [
        ("a100-training", [(2609933409, 0, 76042985, 619607982)], ["kernel", "kernel"]),
        ("h100-launch-bound", [(92349154, 0, 49485932, 1482247339)], ["gpu_idle"]),
        ("a100-isolated", [(38607885, 0, 3966159767, 30017239)], ["copies"]),
        (
            "2gpu-fsdp-nccl",
            [(253690832, 17172652, 2954303, 26031025), (256095624, 8229100, 2951192, 31385635)],
            ["kernel"],
        ),
    ],
)
def test_gpu_time_and_findings(name, gpus, findings):
    report = report_of(recording(name) / "report.sqlite")
    uses = "compute_ns", "communication_ns", "copy_ns", "idle_ns"
    assert [tuple(gpu[use] for use in uses) for gpu in report["gpus"]] == gpus
    assert [finding["kind"] for finding in report["findings"]] == findings
    assert len(report["ranges"]) < 200


@pytest.mark.parametrize("export", ["report.sqlite", "parquet"])
def test_the_backward_pass_gets_the_kernels_of_the_autograd_thread(export):
    report = report_of(recording("a100-training") / export)
    rows = by_path(report["ranges"])
    found = [
        (rows[n]["launches"], rows[n]["kernel_ns"]) for n in ("forward", "backward", "optimizer")
    ]
    assert found == [(6920, 468772631), (12300, 971863175), (17760, 298249674)]


@pytest.mark.parametrize("copies", [1, 20])
@pytest.mark.parametrize(("name", "reliable"), [("serial", 5), ("overlapped", 0)])
def test_a_reliable_fit_is_close_to_the_known_traffic(tmp_path, name, reliable, copies):
    for number in range(copies):
        (tmp_path / f"{number}.sqlite").symlink_to(
            recording(f"h100-known-{name}") / "report.sqlite"
        )
    rows = [row for row in report_of(tmp_path)["dram"] if row["fit_reliable"]]
    assert len(rows) >= reliable
    for row in rows:
        kind, kibibytes = re.match(r"void (\w+)<\(int\)(\d+)", row["name"]).groups()
        rate = int(kibibytes) * 1024 * row["count"] / row["total_ns"] * 1e9
        true = 100 * rate / row["peak_bytes_per_second"]
        assert abs(row["fitted_read_percent"] - true * (kind in ("reader", "copier"))) <= 5
        assert abs(row["fitted_write_percent"] - true * (kind in ("writer", "copier"))) <= 12


def test_a_real_fix_is_confirmed_and_the_same_code_does_not_differ():
    before, after = recording("h100-steps-before"), recording("h100-steps-after")
    assert report_of(before)["findings"][0]["where"] == "data"
    report = report_of(after, against=before)
    changed = [row["name"] for row in report["comparison"]["ranges"] if row["significant"]]
    assert changed == ["step #", "data", "optimizer"]
    assert report["warnings"] == []

    same = report_of(after / "segment-001.sqlite", against=after / "segment-002.sqlite")
    tables = (same["comparison"][table] for table in ("ranges", "gpus", "kernels"))
    assert not any(row["significant"] for table in tables for row in table)


def exam(part):
    """The model-labelled answers that lie beside the recordings."""
    folder = os.environ.get("DSW_TEST_RECORDINGS")
    return json.loads(Path(folder, "exam.json").read_text())[part] if folder else []


@pytest.mark.long
@pytest.mark.parametrize("case", exam("cases"), ids=lambda case: case["recording"])
def test_a_real_job_gets_its_known_step_and_findings(case):
    folder = recording(case["recording"])
    report = report_of(*folder.glob("*.sqlite"), *folder.glob("*.json.gz"))
    mean_ms = report["steps"] and report["steps"]["mean_ns"] / 1e6
    if "step_ms" in case:
        assert 0.95 * case["step_ms"][0] <= mean_ms <= 1.05 * case["step_ms"][1]
    assert not mean_ms or mean_ms >= case.get("no_step_under_ms", 0)
    found = [{cause, cause.partition("/")[0]} for cause in causes(report)]
    assert "first" not in case or found[0] & set(case["first"])
    assert set(case.get("has", [])) <= set().union(*found)
    assert not set(case.get("never", [])) & set().union(*found)


@pytest.mark.long
@pytest.mark.parametrize("pair", exam("pairs"), ids=lambda pair: pair["after"])
def test_a_real_change_is_measured(pair):
    report = report_of(recording(pair["after"]), against=recording(pair["before"]))
    change, known = report["comparison"]["steps"], pair["change_percent"]
    assert change["significant"] == (known is not None)
    assert known is None or known[0] - 5 <= change["change_percent"] <= known[1] + 5
