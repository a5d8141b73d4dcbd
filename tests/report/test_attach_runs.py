"""The report of an `attach` run: Python lines, stalls, and which rank the others waited for."""

import csv
import html.parser

import pytest

from dsw_agent.errors import UsageError
from report.exports import EPOCH
from report.reporting import report_of
from report.watching import BACKWARD, FORWARD, LOAD, LOADER, SAVE, STEP, Run, loop
from support.tools import cli

WORKING = {FORWARD: 70, BACKWARD: 95}
ALL_REDUCE = ("train.py:13 main", "~torch/distributed/distributed_c10d.py:2 all_reduce")


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def by_line(report, pid=100):
    return {row["line"]: row for row in report["stacks"] if row["pid"] == pid}


def causes(report):
    return [(finding["kind"], finding["cause"]) for finding in report["findings"]]


def with_stall(stack, seconds, before=20, after=20):
    return [*loop(before), (stack, seconds), *loop(after)]


def test_the_idle_time_goes_to_the_line_that_ran_even_where_a_step_has_few_samples(run):
    report = report_of(run.thread(loop(20)).metrics(loop(20), WORKING).save())
    lines = by_line(report)
    assert (lines[40]["file"], lines[40]["function"]) == ("train.py", "load")
    assert [lines[n]["share"] for n in (40, 5, 12)] == pytest.approx([0.34, 0.23, 0.43], abs=0.05)
    assert lines[40]["idle_share"] > 0.85  # plain overlap gives about 0.47
    assert lines[5]["calls"] == "torch/nn/linear.py forward"
    assert (report["profiler"], report["steps"]["source"]) == ("attach", "metrics")
    assert report["steps"]["mean_ns"] == pytest.approx(35e6, rel=0.01)
    (finding,) = report["findings"]
    assert (finding["cause"], finding["where"]) == ("cpu", "train.py:40 load")
    assert finding["share"] == pytest.approx(12 / 35, abs=0.02)
    assert report["stalls"] == []


def test_a_wait_in_a_loader_is_input(run):
    doings = loop(10, [((*LOAD, LOADER), 0.03), *STEP[1:]])
    assert causes(report_of(run.thread(doings).metrics(doings, WORKING).save())) == [
        ("gpu_idle", "input")
    ]


def test_nvml_alone_gives_the_idle_time_but_blames_no_line_of_the_users(run):
    report = report_of(run.thread(loop(20)).nvml(percent=40).save())
    (finding,) = report["findings"]
    assert (finding["kind"], finding["share"], finding["where"]) == ("gpu_idle", 0.6, None)
    assert {row["idle_share"] for row in report["stacks"]} == {None}
    assert report["utilization"][0]["peak_memory_bytes"] == 2**30


def test_each_rank_is_laid_beside_its_own_gpu_whatever_nsys_calls_that(run):
    run.thread(loop(5), gpus=(3,)).thread(loop(5), pid=101, gpus=(2,))
    run.nvml(2, bus_id="00000000:3B:00.0").nvml(3, bus_id="00000000:1A:00.0")
    report = report_of(run.metrics(loop(5), WORKING, bus_id="0000:1a:00.0").save())
    assert [gpu["gpu"] for gpu in report["gpus"]] == [3]
    assert by_line(report)[40]["idle_share"] > 0.7
    assert by_line(report, 101)[40]["idle_share"] is None


@pytest.mark.parametrize(("rate", "seconds"), [(100, 2.5), (5, 6), (5, 100)])
def test_a_long_stay_on_one_line_is_one_stall_across_pieces(run, rate, seconds):
    report = report_of(run.thread(with_stall(SAVE, seconds, before=43), rate=rate).save())
    (stall,) = report["stalls"]
    assert stall["started"] - EPOCH == pytest.approx(43, abs=4 / rate)
    assert stall["seconds"] == pytest.approx(seconds, abs=6 / rate)
    assert stall["stack"] == [frame.lstrip("~") for frame in SAVE]
    assert (report["findings"][0]["kind"], report["findings"][0]["where"]) == ("stall", SAVE[1])


@pytest.mark.parametrize("rate", [1, 5])
def test_a_healthy_night_has_no_stall_though_one_line_is_seen_many_times_in_a_row(run, rate):
    step = [(LOAD, 0.02), (FORWARD, 0.03), (BACKWARD, 0.95)]
    assert report_of(run.thread(loop(12 * 3600, step), rate=rate).nvml().save())["stalls"] == []


def test_the_backward_pass_of_a_long_step_is_no_stall(run):
    layers = [(FORWARD, 0.05), ((*FORWARD[:1], "model.py:6 forward"), 0.05)] * 30
    assert report_of(run.thread(loop(20, [*layers, (BACKWARD, 6)])).nvml().save())["stalls"] == []


def test_stalls_that_recur_and_take_half_the_time_are_one_finding(run):
    report = report_of(run.thread([*loop(3), (SAVE, 3)] * 4 + loop(1)).save())
    assert len(report["stalls"]) == 4
    assert "stalled 4 times" in report["findings"][0]["message"]
    assert report["findings"][0]["share"] == pytest.approx(0.48, abs=0.02)


def test_a_trainers_one_line_is_no_stall_but_a_hang_inside_it_is(run):
    def in_trainer(doings):
        return [(("train.py:3 main", *(f"~{f.lstrip('~')}" for f in s)), t) for s, t in doings]

    (stall,) = report_of(run.thread(in_trainer(with_stall(SAVE, 5))).save())["stalls"]
    assert stall["seconds"] == pytest.approx(5, abs=0.1)


def test_an_idle_gpu_is_a_stall_only_after_it_has_worked(run):
    run.thread(loop(60), gpus=(0,)).nvml(idle=[(-1, 10), (30, 34), (50, 51)])
    report = report_of(run.save())
    (stall,) = report["stalls"]
    assert (stall["started"] - EPOCH, stall["seconds"], stall["gpu"]) == (30, 4, 0)


@pytest.mark.parametrize("stack", [LOAD, SAVE])
def test_the_line_of_the_usual_idle_time_is_found_beside_a_stall(run, stack):
    doings = with_stall(stack, 4, before=3, after=3)
    findings = report_of(run.thread(doings).metrics(doings, WORKING).save())["findings"]
    assert [(each["kind"], each["where"]) for each in findings] == [
        *(("stall", stack[1]), ("gpu_idle", LOAD[1]))
    ]


def test_a_stall_within_a_segment_is_not_counted_again_as_idle_time_or_a_slow_step(run):
    doings = [*loop(5, STEP[1:]), (SAVE, 3), *loop(5, STEP[1:])]
    report = report_of(run.thread(doings).metrics(doings, WORKING).save())
    assert causes(report) == [("stall", None)]
    assert report["stalls"][0]["seconds"] == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(
    ("count", "wait", "sees_gpus"),
    [(8, BACKWARD, True), (8, BACKWARD, False), (2, ALL_REDUCE, False), (2, BACKWARD, False)],
)
def test_the_rank_that_the_others_waited_for_stands_out(run, count, wait, sees_gpus):
    for rank in range(count):
        doings = with_stall(SAVE if rank == 1 else wait, 30, before=60)
        run.thread(doings, pid=100 + rank, rate=5, rank=rank, gpus=(rank,) * sees_gpus)
        if sees_gpus:
            run.nvml(rank, idle=[(60, 90)] * (rank == 1))
    report = report_of(run.save())
    (stall,) = report["stalls"]
    assert (stall["pid"], stall["rank"], stall["stands_out"]) == (101, 1, True)
    assert [rank["where"] for rank in stall["ranks"]][:2] == [wait[0], SAVE[1]]
    assert f"Rank 1 was in `{SAVE[1]}`, while the other" in report["findings"][0]["message"]


def test_a_job_that_hung_before_attach_began_is_a_stall_with_nobody_blamed(run):
    for rank in range(2):
        run.thread([(ALL_REDUCE, 20)], pid=100 + rank, rank=rank, gpus=(rank,)).nvml(rank, 100)
    run.thread([(("data.py:7 worker",), 20)], pid=200, is_helper=True)
    report = report_of(run.save())
    (stall,) = report["stalls"]
    assert stall["until_the_end"] and not stall["stands_out"]
    assert "All 2 ranks were in `train.py:13 main`" in report["findings"][0]["message"]


def test_where_the_main_thread_only_waits_the_working_thread_is_shown(run):
    run.thread([(("train.py:9 main", "~threading.py:1 Thread.join"), 10)])
    assert 40 in by_line(report_of(run.thread(loop(10), number=7).save()))


def test_a_stalled_main_thread_is_not_replaced_by_a_heartbeat(run):
    run.thread([((*LOAD, LOADER, "~threading.py:1 wait"), 20)])
    run.thread([(("train.py:80 beat",), 20)], number=7)
    assert list(by_line(report_of(run.save()))) == [40]


def test_a_damaged_piece_costs_only_its_own_time(run):
    folder = run.thread(loop(130)).save()
    (folder / "piece-000002.json.gz").write_bytes(b"\x1f\x8b")
    report = report_of(folder)
    assert report["stalls"] == [] and by_line(report)
    assert "piece-000002.json.gz" in report["warnings"][0]


def test_two_attach_runs_are_compared_but_never_added_up(run, tmp_path):
    slow = loop(5, [(LOAD, 0.03), *STEP[1:]])
    old = run.thread(loop(5)).metrics(loop(5), WORKING).save()
    new = Run(tmp_path / "new").thread(slow).metrics(slow, WORKING).save()
    bare = Run(tmp_path / "bare").thread(slow).save()
    change = report_of(new, against=old)["comparison"]["steps"]
    assert change["significant"] and change["change_percent"] == pytest.approx(51.4, abs=1)
    assert cli("report", bare, "--against", old).returncode == 0
    assert cli("report", old, "--against", bare, "--html", tmp_path / "page.html").returncode == 0
    with pytest.raises(UsageError, match="cannot be added"):
        report_of(old, bare)


def test_names_stay_text_in_the_page_the_terminal_and_the_spreadsheet(run, tmp_path):
    hostile = ("=cmd().py:1 <script>\x1b[2J</b>",)
    folder = run.thread(with_stall(hostile, 5), gpus=(0,)).nvml(idle=[(20, 25)]).save()
    shown = cli("report", folder, "--html", tmp_path / "page.html", "--tables")
    assert shown.returncode == 0 and "\x1b" not in shown.stdout and "<script>" in shown.stdout

    class Tags(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    tags = []
    Tags().feed((tmp_path / "page.html").read_text())
    assert "script" not in dict(tags) and "polygon" in dict(tags)
    (mark,) = [found for tag, found in tags if (tag, found.get("class")) == ("b", "stall")]
    assert mark["style"].startswith("left:44.")
    assert any(found.get("title", "").startswith("train.py:40 load: ") for _, found in tags)
    rows = csv.DictReader(cli("report", folder, "--csv", "stacks").stdout.splitlines())
    assert "'=cmd().py" in [row["file"] for row in rows]


@pytest.mark.parametrize("callback_seconds", [0.05, 6])
def test_a_trainer_that_seldom_calls_the_users_code_has_no_stall(run, callback_seconds):
    inside = [(("train.py:3 main", "~trainer.py:1 fit", f"~{s[-1]}"), t) for s, t in STEP]
    own = [(("train.py:3 main", "~trainer.py:2 fit", f"train.py:{n} log"), 0.025) for n in (7, 8)]
    doings = [*loop(20, inside), *loop(callback_seconds, own)] * 100
    assert report_of(run.thread(doings, rate=5).save())["stalls"] == []


def test_a_long_wait_for_a_gpu_that_keeps_making_steps_is_no_stall_outside_segments_either(run):
    ahead = [*loop(0.5), (("train.py:15 main",), 3)] * 10 + [(("train.py:15 main",), 30)]
    report = report_of(run.thread(ahead).metrics(loop(7), WORKING).save())
    assert [round(stall["seconds"]) for stall in report["stalls"]] == [33]
