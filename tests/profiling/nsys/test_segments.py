"""A long job becomes one segment per slot."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from support.nsight import job
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")


def assert_inside_pauses(run, agent):
    for segment in run.segments("ok"):
        times = [time for _, time in run.ranges(segment)]
        assert any(
            p["started"] <= min(times) and max(times) <= p["ended"] for p in agent.amperf.pauses
        )


def test_a_job_three_windows_long_gives_a_report_per_window(lab, each_nsys, make_agent):
    agent = make_agent(max_pause=8, margin=4, cooldown=1, evict_after=60).start()
    run = lab.profile()
    run.until_segments(3)
    assert run.finish() == 7

    agent.settled()
    assert_inside_pauses(run, agent)
    assert len(agent.amperf.pauses) >= 3
    assert agent.amperf.breaches == []
    assert "first" in run.names(run.segments()[0])
    assert [s["ended_by"] for s in run.segments()[:3]] == ["deadline"] * 3
    assert (run.manifest["state"], run.manifest["exit_code"]) == ("finished", 7)
    assert run.stdout == "bye\n"
    assert "Monitoring will be paused for up to 4s in every 5s (80% of the time)" in run.stderr
    assert re.search(rf"recorded .* of the run's .*\n.*{run.folder}", run.stderr)
    assert cli("report", run.folder).returncode == 0
    lab.until_nothing_is_left()


def test_the_slot_is_given_back_before_the_report_is_written(lab, agent):
    """A frozen job makes nsys wait half a minute for its data, after collection has ended."""
    run = lab.profile()
    run.until_recording()
    run.job().suspend()
    cli("cancel", agent.status()["holders"][0]["id"])

    run.until_segments(1, "writing")
    assert agent.status()["holders"] == []
    assert run.segments()[0]["status"] == "writing"
    run.job().resume()
    assert run.until_segments(1)[0]["ended_by"] == "cancelled"
    assert run.finish() == 7


def test_a_short_run_gets_in_after_the_fair_share_without_a_cooldown(lab, make_agent):
    agent = make_agent(max_pause=600, cooldown=60, margin=10, fair_share=2, evict_after=60).start()
    run = lab.profile()
    run.until_recording()

    assert cli("run", "--time", "30s", "--", "true").returncode == 0
    assert len(agent.amperf.pauses) == 1
    assert run.until_segments(1)[0]["ended_by"] == "fair_share"
    assert run.finish() == 7


@pytest.mark.long
def test_short_segments_share_a_window_and_the_job_outlasts_the_last(lab, agent):
    run = lab.profile("--segment 1.5s --max-segments 2")
    run.until_said("recording has ended, and the job continues")
    segments = run.until_segments(2)

    agent.settled()
    assert len(agent.amperf.pauses) == 1
    assert run.job().is_running()
    assert run.finish() == 7
    assert run.segments() == segments


@pytest.mark.cpu_data
def test_cpu_data_is_recorded_unasked_as_by_plain_nsys(lab):
    line = [lab.nsys, "profile", "-o", "out", *lab.job("steady")]
    run = lab.start(["--trace-only", "--", *line])
    run.until_recording()
    assert run.finish() == 7
    assert run.query(run.segments()[0], "SELECT count(*) FROM SCHED_EVENTS") != [(0,)]


def test_every_spaces_segments_out_and_holds_no_slot_between_them(lab, agent):
    run = lab.profile("--segment 1s --every 1h")
    run.until_segments(1, "writing")
    until(lambda: '"idle"' in cli("runs", "--json").stdout)
    assert agent.settled()
    assert run.finish() == 7
    assert len(run.segments()) == 1


def test_every_comes_round_again(lab):
    run = lab.profile("--trace-only --segment 0.5s --every 2s --max-segments 2")
    until(lambda: len(run.segments()) == 2)
    assert run.finish() == 7


def test_with_wait_the_job_starts_without_its_slot_and_is_recorded_later(lab, agent):
    holder = agent.hold()
    run = lab.profile("--wait 0.2s")
    run.job()
    assert run.segments() == []

    holder.close()
    run.until_recording()
    assert run.finish() == 7
    assert "first" not in run.names(run.segments()[0])


def test_ctrl_c_in_the_queue_starts_nothing_and_leaves_no_folder(lab, agent):
    agent.hold()
    run = lab.profile()
    run.until_said("number 1 in line")
    run.process.send_signal(signal.SIGINT)

    assert run.wait() == 130
    assert agent.status()["queue"] == []
    assert not run.folder.exists()
    assert not (lab.path / "pid").exists()
    lab.until_nothing_is_left()


def test_when_amperf_will_not_pause_the_job_does_not_start(lab, agent):
    agent.amperf.fail("pause", "fail", "fail", "fail")
    run = lab.profile()
    assert run.wait() == 125
    assert "AMPerf did not pause" in run.stderr
    assert not (lab.path / "pid").exists()


def test_recording_goes_on_when_the_daemon_is_back(lab, agent):
    run = lab.profile()
    run.until_recording()
    agent.stop()
    run.until_said("The job continues")

    agent.start()
    until(lambda: len(run.segments()) == 2)
    assert run.finish() == 7
    assert [s["ended_by"] for s in run.segments()] == ["shutdown", "job_exit"]


def test_with_a_dead_daemon_the_segment_still_ends_with_its_slot(lab, agent):
    run = lab.profile("--segment 3s")
    run.until_recording()
    agent.kill()
    assert run.until_segments(1)[0]["ended_by"] == "deadline"
    assert run.finish() == 7


@pytest.mark.long
def test_spawned_workers_are_in_every_segment(lab, each_nsys):
    run = lab.profile("--on-demand --trace-only", job=lab.job("workers", "spawn"))
    until(lambda: len(list(lab.path.glob("working-*"))) == 2)
    for _ in range(2):
        assert cli("capture", "--time", "1.2s").returncode == 0
    assert run.finish() == 0
    assert [run.names(s) for s in run.segments()] == [{"rank 0", "rank 1"}] * 2
    assert "fork" not in run.stderr


def test_with_forked_workers_the_user_is_told_the_flag(lab):
    run = lab.profile("--trace-only", job=lab.job("workers", "fork"))
    run.until_said("--trace-fork-before-exec=true")
    assert run.finish() == 0


def test_that_flag_records_forked_workers(lab):
    run = lab.profile("--trace-only", "--trace-fork-before-exec=true", lab.job("workers", "fork"))
    until(lambda: len(list(lab.path.glob("working-*"))) == 2)
    assert run.finish() == 0
    assert run.names(run.segments()[0]) == {"rank 0", "rank 1"}


def test_a_range_that_spans_segments_spoils_none_of_them(lab):
    steady = lab.job("steady")
    code = f"import nvtx, runpy; nvtx.push_range('epoch'); runpy.run_path({steady[1]!r})"
    run = lab.profile("--on-demand --trace-only", job=[steady[0], "-c", code])
    run.job()
    assert cli("capture", "--time", "0.5s").returncode == 0
    assert run.finish() == 7
    assert run.names(run.segments("ok")[0]) == {"step"}


def test_a_segments_time_counts_from_when_nsys_collects(lab, agent):
    lab.spoil_nsys('[ "$1" = start -a "$2" != --help ] && sleep 1.2')
    run = lab.profile("--segment 1s --max-segments 1")
    (segment,) = run.until_segments(1)
    assert segment["ended"] - segment["started"] >= 1


def test_the_manifest_says_what_ran_and_every_message_gives_one_figure(lab):
    run = lab.profile("--trace-only --note 'bigger batch'", job=(words := job("steady=1.2")))
    assert run.wait() == 0
    said = {key: run.manifest[key] for key in ("note", "command", "host")}
    assert said == {"note": "bigger batch", "command": words, "host": socket.gethostname()}
    figure = re.search(r"wrote segment-001.nsys-rep: (\S+),", run.stderr)[1]
    assert f"recorded {figure} of" in run.stderr
    assert figure in cli("report", "out.nsys-rep").stdout
    assert "hold the job's environment" in run.stderr.splitlines()[-1]


def test_with_several_segments_no_file_passes_for_the_whole_run(lab):
    Path("out.nsys-rep").write_text("of an earlier job")
    run = lab.profile("--trace-only --segment 0.3s --max-segments 2", "-f true")
    run.until_segments(2)
    assert run.finish() == 7
    assert not os.path.lexists("out.nsys-rep")
