"""Reports that the real nsys and ncu have to convert."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from dsw_agent.errors import UsageError
from dsw_agent.host.disk import Space
from dsw_agent.profiling.manifest import Manifest, Segment
from dsw_agent.report.read import convert, nsys
from report.exports import Export, stream
from report.reporting import (
    NSYS_STATS,
    assert_equals_nsys_stats,
    by_name,
    disk_with,
    read_csv,
    report_of,
)
from support.nsight import NO_CPU_DATA
from support.tools import DSW_AGENT, cli, missing_tool, until

JOB = """
import time, nvtx
nvtx.push_range("never closed")
for _ in range(20):
    with nvtx.annotate("step", domain="train"):
        time.sleep(0.002)
"""


def run_nsys(folder, *words, program="nsys"):
    environment = os.environ | {"TMPDIR": str(folder)}
    subprocess.run([program, *words], cwd=folder, env=environment, check=True, capture_output=True)


def record(folder, program="nsys"):
    options = "--trace=nvtx,osrt", *NO_CPU_DATA, "--output=job"
    run_nsys(folder, "profile", *options, sys.executable, "-c", JOB, program=program)
    return folder / "job.nsys-rep"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if not shutil.which("nsys"):
        missing_tool("nsys is not on PATH")
    return record(tmp_path_factory.mktemp("nsys"))


@pytest.fixture
def old_nsys():
    if not (program := os.environ.get("DSW_TEST_OLD_NSYS")):
        missing_tool("DSW_TEST_OLD_NSYS does not name an older nsys")
    return Path(program)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The TMPDIR of commands that the test starts."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_a_run_is_exported_and_summed_and_leaves_no_trace(recorded, tmp_path, scratch):
    (run := tmp_path / "my run 100%").mkdir()
    names = ["segment-001.nsys-rep", "segment-002.qdrep", "segment-003.nsys-rep"]
    for name in names:
        shutil.copy(recorded, run / name)
    os.truncate(run / names[2], recorded.stat().st_size // 2)
    segments = [
        Segment(index=n, report=name, started=n * 100, status="ok") for n, name in enumerate(names)
    ]
    Manifest(profiler="nsys", started=0, segments=segments).save(run)
    before = {path: path.stat().st_mtime_ns for path in (run, *run.iterdir())}

    result = cli("report", run.name, "--json", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    assert by_name(json.loads(result.stdout)["nvtx"])["train:step"]["count"] == 40
    assert "segment-002.qdrep (2 of 3)" in result.stderr
    assert "segment-003.nsys-rep is left out: nsys could not export it" in result.stderr
    assert {path: path.stat().st_mtime_ns for path in (run, *run.iterdir())} == before
    assert list(scratch.iterdir()) == []


def test_an_export_is_private_and_holds_only_the_tables_needed(recorded):
    conversions = convert.Conversions([], Space(recorded.parent))
    with contextlib.closing(conversions), conversions.of(recorded) as export:
        assert export.parent.stat().st_mode & 0o777 == 0o700
        tables = {file.stem for file in export.glob("*.parquet")}
        assert {"NVTX_EVENTS", "OSRT_API"} <= tables <= set(nsys.TABLES)
    assert not export.parent.exists()


def test_sigterm_stops_the_export_and_removes_it(tmp_path, scratch):
    (stalled := tmp_path / "nsys").write_text(
        "#!/bin/sh\n: > $TMPDIR/export.sqlite\nexec sleep 300\n"
    )
    stalled.chmod(0o755)
    (tmp_path / "a.nsys-rep").write_text("x")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen([DSW_AGENT, "report", tmp_path], env=environment) as process:
        until(lambda: list(scratch.glob("*/export.sqlite")))
        (child,) = psutil.Process(process.pid).children()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not child.is_running()
    assert list(scratch.iterdir()) == []


def test_an_nsys_that_cannot_choose_tables_exports_them_all(recorded, tmp_path, monkeypatch):
    (tmp_path / "nsys").write_text(  # the words are those of nsys 2023.1
        "#!/bin/sh\n"
        """case "$*" in *--tables=*) echo "unrecognised option '$5'"; exit 1;; esac\n"""
        f'exec {shutil.which("nsys")} "$@"\n'
    )
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert by_name(report_of(recorded)["nvtx"])["train:step"]["count"] == 20


def test_a_report_and_its_export_count_once(recorded, tmp_path):
    shutil.copy(recorded, tmp_path)
    run_nsys(tmp_path, "export", "--type=sqlite", recorded.name)
    report = report_of(tmp_path)
    assert by_name(report["nvtx"])["train:step"]["count"] == 20
    assert "job.sqlite is skipped" in report["warnings"][0]


@pytest.mark.parametrize("kind", ["sqlite", "parquetdir"])
def test_an_export_beside_a_report_is_read_without_nsys(recorded, tmp_path, monkeypatch, kind):
    shutil.copy(recorded, tmp_path)
    run_nsys(tmp_path, "export", f"--type={kind}", recorded.name)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert by_name(report_of(tmp_path / recorded.name)["nvtx"])["train:step"]["count"] == 20


def test_a_partial_or_old_export_beside_a_report_is_not_used(recorded, tmp_path):
    report = Path(shutil.copy(recorded, tmp_path))
    tables = "--tables=OSRT_API,StringIds,META_DATA_EXPORT"
    run_nsys(tmp_path, "export", "--type=parquetdir", tables, "--output=job_pqtdir", report)
    with Export(tmp_path / "job.sqlite") as export:
        export.add("META_DATA_EXPORT", name="EXPORT_PARAM_TABLES_TO_EXPORT", value="")
    os.utime(export.path, (0, 0))
    assert by_name(report_of(report)["nvtx"])["train:step"]["count"] == 20


def test_the_export_of_another_recording_never_stands_in(recorded, tmp_path, monkeypatch):
    run_nsys(tmp_path, "export", "--type=sqlite", "--output=job.sqlite", recorded)
    options = "--trace=nvtx", *NO_CPU_DATA, "--output=job"
    run_nsys(tmp_path, "profile", *options, sys.executable, "-c", JOB.replace("20", "7"))
    (tmp_path / "job.sqlite").touch()  # newer than the report, as a true export is
    assert by_name(report_of(tmp_path / "job.nsys-rep")["nvtx"])["train:step"]["count"] == 7
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"nothing shows that job\.sqlite is its export"):
        report_of(tmp_path / "job.nsys-rep")


def test_an_export_that_would_fill_the_disk_is_stopped(tmp_path, monkeypatch):
    (growing := tmp_path / "nsys").write_text(f"#!/bin/sh\n: > {tmp_path}/full\nexec sleep 300\n")
    growing.chmod(0o755)
    (tmp_path / "a.nsys-rep").write_text("x")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    full = (tmp_path / "full").exists
    monkeypatch.setattr(os, "statvfs", lambda _: disk_with(10**8 if full() else 10**10))
    with pytest.raises(UsageError, match="export grew too large and was stopped"):
        report_of(tmp_path)


def test_summaries_equal_those_of_the_installed_nsys_stats(recorded, tmp_path):
    run_nsys(tmp_path, "export", "--type=sqlite", "--lazy=false", "--output=a.sqlite", recorded)
    names, starts, durations = stream(np.random.default_rng(1), list("abcde"), 10**8)
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels(names, starts, durations)
        export.calls("CUPTI_ACTIVITY_KIND_RUNTIME", names + "_v7000", starts, durations)
        export.copies(starts % 14, starts, durations, size=8)
    reports = f"--report={','.join(NSYS_STATS.values())}"
    run_nsys(tmp_path, "stats", reports, "--format=csv", "--output=of", "a.sqlite")

    report = report_of(tmp_path / "a.sqlite")
    for table, stats in NSYS_STATS.items():
        rows = read_csv(tmp_path / f"of_{stats}.csv")
        assert rows
        whole = [row for row in rows if row.get("Range") != ":never closed"]
        assert_equals_nsys_stats(report[table], whole)


@pytest.mark.needs("nsys")
def test_a_report_from_an_older_nsys_is_read(old_nsys, tmp_path):
    assert by_name(report_of(record(tmp_path, old_nsys))["nvtx"])["train:step"]["count"] == 20


def test_a_report_too_new_to_export_is_refused_with_the_cause(recorded, old_nsys, monkeypatch):
    monkeypatch.setenv("PATH", str(old_nsys.parent), prepend=":")
    with pytest.raises(UsageError, match=r"could not export it .* newer nsys"):
        report_of(recorded)


@pytest.mark.needs("nsys")
def test_another_kind_of_file_under_a_reports_name_is_called_so(tmp_path):
    (tmp_path / "a.nsys-rep").write_text("hello " * 99)
    with pytest.raises(UsageError, match="not an Nsight Systems report"):
        report_of(tmp_path)


@pytest.mark.needs("ncu")
def test_an_ncu_run_gives_one_table_over_all_parts(tmp_path):
    installed = Path(shutil.which("ncu")).resolve().parents[1]
    if not (samples := next(installed.glob("**/extras/samples/instructionMix"), None)):
        missing_tool("this ncu has no sample reports")
    segments = []
    for n, name in enumerate(["sobelFloat", "sobelDouble", "sobelFloat", "sobelFloat"], 1):
        report = f"segment-00{n}.ncu-rep"
        shutil.copy(samples / f"{name}.ncu-rep", tmp_path / report)
        segments.append(Segment(index=n, report=report, started=n, ended=n + 1, status="ok"))
    os.truncate(tmp_path / report, 1000)
    Manifest(profiler="ncu", started=0, segments=segments).save(tmp_path)

    report = report_of(tmp_path)

    double, single = report["kernels"]
    assert double["name"] == "void Sobel<double>(uchar4 *, uchar4 *, int, int)"
    # As `ncu --import` prints them for one launch.
    assert (single["count"], single["total_ns"]) == (2, 2 * 31872)
    assert (single["dram_percent"], single["dram_bytes_per_second"]) == (22.19, 133819277108.43)
    (warning,) = report["warnings"]
    assert "segment-004.ncu-rep is left out: ncu could not import it" in warning


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """The report for the CSV that `ncu --import` prints. Only a GPU can record other metrics."""
    (tmp_path / "ncu").write_text('#!/bin/sh\ncat "$2"\n')
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def report(*rows, name="a.ncu-rep", **options):
        lines = (",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)
        (tmp_path / name).write_text("".join(lines))
        return report_of(tmp_path / name, **options)

    return report


NCU_COLUMNS = "Kernel Name", "gpu__time_duration.sum"


def test_ncu_throughput_is_weighted_by_duration_and_null_where_not_collected(imported):
    report = imported(
        [*NCU_COLUMNS, "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"],
        ["", "ns", "%"],
        *(["k", "1,000", "10"], ["k", "3,000", "50"], ["k", "9,000", "n/a"], ["k", "n/a", "1"]),
    )
    (row,) = report["kernels"]
    assert (row["total_ns"], row["dram_percent"], row["dram_bytes_per_second"]) == (13000, 40, None)
    (warning,) = report["warnings"]
    assert warning.endswith("Launches without a duration are left out (1 in all).")

    with pytest.raises(UsageError, match="no durations"):
        imported(["Kernel Name"], [""], ["k"])


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"dram__throughput.avg.pct_of_peak_sustained_elapsed": 70}, (70, None, None)),
        ({"dram__bytes_read.sum": 2000}, (None, None, 2e9)),
        ({"dram__bytes_read.sum": 2000, "dram__bytes_write.sum": 500}, (None, 2.5e9, 2e9)),
    ],
)
def test_metrics_that_the_user_chose_give_dram_values(imported, metrics, expected):
    report = imported([*NCU_COLUMNS, *metrics], ["k", 1000, *metrics.values()])
    columns = "dram_percent", "dram_bytes_per_second", "dram_read_bytes_per_second"
    assert tuple(report["kernels"][0][column] for column in columns) == expected
    assert report["warnings"] == []


def test_ncu_reports_are_compared_per_launch_and_may_be_compressed(imported, tmp_path):
    imported(NCU_COLUMNS, *(["k", ns] for ns in (1000, 1010, 990)), name="old.ncu-repz")
    launches = (["k", ns] for ns in (500, 505, 495, 500))
    report = imported(NCU_COLUMNS, *launches, against=tmp_path / "old.ncu-repz")
    (row,) = report["comparison"]["kernels"]
    assert (row["before_ns"], row["after_ns"], row["significant"]) == (1000, 500, True)
    assert report_of(tmp_path)["kernels"][0]["count"] == 7
