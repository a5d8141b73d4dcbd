import contextlib
import sqlite3
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsw_agent.profiling.manifest import Manifest, Segment
from dsw_agent.report.read.nsys.export import Column
from dsw_agent.report.read.nsys.parquet import ParquetExport
from dsw_agent.report.read.nsys.sqlite import SqliteExport
from dsw_agent.report.summary import arrays
from dsw_agent.report.summary.tally import Tally
from report.exports import EPOCH, Export, to_parquet
from report.reporting import by_name, report_of

EVENTS = st.tuples(st.sampled_from("abc"), st.integers(0, 5) | st.integers(0, 10**12))


@given(st.lists(st.lists(st.lists(EVENTS, min_size=1, max_size=8), max_size=3), max_size=5))
def test_statistics_are_exact_however_the_events_are_divided(segments):
    total, durations_of = Tally(), {}
    for chunks in segments:
        tally = Tally()
        for chunk in chunks:
            names, durations = zip(*chunk, strict=True)
            tally.add(tally.names.of(names), np.array(durations))
            for name, duration in chunk:
                durations_of.setdefault(name, []).append(duration)
        total.merge(tally)

    rows = total.timings()
    assert sorted(row.name for row in rows) == sorted(durations_of)
    for row in rows:
        values = durations_of[row.name]
        assert (row.count, row.total_ns) == (len(values), sum(values))
        assert (row.min_ns, row.max_ns) == (min(values), max(values))
        assert row.median_ns == statistics.median(values)
        assert row.mean_ns == pytest.approx(statistics.mean(values), abs=0.06)
        stddev = statistics.stdev(values) if len(values) > 1 else 0
        assert row.stddev_ns == pytest.approx(stddev, abs=0.06)


def test_segments_are_joined_by_name_and_not_by_string_id(tmp_path):
    with Export(tmp_path / "1.sqlite") as export:
        export.kernels(["a", "b", "a"], [0, 10, 20], [1, 100, 2])
    with Export(tmp_path / "2.sqlite") as export:
        export.kernels(["b", "a"], [0, 10], [300, 9])
    rows = report_of(tmp_path)["kernels"]
    assert [(row["name"], row["count"], row["median_ns"]) for row in rows] == [
        ("b", 2, 200),
        ("a", 3, 2),
    ]


def test_no_row_is_lost_or_repeated_between_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "ROWS_PER_CHUNK", 7)
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", np.arange(100), np.arange(100))
        export.nvtx("r", np.zeros(100, int), np.arange(100))
    report = report_of(tmp_path)
    for (row,) in (report["kernels"], report["nvtx"]):
        assert (row["count"], row["total_ns"]) == (100, 4950)


def test_versions_of_one_api_call_share_a_row(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        names = ["cudaMalloc_v3020", "cudaMalloc_v7000", "cuMemAlloc_v2"]
        export.calls("CUPTI_ACTIVITY_KIND_RUNTIME", names, [0, 0, 0], [5, 5, 1])
    rows = report_of(tmp_path)["cuda_api"]
    assert [(row["name"], row["count"]) for row in rows] == [
        ("cudaMalloc", 2),
        ("cuMemAlloc_v2", 1),
    ]


def test_copies_go_by_direction_with_migrations_apart(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.copies([1, 1, 11, 2], [0, 10, 20, 30], 5, [100, 200, 4096, 7])
        export.on_gpu("CUPTI_ACTIVITY_KIND_MEMSET", 40, 5, bytes=64)
    assert {row["name"]: row["bytes"] for row in report_of(tmp_path)["memory"]} == {
        "[CUDA memcpy Host-to-Device]": 300,
        "[CUDA memcpy Unified Host-to-Device]": 4096,
        "[CUDA memcpy Device-to-Host]": 7,
        "[CUDA memset]": 64,
    }


def test_an_nvtx_domain_belongs_to_its_process(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("NCCL", 0, None, kind=75, domain=1, pid=1)
        export.nvtx("cuBLAS", 0, None, kind=75, domain=1, pid=2, registered=True)
        export.nvtx("work", 0, 3, domain=1, pid=1, registered=True)
        export.nvtx("work", 0, 2, domain=1, pid=2, kind=60)
        export.nvtx("work", 0, 1, pid=2)
        export.nvtx("a mark", 0, None, kind=34)
    report = report_of(tmp_path)
    assert [row["name"] for row in report["nvtx"]] == ["NCCL:work", "cuBLAS:work", ":work"]
    assert report["warnings"] == []


@pytest.mark.parametrize("shift", [0, EPOCH * 10**9])
@pytest.mark.parametrize(("start", "end"), [(500, None), (500, 10**9), (10**12, 10**12)])
def test_a_range_cut_by_the_segments_end_is_named_and_not_counted(tmp_path, start, end, shift):
    with Export(tmp_path / "a.sqlite", seconds=1) as export:
        export.add("META_DATA_EXPORT", name="EXPORT_CONFIG_TIME_SHIFT", value=str(shift))
        export.nvtx("step", shift, shift + 400)
        export.nvtx("step", shift + start, end and shift + end)
    report = report_of(tmp_path)
    assert [(row["count"], row["total_ns"]) for row in report["nvtx"]] == [(1, 400)]
    assert "not counted (1 in all): :step" in report["warnings"][0]


def test_a_name_that_is_not_utf8_is_kept(tmp_path):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("x", 0, 1)
        export.connection.execute("UPDATE NVTX_EVENTS SET text = CAST(x'61ff' AS TEXT)")
    assert report_of(tmp_path)["nvtx"][0]["name"] == r":a\xff"


def test_coverage_is_the_recorded_share_of_the_whole_run(tmp_path):
    for name, seconds in (("1.sqlite", 30), ("2.sqlite", 10)):
        with Export(tmp_path / name, seconds=seconds) as export:
            export.kernels("k", 0, 1)
    segments = [
        Segment(index=1, report="1.sqlite", started=1000, ended=1030, status="ok"),
        Segment(index=2, report="2.sqlite", started=1040, ended=1070, status="ok"),
        Segment(index=3, started=1080, ended=1090, status="failed", problem="disk full"),
    ]
    Manifest(profiler="nsys", started=1000, ended=1100, segments=segments).save(tmp_path)
    coverage = report_of(tmp_path)["coverage"]
    assert coverage == {"started": 1000, "ended": 1100, "recorded_seconds": 40, "share": 0.4}


def write_segments(folder, durations_by_name, *, apart=20):
    """File names run against time, so that only the start times give the order."""
    for place, durations in enumerate(zip(*durations_by_name.values(), strict=True)):
        with Export(folder / f"{9 - place}.sqlite", started=EPOCH + apart * place) as export:
            for name, duration in zip(durations_by_name, durations, strict=True):
                export.kernels(name, np.arange(1 if name == "rare" else 10), duration)


def test_drift_names_the_kernels_that_changed_with_the_costliest_first(tmp_path):
    write_segments(
        tmp_path,
        {
            "slower": [100, 100, 110, 120, 130, 130],
            "faster": [1000, 1000, 1000, 900, 900, 900],
            "steady": [500, 500, 900, 100, 510, 510],
            "rare": [1, 1, 1, 9, 9, 9],
        },
    )
    drift = report_of(tmp_path)["drift"]
    assert [(row["name"], row["change_percent"]) for row in drift] == [
        ("faster", -10),
        ("slower", 30),
    ]
    assert by_name(drift)["slower"]["segment_medians_ns"] == [100, 100, 110, 120, 130, 130]


def test_reports_recorded_side_by_side_have_no_drift_and_cover_their_time_once(tmp_path):
    write_segments(tmp_path, {"k": [100, 200]}, apart=1)
    report = report_of(tmp_path)
    assert report["drift"] is None
    assert (report["coverage"]["recorded_seconds"], report["coverage"]["share"]) == (11, 1)


@pytest.mark.parametrize("durations", [[7, 7, 7], [7, 7, 77], [77, 77, 7], [7, 8, 7], [-7, -7]])
def test_a_column_that_only_begins_by_repeating_is_read_whole(tmp_path, durations):
    with Export(tmp_path / "a.sqlite") as export:
        export.kernels("k", 1000 * np.arange(len(durations)), np.array(durations))
    (row,) = report_of(tmp_path)["kernels"]
    assert (row["count"], row["total_ns"]) == (len(durations), sum(durations))


@pytest.mark.parametrize("as_parquet", [False, True])
def test_a_kernels_blocks_are_the_product_of_its_grid(tmp_path, as_parquet):
    path = tmp_path / "a.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE kernels (gridX INTEGER, gridY INTEGER)")
        database.execute("INSERT INTO kernels VALUES (2, 3), (5, NULL), (2147483647, 65535)")
    export = ParquetExport(to_parquet(path, tmp_path / "a")) if as_parquet else SqliteExport(path)
    with contextlib.closing(export):
        ((blocks,),) = export.chunks("kernels", Column("gridX", 0, times=("gridY", "gridZ")))
    assert blocks.tolist() == [6, 5, 2147483647 * 65535]
