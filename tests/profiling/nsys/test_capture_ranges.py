"""The job says when to record. No range is lost without a word."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from support.nsight import job
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")

REPEAT = "-c nvtx -p hot --capture-range-end=repeat"
METRICS = "--gpu-metrics-devices=all"


@pytest.fixture
def server():
    return job("pid=pid", "serve=end", "exit=7")


def fire(number):
    Path(f"go-{number}").touch()
    until(Path(f"done-{number}").exists)


def until_armed(lab, run, metrics):
    """Wait until nsys has been armed this many times, each with metrics or without."""
    until(lambda: [bool(devices) for devices in lab.metrics_at_each_start()] == metrics)
    run.until_recording()


def ranges_of(run):
    return [segment for segment in run.segments("ok") if not segment["metrics_only"]]


def numbers_in(run):
    names = (name for segment in ranges_of(run) for name in run.names(segment))
    return [int(name.split()[1]) for name in names if name.startswith("inside")]


def test_without_metrics_no_slot_is_taken_and_each_range_is_a_segment(lab, each_nsys, server):
    run = lab.profile(flags=REPEAT, job=server)
    fire(1)
    fire(2)
    assert run.finish() == 7
    assert "is --trace-only" in run.stderr
    assert ["inside 1" in run.names(s) for s in run.segments("ok")] == [True, False]
    assert "inside 2" in run.names(run.segments()[1])
    assert Path("out.2.nsys-rep").read_bytes() == (run.folder / "segment-002.nsys-rep").read_bytes()
    assert "warning" not in run.stderr.lower()
    lab.until_nothing_is_left()


def test_a_range_that_has_no_end_is_written_when_the_job_ends(lab, server):
    run = lab.profile(flags="-c nvtx -p hot --capture-range-end=none", job=server)
    fire(1)
    assert "Add --job" in cli("stop").stderr
    fire(2)
    assert run.finish() == 7
    assert {"inside 1", "inside 2"} <= run.names(*run.segments("ok"))


@pytest.mark.parametrize("ending", ["stop-shutdown", "stop --kill=sigterm"])
def test_a_line_that_asks_for_it_ends_the_job_after_its_range(lab, server, ending):
    run = lab.profile(flags=f"-c nvtx -p hot --capture-range-end={ending}", job=server)
    Path("go-1").touch()
    assert run.wait() == 128 + signal.SIGTERM
    assert len(run.segments("ok")) == 1
    assert "and then the job gets signal 15" in run.stderr


def test_duration_counts_from_the_start_of_the_range(lab):
    run = lab.profile(flags="-c nvtx -p hot -d 1", job=job("steady=2", "hot=600"))
    (segment,) = run.until_segments(1)
    assert segment["ended_by"] == "duration"
    assert segment["ended"] - segment["started"] >= 1
    run.until_said("dsw-agent stop out --job")
    assert "--kill=sigterm" in run.stderr.splitlines()[-1]


def test_a_range_that_never_fires_is_named_as_the_cause(lab):
    run = lab.profile(flags=REPEAT, job=job("range=other"))
    assert run.wait() == 0
    assert "recorded nothing: no capture range fired" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(("count", "pause"), [(9, 6), pytest.param(36, 8, marks=pytest.mark.long)])
def test_ranges_that_repeat_are_all_kept_while_slots_come_and_go(lab, make_agent, count, pause):
    agent = make_agent(max_pause=pause, margin=2, evict_after=60).start()
    lab.with_gpus(agent)
    ranges = ["hot=0.4", "steady=0.3"] * count
    run = lab.profile(flags=f"{REPEAT} {METRICS}", job=job(*ranges, "until=end"))
    until(lambda: sum(segment["metrics_only"] for segment in run.segments("ok")) >= 2, 120)
    assert run.finish() == 0

    assert numbers_in(run) == list(range(1, count + 1))
    assert [segment["warning"] for segment in ranges_of(run)] == [None] * count
    assert Path(f"out.{count}.nsys-rep").exists()
    agent.settled()
    metrics = [segment for segment in run.segments("ok") if segment["metrics_only"]]
    assert agent.amperf.breaches == []
    for segment in metrics:
        assert any(p["started"] <= segment["started"] <= p["ended"] for p in agent.amperf.pauses)
    assert lab.metrics_at_each_start().count(None) == 1  # it was armed once
    lab.until_nothing_is_left()


@pytest.mark.long
def test_a_range_without_a_report_is_named_and_the_others_keep_their_numbers(lab, server):
    lab.spoil_importer(
        'case "$*" in *.2.nsys-rep*) fail "$@";;\n'
        '  *.3.nsys-rep*) [ -e failed ] || { touch failed; fail "$@"; }; esac'
    )
    run = lab.profile(flags=REPEAT, job=server)
    for number in (1, 2, 3):
        fire(number)
    assert run.finish() == 7

    assert Path("failed").exists() and numbers_in(run) == [1, 3]
    assert [segment["status"] for segment in run.segments()] == ["ok", "failed", "ok"]
    raw = run.folder / "segment-002.qdstrm"
    assert f"its raw data is in {raw}." in run.stderr and raw.exists()
    assert sorted(map(str, Path().glob("out.*.nsys-rep"))) == ["out.1.nsys-rep", "out.3.nsys-rep"]
    assert Path("out.3.nsys-rep").read_bytes() == (run.folder / "segment-003.nsys-rep").read_bytes()


@pytest.mark.parametrize("fault", ["refuses", "drops the metrics"])
@pytest.mark.long
def test_the_trace_goes_on_when_the_second_nsys_fails(lab, agent, server, fault):
    lab.with_gpus(agent, drops_metrics=True)
    if fault == "refuses":
        lab.spoil_nsys('case "$*" in *--trace=none*) echo Something new; exit 1;; esac')
    run = lab.profile("--segment 0.3s", f"{REPEAT} {METRICS}", server)
    fire(1)
    run.until_said("no more GPU metrics are taken")
    fire(2)
    assert run.finish() == 7
    assert numbers_in(run) == [1, 2]
    assert "no GPU metrics in 2 of 2 segments" in run.stderr.splitlines()[-1]
    assert sum(len(gap["slots"]) for gap in agent.settled()) == 2
    lab.until_nothing_is_left()


def test_where_slots_have_no_deadline_ranges_have_their_own_metrics(lab, make_agent, server):
    agent = make_agent(pause="never", fair_share=0.5, evict_after=60).start()
    lab.with_gpus(agent, held_by_amperf=False)
    run = lab.profile(flags=f"{REPEAT} {METRICS}", job=server)
    fire(1)
    assert cli("run", "--wait", "1s", "--", "true").returncode == 75
    fire(2)
    assert run.finish() == 7
    assert (numbers_in(run), lab.metrics_at_each_start()) == ([1, 2], ["all"])
    assert [segment["warning"] for segment in run.segments()] == [None, None]


@pytest.mark.long
def test_on_demand_a_capture_adds_metrics_beside_the_ranges(lab, agent, server):
    lab.with_gpus(agent)
    run = lab.profile("--on-demand", f"{REPEAT} {METRICS}", server)
    fire(1)
    assert agent.amperf.pauses == []
    result = cli("capture", "--", "sh", "-c", "touch go-2; until [ -e done-2 ]; do sleep 0.1; done")
    assert f"wrote {run.folder}/segment-002.nsys-rep" in result.stderr
    fire(3)

    assert run.finish() == 7
    assert numbers_in(run) == [1, 2, 3]
    metrics, second = run.segments()[1], ranges_of(run)[1]
    assert metrics["metrics_only"] and metrics["started"] < second["started"] < metrics["ended"]
    assert len(agent.settled()) == 1


def test_one_range_is_armed_again_between_slots_until_it_fires(lab, agent, server):
    lab.with_gpus(agent)
    run = lab.profile(flags=f"-c nvtx -p hot --capture-range-end=stop {METRICS}", job=server)
    until_armed(lab, run, [True])
    assert cli("hold", "--for", "1h").returncode == 0
    until_armed(lab, run, [True, False])
    assert cli("hold", "--end").returncode == 0
    until_armed(lab, run, [True, False, True])
    fire(1)

    run.until_said("recording has ended, and the job continues")
    assert len(agent.settled()) == 2
    assert run.finish() == 7
    assert [(s["index"], s["warning"]) for s in run.segments()] == [(1, None)]
    assert numbers_in(run) == [1]


def test_one_range_between_two_slots_is_recorded_without_metrics(lab, agent, server):
    lab.with_gpus(agent)
    agent.hold()
    run = lab.profile("--wait 0", f"-c nvtx -p hot --capture-range-end=stop {METRICS}", server)
    fire(1)
    assert "had no slot" in run.until_segments(1)[0]["warning"]
    until(lambda: agent.status()["queue"] == [])
    assert run.finish() == 7


@pytest.mark.long
def test_a_slot_that_ends_inside_the_range_says_so_and_is_the_last(lab, make_agent):
    agent = make_agent(max_pause=10, margin=4, evict_after=60).start()
    lab.with_gpus(agent)
    run = lab.profile(flags=f"-c nvtx -p hot {METRICS}", job=job("hot=600"))
    (segment,) = run.until_segments(1)
    run.until_said("recording has ended")
    assert "is cut short" in segment["warning"]
    assert "inside 1" in run.names(segment)
    assert len(agent.settled()) == 1


def test_a_range_that_begins_just_as_nsys_is_stopped_says_that_it_is_cut(lab):
    lab.spoil_nsys('[ "$1" = stop ] && touch go && until [ -e in ]; do sleep 0.01; done; sleep 0.1')
    late = job("hot=0.1", "touch=done", "until=go", "touch=in", "hot=600")
    run = lab.profile(flags=REPEAT, job=late)
    until(Path("done").exists)
    assert cli("stop").returncode == 0
    assert ["is cut short" in (s["warning"] or "") for s in run.segments()] == [False, True]
    run.until_said("later capture ranges are not recorded")


@pytest.mark.long
def test_when_tmpdir_runs_short_the_recording_ends_and_says_what_is_lost(lab, server):
    run = lab.profile(flags=REPEAT, job=server, prefix=lab.small_disk(lab.temp, "200m"))
    fire(1)
    (ballast := Path(f"/proc/{run.job().pid}/root{lab.temp}/ballast")).write_bytes(bytes(110 << 20))
    run.until_said("later capture ranges are not recorded, because TMPDIR was almost full")
    ballast.unlink()
    fire(2)
    assert run.finish() == 7
    assert numbers_in(run) == [1]
    assert "later capture ranges are not recorded" in run.stderr.splitlines()[-1]


@pytest.mark.long
def test_without_room_at_the_start_the_job_runs_and_no_range_is_promised(lab):
    run = lab.profile(flags=REPEAT, job=job("hot=0.1"), prefix=lab.small_disk(lab.temp, "20m"))
    assert run.wait() == 0
    assert re.search("no capture range will be recorded: TMPDIR", run.stderr.splitlines()[-1])


def test_delay_is_ignored_as_by_plain_nsys(lab):
    run = lab.profile(flags=f"{REPEAT} --delay 2", job=job("hot=0.1", "steady=2", "hot=0.1"))
    assert (run.wait(), numbers_in(run)) == (0, [1, 2])


@pytest.mark.parametrize(("setting", "count"), [(None, 1), ("1", 0)])
def test_a_name_that_is_not_registered_triggers_unless_the_user_says_no(lab, setting, count):
    chosen = {"NSYS_NVTX_PROFILER_REGISTER_ONLY": setting} if setting else {}
    flags = "-c nvtx -p forward --capture-range-end=repeat"
    run = lab.profile(flags=flags, job=job("range=forward"), env=os.environ | chosen)
    assert run.wait() == 0
    assert [run.names(segment) for segment in run.segments()] == [{"forward"}] * count


@pytest.mark.long
def test_report_reads_the_ranges_of_a_recorder_that_was_killed(lab, server):
    run = lab.profile(flags=REPEAT, job=server)
    for number in (1, 2, 3):
        fire(number)
    lab.process("dsw_agent.profiling.nsys.recorder").kill()
    until((run.folder / "segment-001.3.nsys-rep").exists)
    Path("end").touch()
    lab.until_no_process_is_left()

    report = json.loads(cli("report", "--json", "out").stdout)
    assert {"inside 1", "inside 2", "inside 3"} <= {
        row["name"].lstrip(":") for row in report["nvtx"]
    }
    assert {path.stat().st_mode & 0o777 for path in run.folder.iterdir()} == {0o600}
