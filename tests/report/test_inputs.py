"""What `report` takes, and what it says about what it cannot take."""

import json
import os
import sqlite3
import subprocess
import sys

import pytest

from dsw_agent.errors import UsageError
from dsw_agent.profiling.manifest import Manifest, Segment
from report.exports import EPOCH, Export, Phase, pretend_exported, to_parquet, train
from report.reporting import disk_with, report_of
from support.tools import cli


def good(path, **options):
    with Export(path, **options) as export:
        export.nvtx("step", range(2000), range(5, 2005))
    return path


def cut(missing_bytes):
    return lambda path: os.truncate(path, good(path).stat().st_size - missing_bytes)


def database(script):
    def write(path):
        connection = sqlite3.connect(path)
        connection.executescript(script)
        connection.close()

    return write


def with_kernels(**columns):
    def write(path):
        with Export(path) as export:
            export.add("CUPTI_ACTIVITY_KIND_KERNEL", start=[0, 1], **columns)

    return write


BAD_FILES = {
    "the file is empty": ("bad.sqlite", lambda path: path.touch()),
    "no SQLite export": ("bad.sqlite", lambda path: path.write_text("hello " * 999)),
    "truncated, damaged": ("bad.sqlite", cut(8192)),
    "is truncated": ("bad.sqlite", cut(100)),
    "not one that nsys exported": ("bad.sqlite", database("CREATE TABLE t (a)")),
    "failed export": ("bad.sqlite", database("CREATE TABLE StringIds (id, value)")),
    "no such column: demangledName": ("bad.sqlite", with_kernels(end=[1, 2])),
    "missing values": ("bad.sqlite", with_kernels(end=[1, None], demangledName=1)),
    "not a regular file": ("bad.sqlite", os.mkfifo),
    "ends in none of": ("bad.txt", lambda path: path.write_text("hello")),
    "QdstrmImporter": ("bad.qdstrm", lambda path: path.write_text("hello")),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_alone_and_left_out_among_good_ones(tmp_path, cause):
    name, write = BAD_FILES[cause]
    write(bad := tmp_path / name)
    with pytest.raises(UsageError, match=f"{name}: .*{cause}"):
        report_of(bad)
    report = report_of(bad, good(tmp_path / "good.sqlite"))
    assert report["nvtx"][0]["count"] == 2000
    (warning,) = report["warnings"]
    assert warning.startswith(f"{bad} is left out") and cause in warning


def test_a_segment_that_fails_halfway_adds_nothing(tmp_path):
    with Export(tmp_path / "bad.sqlite") as export:
        export.kernels("k", 0, 5)
        export.add("NVTX_EVENTS", start=0)
    good(tmp_path / "good.sqlite")
    assert report_of(tmp_path)["kernels"] == []


def test_a_live_run_is_read_as_far_as_it_has_come(tmp_path):
    statuses = ["ok", "ok", "failed", "writing", "recording"]
    segments = [
        Segment(index=n, report=f"segment-00{n}.sqlite", started=n, status=status)
        for n, status in enumerate(statuses, 1)
    ]
    segments[2].problem = "the disk was full"
    Manifest(profiler="nsys", started=0, segments=segments).save(tmp_path)
    for n in (1, 3, 4):
        good(tmp_path / f"segment-00{n}.sqlite")
    report = report_of(tmp_path)
    assert report["nvtx"][0]["count"] == 2000
    assert [segment["problem"] for segment in report["segments"]] == [
        None,
        "the file is missing",
        "the disk was full",
        "still being written",
        "still being recorded",
    ]
    assert len(report["warnings"]) == 4


def test_a_lost_start_time_is_only_a_warning(tmp_path):
    report = report_of(good(tmp_path / "a.sqlite", started=None))
    assert (report["nvtx"][0]["count"], report["coverage"]) == (2000, None)
    assert "No start time" in report["warnings"][0]


def test_lost_data_warnings_are_passed_on_once_for_all_segments(tmp_path):
    lost = "Not all CUDA events might have been collected."
    for number in range(5):
        with Export(tmp_path / f"{number}.sqlite") as export:
            export.nvtx("step", 0, 1)
            export.add("DIAGNOSTIC_EVENT", severity=2, text=[lost, "No OpenGL events collected."])
    (warning,) = report_of(tmp_path)["warnings"]
    assert warning.endswith(f"1.sqlite and 3 more: nsys says: {lost}")


def test_a_file_named_twice_counts_once(tmp_path):
    path = good(tmp_path / "a b?#%41.sqlite")
    assert report_of(path, tmp_path, path)["nvtx"][0]["count"] == 2000


def test_nothing_is_written_to_the_inputs_or_beside_them(tmp_path):
    path = good(tmp_path / "a.sqlite")
    database("PRAGMA journal_mode = WAL")(path)  # the kind that even readers make files for
    before = tmp_path.stat().st_mtime_ns, path.read_bytes()
    assert report_of(tmp_path)["nvtx"]
    assert (tmp_path.stat().st_mtime_ns, path.read_bytes()) == before


def test_paths_that_hold_nothing_to_read_are_usage_errors(tmp_path):
    with pytest.raises(UsageError, match="neither a manifest"):
        report_of(tmp_path)
    Manifest(profiler="nsys", started=0).save(tmp_path)
    with pytest.raises(UsageError, match="recorded no segment"):
        report_of(tmp_path)
    result = cli("report", tmp_path / "typo")
    assert (result.returncode, result.stdout) == (2, "")
    assert "typo does not exist" in result.stderr


def test_nsys_and_ncu_reports_are_not_mixed(tmp_path):
    good(tmp_path / "a.sqlite")
    (tmp_path / "b.ncu-rep").write_text("x")
    with pytest.raises(UsageError, match="cannot be added up"):
        report_of(tmp_path)


@pytest.mark.parametrize("profiler", ["nsys", "ncu"])
def test_a_missing_profiler_is_named(tmp_path, profiler):
    (tmp_path / f"a.{profiler}-rep").write_text("x")
    result = cli("report", tmp_path, env=os.environ | {"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert f"{profiler} is not on PATH" in result.stderr


def test_sqlite_needs_no_profiler(tmp_path):
    result = cli("report", good(tmp_path / "a.sqlite"), "--json", env={"PATH": str(tmp_path)})
    assert json.loads(result.stdout)["nvtx"][0]["count"] == 2000


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    hide = "import sys; sys.modules['numpy'] = None; from dsw_agent.cli import main; exit(main())"
    command = [sys.executable, "-c", hide, "report", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "needs numpy" in result.stderr and "pip install '.[report]'" in result.stderr


def test_a_folder_of_parquet_tables_gives_the_same_report(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        train(export, 20, {"data": Phase(5), "work": Phase(8, ("k", "l"), tid=101)})
        export.nvtx("registered", 0, [1, None], registered=True)
        export.copies(1, 0, 5, 100)
    expected = report_of(tmp_path / "a.sqlite")
    folder = to_parquet(tmp_path / "a.sqlite", tmp_path / "tables")
    found = report_of(folder)
    assert {key for key in expected if expected[key] != found[key]} == {"segments", "warnings"}

    both = report_of(tmp_path)
    assert both["kernels"] == expected["kernels"]
    assert "the same recording as" in both["warnings"][0]

    os.truncate(folder / "NVTX_EVENTS.parquet", 100)
    with pytest.raises(UsageError, match="NVTX_EVENTS is truncated or damaged"):
        report_of(folder)


@pytest.mark.parametrize("name", ["b.qdstrm", "b.nsys-rep.gz", "b.NSYS-REP", "b.nvvp"])
def test_no_file_that_looks_like_a_report_is_skipped_in_silence(tmp_path, name):
    good(tmp_path / "a.sqlite")
    (tmp_path / name).write_text("x")
    (tmp_path / "notes.txt").write_text("x")
    for _ in ("as loose files", "as a run"):
        (warning,) = report_of(tmp_path)["warnings"]
        assert warning.startswith(f"{tmp_path / name} is left out")
        a_run(tmp_path, report="a.sqlite")


def a_run(folder, report="segment-001.sqlite", *, ended_by="job_exit", warning=None, **facts):
    folder.mkdir(exist_ok=True)
    times = {"started": EPOCH, "ended": EPOCH + 12}
    segment = Segment(
        index=1, report=report, status="ok", ended_by=ended_by, warning=warning, **times
    )
    run = Manifest(profiler="nsys", segments=[segment], **times, **facts)
    run.save(folder)
    return run


@pytest.mark.parametrize("folder", ["out", "out.run"])
@pytest.mark.parametrize("linked", [False, True])
def test_the_name_that_nsys_would_have_written_finds_the_run(tmp_path, folder, linked):
    a_run(tmp_path / folder, state="finished", exit_code=7)
    good(tmp_path / folder / "segment-001.sqlite")
    if linked:
        (tmp_path / "out.nsys-rep").symlink_to(f"{folder}/segment-001.nsys-rep")
        (tmp_path / folder / "segment-001.nsys-rep").write_text("x")
    assert report_of(tmp_path / "out.nsys-rep")["runs"][0]["exit_code"] == 7


def test_the_recorded_time_and_the_warnings_are_the_manifests(tmp_path):
    a_run(tmp_path, profiler_version="2026.1", warning="it has no GPU metrics")
    good(tmp_path / "segment-001.sqlite", seconds=13)
    report = report_of(tmp_path)
    assert report["coverage"]["recorded_seconds"] == 12
    assert report["warnings"] == [f"{tmp_path}/segment-001.sqlite: it has no GPU metrics"]


def test_the_report_of_a_run_that_was_killed_is_read(tmp_path):
    Manifest(profiler="nsys", started=0, segments=[Segment(index=1, started=0)]).save(tmp_path)
    (tmp_path / ".dsw-agent.lock").write_text("x")
    pretend_exported(good(tmp_path / "segment-001.sqlite"), tmp_path / "segment-001.nsys-rep")
    result = cli("report", tmp_path, env={"PATH": str(tmp_path), "XDG_CACHE_HOME": os.devnull})
    assert "from one `step` to the next" in result.stdout and "the run failed" in result.stdout


@pytest.mark.parametrize(("ended_by", "warnings"), [("deadline", 1), ("job_exit", 2)])
def test_only_the_warning_that_every_stopped_segment_has_is_dropped(tmp_path, ended_by, warnings):
    a_run(tmp_path, ended_by=ended_by)
    with Export(tmp_path / "segment-001.sqlite") as export:
        export.nvtx("step", [0, 5, 10], [4, 9, None])
        texts = [
            "Could not parse 2 CUPTI records.",
            "Not all NVTX events might have been collected.",
        ]
        export.add("DIAGNOSTIC_EVENT", severity=2, text=texts)
    for path in (tmp_path, export.path):
        assert [each.partition("says: ")[2] for each in report_of(path)["warnings"]] == texts[
            :warnings
        ]


def test_a_report_that_does_not_fit_in_tmpdir_is_refused_before_its_export(tmp_path, monkeypatch):
    (tmp_path / "a.nsys-rep").write_bytes(bytes(10**6))
    monkeypatch.setattr(os, "statvfs", lambda _: disk_with(4 * 10**6))
    with pytest.raises(UsageError, match=r"not enough disk space .* 3 MB .* Set TMPDIR"):
        report_of(tmp_path)
