"""Which files are one job, which GPU is which, and what a recording lacks."""

import shlex

import numpy as np
import pytest

from dsw_agent.errors import UsageError
from dsw_agent.profiling.manifest import Manifest, Segment
from report.exports import EPOCH, METRIC_NAMES, MS, Export, Phase, train
from report.jobs import repeat
from report.reporting import by_name, report_of
from support.tools import cli


def record(path, *, later=0, pid=100, **origin):
    path.parent.mkdir(exist_ok=True)
    with Export(path, started=EPOCH + later, seconds=1) as export:
        export.origin(**origin)
        train(export, 10, {"work": Phase(10, ("k",))}, pid=pid)
    return path


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"later": 9, "pid": 200}),
        ({"session": "a"}, {"later": 9, "session": "b"}),  # as in a container
        ({"host": "a"}, {"later": 9, "host": "a"}),  # nsys 2023 has no sessions
        ({"host": "a"}, {"later": 9, "host": "b"}),
        ({"rank": 0}, {"rank": 0, "pid": 200}),
    ],
)
def test_two_runs_are_refused_with_the_line_that_compares_them(tmp_path, one, other):
    record(tmp_path / "before.sqlite", **one)
    record(tmp_path / "the new.sqlite", **other)
    done = cli("report", "the new.sqlite", "before.sqlite", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    line = shlex.split(done.stderr.splitlines()[-1])
    assert line == ["dsw-agent", "report", "the new.sqlite", "--against", "before.sqlite"]
    assert "mean step" in cli(*line[1:], cwd=tmp_path).stdout


def test_two_runs_of_several_ranks_are_refused(tmp_path):
    for number, name in enumerate(("before", "after")):
        for rank in (0, 1):
            record(tmp_path / name / f"{rank}.sqlite", later=9 * number, rank=rank, pid=100 + rank)
    with pytest.raises(UsageError, match=r"report \S+/after --against \S+/before"):
        report_of(*tmp_path.glob("*/*.sqlite"))


def test_two_traces_of_one_process_that_count_the_same_steps_are_two_runs(tmp_path):
    def play(name, first, later):
        def step(job, number):
            with job.range(f"ProfilerStep#{first + number}"):
                job.train()

        return repeat(4, step).torch(tmp_path / name, started=EPOCH + later)

    assert report_of(play("a.json", 2, 0), play("b.json", 9, 5))["steps"]["count"] == 6
    with pytest.raises(UsageError, match="two different runs"):
        report_of(tmp_path / "a.json", play("c.json", 2, 5))


@pytest.mark.parametrize(
    ("origins", "expected"),
    [
        ([{"host": "a"}, {"host": "b"}], [("a", None), ("b", None)]),
        ([{"rank": 1, "later": 50}, {"rank": 0}], [(None, 0), (None, 1)]),
        ([{"session": "a"}, {"session": "a", "later": 9}], [(None, None)]),
    ],
)
def test_a_gpu_has_a_row_for_each_host_and_rank(tmp_path, origins, expected):
    paths = [record(tmp_path / str(n) / "a.sqlite", **each) for n, each in enumerate(origins)]
    report = report_of(*paths)
    assert [(gpu["host"], gpu["rank"]) for gpu in report["gpus"]] == expected
    assert "secret" not in str(report)
    if len(expected) > 1:
        assert [gpu["span_ns"] for gpu in report["gpus"]] == pytest.approx([100 * MS] * 2, rel=0.02)


def test_the_rank_of_a_launcher_is_not_given_to_its_workers(tmp_path):
    with Export(record(tmp_path / "a.sqlite", rank=0), seconds=1) as export:
        train(export, 10, {"work": Phase(10, ("k",))}, pid=101, device=1)
    assert [gpu["rank"] for gpu in report_of(tmp_path)["gpus"]] == [None, None]


def test_the_manifest_gives_the_rank_of_a_report_without_its_environment(tmp_path):
    for rank in (3, 4):
        record(tmp_path / str(rank) / "segment-001.sqlite", later=9 * rank)
        segment = Segment(index=1, report="segment-001.sqlite", started=9 * rank, status="ok")
        run = Manifest(profiler="nsys", started=0, segments=[segment], rank=rank, host="h")
        run.save(tmp_path / str(rank))
    gpus = report_of(tmp_path / "3", tmp_path / "4")["gpus"]
    assert [(gpu["host"], gpu["rank"]) for gpu in gpus] == [("h", 3), ("h", 4)]


@pytest.mark.parametrize(("until_ms", "warned"), [(40, True), (110, False)])
def test_metrics_that_stop_part_way_get_a_warning(tmp_path, until_ms, warned):
    times = np.arange(0, until_ms * MS, MS // 10)
    with Export(record(tmp_path / "a.sqlite"), seconds=1) as export:
        export.metrics(0, times, dict.fromkeys(METRIC_NAMES, 0 * times + 50))
    warnings = report_of(tmp_path)["warnings"]
    assert ["cover only 39%" in each for each in warnings] == [True] * warned


def test_metrics_from_a_second_nsys_are_joined_by_time(tmp_path):
    record(tmp_path / "trace.sqlite", later=2)
    times = np.arange(0, 4000 * MS, MS)
    with Export(tmp_path / "metrics.sqlite", seconds=4) as export:
        active = np.where((times >= 2000 * MS) & (times < 2200 * MS), 80, 0)
        export.metrics(0, times, dict.fromkeys([*METRIC_NAMES, "SM Active"], active))
    facts = {"started": EPOCH, "ended": EPOCH + 4, "status": "ok"}
    segments = [
        Segment(index=1, report="trace.sqlite", **facts),
        Segment(index=2, report="metrics.sqlite", metrics_only=True, **facts),
    ]
    Manifest(profiler="nsys", started=EPOCH, segments=segments).save(tmp_path)
    report = report_of(tmp_path)
    rows = report["gpus"][0], by_name(report["ranges"])["work"]
    assert [row["metrics"]["sm_active_percent"] for row in rows] == [80, 80]
    assert (report["dram"], report["warnings"]) == ([], [])


def test_captures_with_different_notes_are_no_trend(tmp_path):
    segments = []
    for number, (note, ms) in enumerate([("batch 8", 10), ("batch 64", 15)], 1):
        with Export(tmp_path / f"{number}.sqlite", started=EPOCH + 20 * number) as export:
            train(export, 20, {"work": Phase(ms)})
        facts = {"report": f"{number}.sqlite", "started": EPOCH + 20 * number, "status": "ok"}
        segments.append(Segment(index=number, note=note, **facts))
    assert [finding["kind"] for finding in report_of(tmp_path)["findings"]] == ["slowdown"]
    Manifest(profiler="nsys", started=EPOCH, segments=segments).save(tmp_path)
    assert report_of(tmp_path)["findings"] == []


@pytest.mark.parametrize(
    ("kind", "end", "words"),
    [(59, None, "every push needs its pop"), (76, None, "uses NVTX, but no range was recorded")],
)
def test_a_job_whose_ranges_are_lost_is_not_told_to_add_some(tmp_path, kind, end, words):
    with Export(tmp_path / "a.sqlite") as export:
        export.nvtx("step", 5, end, kind=kind)
        export.kernels("k", 0, 9)
    assert words in report_of(tmp_path)["no_ranges"]


def test_a_runs_name_finds_it_though_the_job_has_a_folder_of_that_name(tmp_path):
    record(tmp_path / "out.run" / "segment-001.sqlite")
    segment = Segment(index=1, report="segment-001.sqlite", started=EPOCH, status="ok")
    Manifest(profiler="nsys", started=EPOCH, segments=[segment]).save(tmp_path / "out.run")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "manifest.json").write_text('{"weights": "model.bin"}')
    assert report_of(tmp_path / "out")["runs"][0]["folder"].endswith("out.run")


def test_the_capture_ranges_of_a_killed_run_have_their_own_times(tmp_path):
    segments = []
    for number in (1, 2):
        name = record(tmp_path / f"segment-001.{number}.sqlite", later=10 * number).name
        facts = {"started": EPOCH, "ended": EPOCH + 30, "status": "ok", "ended_by": "error"}
        segments.append(Segment(index=number, report=name, **facts))
    Manifest(profiler="nsys", profiler_version="2026.1", started=EPOCH, segments=segments).save(
        tmp_path
    )
    assert report_of(tmp_path)["coverage"]["recorded_seconds"] == 2
