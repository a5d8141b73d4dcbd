"""nsys collects only inside a pause, whatever happens to the recorder and whatever the job does."""

import shlex
import subprocess
from pathlib import Path

import pytest

from support.nsight import NO_CPU_DATA, job
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")

RECORDER = "dsw_agent.profiling.nsys.recorder"


def states(lab):
    return subprocess.check_output([lab.nsys, "sessions", "list"], text=True)


def test_a_start_that_outlives_the_recorder_is_stopped(lab):
    lab.spoil_nsys('case "$*" in start*segment*) touch starting; sleep 1;; esac')
    run = lab.profile("--trace-only", "--delay 0.5", job("until=end"))
    until(Path("starting").exists)
    lab.process(RECORDER).kill()

    until((run.folder / "segment-001.nsys-rep").exists)
    until(lambda: "Launched" in states(lab))
    Path("end").touch()
    lab.until_no_process_is_left()


def test_a_first_start_that_outlives_the_recorder_leaves_no_session(lab):
    lab.spoil_nsys('case "$*" in start*segment*) touch starting; sleep 1;; esac')
    lab.profile("--trace-only", job=job("touch=began"))
    until(Path("starting").exists)
    lab.process(RECORDER).kill()
    lab.until_no_process_is_left()
    assert not Path("began").exists()


@pytest.mark.long
def test_a_suspended_recorder_collects_nothing_outside_its_pause(lab, make_agent):
    agent = make_agent(max_pause=12, margin=4, evict_after=60).start()
    run = lab.profile(job=job("pid=pid", "until=end"))
    run.until_recording()
    (recorder := lab.process(RECORDER)).suspend()
    until(lambda: agent.amperf.pauses[0]["ended"] or agent.status()["monitor"]["state"] != "paused")
    assert "Collection" not in states(lab)
    recorder.resume()

    first = run.until_segments(1)[0]
    assert first["ended_by"] == "suspended"
    assert first["ended"] < agent.amperf.pauses[0]["started"] + 12
    until(lambda: len(run.segments()) == 2)
    assert run.finish() == 0


def test_the_guard_knows_the_deadline_of_a_recorder_that_hangs(lab, make_agent, monkeypatch):
    Path("sitecustomize.py").write_text(
        "import time; from dsw_agent.profiling.recording import loop\n"
        "loop.Loop._watch = lambda *_: time.sleep(600)"
    )
    monkeypatch.setenv("PYTHONPATH", str(lab.path))
    make_agent(max_pause=8, margin=4, evict_after=60).start()
    run = lab.profile(job=job("until=end"))
    until((run.folder / "segment-001.nsys-rep").exists)


def test_a_job_that_runs_nsys_start_is_stopped_and_the_run_keeps_its_session(lab, agent):
    start = shlex.join([lab.nsys, "start", *NO_CPU_DATA, "-o", "own"])
    script = f'{start} --session=$NSYS_PROFILING_SESSION_ID; exec "$@"'
    run = lab.profile("--on-demand", job=["sh", "-c", script, "sh", *job("until=end")])
    run.until_said("dsw_agent.capture()")
    until(Path("own.nsys-rep").exists)

    assert cli("capture", "--time", "0.3s").returncode == 0
    assert run.names(*run.segments("ok")) == {"step"}
    assert run.finish() == 0


def test_a_collection_that_began_just_before_a_segment_is_not_taken_for_it(lab):
    own = shlex.join([lab.nsys, "start", *NO_CPU_DATA, "-o", "own"])
    lab.spoil_nsys(
        f'case "$*" in start*segment*) for s; do :; done; mkdir once && {own} "$s";; esac'
    )
    run = lab.profile("--trace-only --on-demand", job=job("pid=pid", "until=end"))
    run.job()
    assert cli("capture", "--time", "0.3s").returncode == 0
    assert [segment["status"] for segment in run.segments()] == ["ok"]
    assert "ran `nsys start`" in run.stderr


def test_a_job_that_makes_a_session_of_its_own_is_told_that_no_slot_covers_it(lab):
    script = f'{shlex.join([lab.nsys, "start", *NO_CPU_DATA])}; exec "$@"'
    run = lab.profile("--trace-only --on-demand", job=["sh", "-c", script, "sh", *job("until=end")])
    run.until_said("an nsys session of its own")
