"""`runs`, `capture` and `stop` from another shell, and `dsw_agent.capture()` from the job."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import dsw_agent
from dsw_agent.client.connection import Channel
from dsw_agent.profiling.on_demand.request import Asked
from dsw_agent.profiling.recording.captures import Capture, Captures
from support.nsight import job
from support.tools import cli, missing_tool, until

pytestmark = pytest.mark.needs("nsys")


def runs():
    return json.loads(cli("runs", "--json").stdout)["runs"]


def python_job(code):
    Path("job.py").write_text("import dsw_agent, nvtx, os, time\n" + textwrap.dedent(code))
    return [sys.executable, "job.py"]


def test_a_server_is_recorded_only_when_asked(lab, agent):
    run = lab.profile("--on-demand --name server")
    run.job()
    (listed,) = runs()
    assert (listed["name"], listed["folder"]) == ("server", str(run.folder))
    assert listed["log"] in cli("runs").stdout
    assert agent.amperf.pauses == []

    timed = cli("capture", "server", "--time", "0.5s", "--note", "warm cache")
    assert timed.stdout == f"{run.folder}/segment-001.nsys-rep\n"
    assert agent.settled()[0]["slots"][0]["note"] == "warm cache"

    load = cli("capture", "--", "sh", "-c", "date +%s.%N; sleep 0.3; date +%s.%N", "--time")
    began, ended = map(float, load.stdout.split())
    segment = run.segments("ok")[1]
    assert segment["started"] <= began < ended <= segment["ended"]
    assert run.names(segment) == {"step"}
    assert run.finish() == 7
    assert runs() == []


def test_a_capture_that_cannot_get_a_slot_says_so_and_leaves_the_queue(lab, agent):
    run = lab.profile("--on-demand")
    run.job()
    agent.hold()
    result = cli("capture", "--wait", "0", "--", "touch", "ran")
    assert result.returncode == 1
    assert "no slot was granted in time" in result.stderr
    assert not Path("ran").exists()
    until(lambda: agent.status()["queue"] == [])


def test_a_capture_that_is_killed_ends_its_segment(lab, agent):
    run = lab.profile("--on-demand")
    run.job()
    capture = agent.spawn("capture", "--time", "5m")
    run.until_recording()
    capture.kill()
    until(lambda: run.segments()[0]["ended_by"] == "capture")
    agent.settled()


def test_a_capture_says_when_its_segment_was_cut_short(lab, agent):
    lab.profile("--on-demand --segment 1s").job()
    result = cli("capture", "--time", "5m")
    assert result.returncode == 0
    assert "ended early: its time is up" in result.stderr


def test_stop_keeps_the_open_segment_and_with_job_interrupts_the_job(lab, agent):
    run = lab.profile()
    run.until_recording()
    assert "need `profile --on-demand`" in cli("capture", "--time", "1s").stderr

    assert cli("stop").returncode == 0
    assert [(s["status"], s["ended_by"]) for s in run.segments()] == [("ok", "stop")]
    assert runs()[0]["state"] == "stopped"
    agent.settled()
    job = run.job()
    assert cli("stop", "out", "--job").returncode == 0
    assert not job.is_running()
    assert run.wait() == 40 + signal.SIGINT


@pytest.mark.long
def test_stop_with_job_keeps_the_events_that_the_job_still_holds(lab):
    run = lab.profile("--trace-only", job=job("flood=1000000", "pid=pid", "until=never"))
    run.job()
    assert cli("stop", "out", "--job").returncode == 0
    assert run.wait() == 128 + signal.SIGINT
    (segment,) = run.segments("ok")
    assert len(run.ranges(segment)) >= 1_000_000


@pytest.mark.long
def test_stop_with_job_fails_while_the_job_lives_on(lab):
    stubborn = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *job("pid=pid", "until=end")]
    run = lab.profile("--trace-only", job=stubborn)
    run.until_recording()
    result = cli("stop", "out.run", "--job")
    assert result.returncode == 1 and "still running" in result.stderr
    subprocess.run(["bash", "-c", result.stderr.partition("To end it: ")[2]], check=True)
    assert run.wait() == 128 + signal.SIGTERM


@pytest.mark.long
def test_runs_all_finds_every_folder_that_still_takes_space(lab):
    for out in ("a/train", "b/train", "a/train", "gone"):
        line = lab.line(f"-o {out} -f true", job("range=x"))
        assert cli("profile", "--trace-only", "--", *line).returncode == 0
    shutil.rmtree("gone.run")
    lab.profile("--trace-only").until_recording()

    listed = json.loads(cli("runs", "--all", "--json").stdout)["runs"]
    assert [(os.path.relpath(run["folder"]), run["state"]) for run in listed] == [
        ("out.run", "recording"),
        ("a/train.run", "finished"),
        ("a/train.run.old1", "finished"),
        ("b/train.run", "finished"),
    ]
    assert listed[3]["bytes"] == sum(path.stat().st_size for path in Path("b/train.run").iterdir())
    assert cli("runs", "--all").stdout.split()[-2:] == ["kB", f"{lab.path}/b/train.run"]


def test_start_later_means_on_demand_and_the_session_names_the_run(lab):
    run = lab.profile("--trace-only", "--start-later=true --session-new=mine")
    run.job()
    assert run.segments() == []
    assert cli("capture", "mine", "--time", "0.3s").returncode == 0


def test_with_several_runs_one_must_be_named(lab):
    assert "you have no live run" in cli("stop").stderr
    for folder in ("a/train", "b/train"):
        line = lab.line(job=["sleep", "600"])
        result = cli(
            "profile", "--trace-only", "--on-demand", "--detach", "--out", folder, "--", *line
        )
        assert result.returncode == 0
    assert [run["name"] for run in runs()] == ["train", "train-2"]

    assert "train, train-2" in cli("stop").stderr
    assert "no live run named 'other'" in cli("stop", "other").stderr
    assert "already" in cli("profile", "--trace-only", "--name", "train", "--", *line).stderr
    assert "stopped" not in [run["state"] for run in runs()]


@pytest.mark.parametrize("words", [[], ["--time", "1s", "--", "true"], ["a", "b", "--time", "1s"]])
def test_capture_wants_a_time_or_a_command(lab, words):
    assert cli("capture", *words).returncode == 2


def test_only_its_owner_controls_a_run(lab):
    if os.geteuid() != 0:
        missing_tool("only root can act as another user")
    run = lab.profile("--trace-only")
    run.until_recording()
    assert "no live run" in cli("stop", env=os.environ | {"DSW_AGENT_USER": "colleague"}).stderr

    as_nobody = """
        import contextlib, socket, sys
        os.setuid(65534)
        peer = socket.socket(socket.AF_UNIX)
        peer.connect("\\0" + sys.argv[1])
        with contextlib.suppress(ConnectionError):
            peer.sendall(b'{"op": "stop", "job": true}\\n')
            assert peer.recv(1) == b""
    """
    subprocess.run([*python_job(as_nobody), run.job().environ()["DSW_AGENT_RUN"]], check=True)
    assert runs()[0]["state"] == "recording"
    assert run.finish() == 7


def test_python_records_just_the_block(lab, agent):
    job = """
        def step(name):
            with nvtx.annotate(name):
                time.sleep(0.01)
        step("before")
        with dsw_agent.capture(wait="1m", note="step 100") as capture:
            step("inside")
        print(capture.recorded, capture.problem, capture.report)
    """
    run = lab.profile("--on-demand", job=python_job(job))
    assert run.wait() == 0
    assert run.stdout == f"True None {run.folder}/segment-001.nsys-rep\n"
    assert run.names(*run.segments()) == {"inside"}
    assert agent.settled()[0]["slots"][0]["note"] == "step 100"


@contextlib.contextmanager
def thread_held(pid, name):
    """Stop one thread of a process, as a busy machine might."""
    (thread,) = (t.id for t in psutil.Process(pid).threads() if psutil.Process(t.id).name() == name)
    ptrace, seize, interrupt, detach = ctypes.CDLL(None).ptrace, 0x4206, 0x4207, 17
    if ptrace(seize, thread, None, None) or ptrace(interrupt, thread, None, None):
        missing_tool("this user may not trace its own processes")
    until(lambda: psutil.Process(thread).status() == psutil.STATUS_TRACING_STOP)
    yield
    assert ptrace(detach, thread, None, None) == 0


def test_a_block_waits_until_nsys_records_in_the_job_itself(lab, each_nsys):
    job = """
        nvtx.mark("before")
        os.symlink(str(os.getpid()), "ready")
        while not os.path.exists("go"):
            time.sleep(0.01)
        with dsw_agent.capture(), nvtx.annotate("at once"):
            pass
    """
    run = lab.profile("--trace-only --on-demand", job=python_job(job))
    until(Path("ready").is_symlink)
    with thread_held(int(os.readlink("ready")), "[NSys Comms]"):
        Path("go").touch()
        until(run.segments)
        time.sleep(0.2)  # a block that did not wait would be over by now
    assert run.wait() == 0
    assert run.names(*run.segments()) == {"at once"}


def test_ranks_that_ask_together_share_a_segment(lab, agent):
    job = """
        import multiprocessing
        def work(rank, barrier):
            with dsw_agent.capture(), nvtx.annotate(f"rank {rank}"):
                barrier.wait()
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            barrier = context.Barrier(3)
            ranks = [context.Process(target=work, args=(rank, barrier)) for rank in range(3)]
            [rank.start() for rank in ranks]
            [rank.join() for rank in ranks]
    """
    run = lab.profile("--on-demand", job=python_job(job))
    assert run.wait() == 0
    assert run.names(*run.segments()) == {"rank 0", "rank 1", "rank 2"}


def test_without_a_slot_the_block_runs_unrecorded(lab, agent):
    agent.hold()
    job = """
        with dsw_agent.capture(wait=0.2) as capture:
            print(capture.recorded, capture.problem)
    """
    run = lab.profile("--on-demand", job=python_job(job))
    assert (run.wait(), run.stdout) == (0, "False no slot was granted in time.\n")


def test_a_forked_worker_does_not_keep_its_parents_capture_alive(lab, agent):
    job = """
        with dsw_agent.capture():
            if os.fork():
                os._exit(0)
            while not os.path.exists("end"):
                time.sleep(0.01)
    """
    run = lab.profile("--on-demand", job=python_job(job))
    until(lambda: [s["ended_by"] for s in run.segments()] == ["capture"])
    agent.settled()
    assert run.finish() == 0


def test_outside_a_run_the_block_runs_and_its_errors_are_its_own(capsys):
    with pytest.raises(OSError, match="the job's") as raised, dsw_agent.capture() as capture:
        raise OSError("the job's")
    assert raised.value.__context__ is None
    assert not capture.recorded
    assert "profile --on-demand" in capsys.readouterr().err


@pytest.mark.parametrize("wait", [-1, float("nan"), "soon"])
def test_a_wrong_wait_is_refused(wait):
    with (
        pytest.raises(dsw_agent.AgentError, match="is not a duration"),
        dsw_agent.capture(wait=wait),
    ):
        pass


def test_training_code_imports_nothing_but_the_standard_library():
    code = "import sys; s = {*sys.modules}; from dsw_agent import capture; print(*{*sys.modules}-s)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"dsw_agent"}


def test_a_job_that_failed_in_the_background_is_found_by_capture(lab):
    lab.profile("--trace-only --on-demand --detach", job=["sh", "-c", "exit 3"]).wait()
    until(lambda: runs() == [])
    said = cli("capture", "out", "--time", "1s").stderr
    assert f"Run out has ended with exit code 3. Its log is {lab.path}/out.run/run.log." in said


def test_with_linger_the_next_capture_shares_the_pause(lab, make_agent):
    agent = make_agent(max_pause=600, cooldown=60, margin=10, evict_after=60).start()
    run = lab.profile("--on-demand")
    run.job()
    assert "slows the job even while nothing is recorded" in run.stderr
    capture, variable = ("capture", "--time", "0.2s"), os.environ | {"DSW_AGENT_LINGER": "5m"}
    assert cli(*capture, "--note", "cold", env=variable).returncode == 0
    for note in ("warm", "hot"):
        assert cli(*capture, "--linger", "5m", "--note", note).returncode == 0
    assert [segment["note"] for segment in run.segments()] == ["cold", "warm", "hot"]
    assert len(agent.amperf.pauses) == 1


def test_a_capture_that_stops_reading_is_dropped_alone():
    captures, pairs = Captures(), [socket.socketpair() for _ in range(2)]
    for ours, _ in pairs:
        ours.settimeout(1)
        captures.add(Capture(Channel(ours), Asked(1, None, "")))
    captures.refresh()
    for _ in range(1000):
        captures.tell({"event": "queued"})
        assert pairs[1][1].recv(100)
    assert captures.descriptors[1:] == [pairs[1][0].fileno()]
