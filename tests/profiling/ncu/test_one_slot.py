"""`profile -- ncu ...` against the stand-in, with a real daemon."""

import fcntl
import os
import shlex
import signal
import socket
import subprocess
import termios
from pathlib import Path

import pytest

from support.tools import cli, until

pytestmark = pytest.mark.needs("ncu")

BUSY = "Profiling failed because a driver resource was unavailable."


def test_the_job_keeps_its_streams_environment_and_exit_code(bench, agent):
    Path("json.py").write_text("raise SystemExit('a module of the user was imported')")
    job = "sh -c 'cat; echo \" $A\"; echo oops >&2; exit 3'"
    result = bench.profile(f"--note why -- A=1 ncu -o out {job}", input="hello")
    assert result.returncode == 3
    assert result.stdout.startswith("hello 1\n==PROF== Profiling") and "\noops\n" in result.stderr
    assert "segment-001.ncu-rep holds 5 launches (1 to 5)" in result.stderr
    assert (bench.manifest["state"], bench.manifest["exit_code"]) == ("finished", 3)
    assert bench.segments("report", "ended_by") == [("segment-001.ncu-rep", "job_exit")]
    assert sorted(os.listdir("out.run")) == [
        "manifest.json",
        "segment-001.log",
        "segment-001.ncu-rep",
    ]
    (gap,) = agent.settled()
    assert [(slot["program"], slot["note"]) for slot in gap["slots"]] == [("ncu", "why")]
    assert bench.resets == []
    assert Path("out.ncu-rep").read_text() == Path("out.run/segment-001.ncu-rep").read_text()
    assert {path.stat().st_mode & 0o777 for path in bench.folder.iterdir()} == {0o600}
    facts = {key: bench.manifest[key] for key in ("note", "command", "host")}
    assert facts == {"note": "why", "command": shlex.split(job), "host": socket.gethostname()}
    assert f"Version {bench.manifest['profiler_version']} " in subprocess.getoutput("ncu --version")


def test_ncus_messages_go_where_the_line_sends_them(bench, make_agent):
    make_agent(pause="never").start()
    Path("log").write_text("old\n")
    assert bench.profile("-- ncu --log-file log true").stdout == ""
    assert Path("log").read_text() == Path("profile1.run/segment-001.log").read_text() != ""
    assert "==PROF==" in bench.profile("-- ncu --log-file stderr true").stderr
    quiet = bench.profile("-- ncu --quiet -o '100%%' true")
    assert "==PROF==" not in quiet.stdout + quiet.stderr
    assert bench.recorded(Path("100%.run")) == [1, 2, 3, 4, 5]


def test_an_earlier_run_is_refused_or_with_f_moved_aside_but_never_a_live_one(bench, make_agent):
    agent = make_agent(pause="never").start()
    bench.script({"stall_after": 2}, {})
    live = bench.stalled(agent, "-- ncu -o out true")
    assert "live run" in bench.profile("-- ncu -f -o out true").stderr
    assert "live run" in bench.profile("--trace-only -- nsys profile -f true -o out true").stderr
    live.terminate()
    live.wait(60)
    assert "add `-f`" in bench.profile("-- ncu -o out true").stderr
    assert bench.profile("-- ncu -f -o out true").returncode == 0
    assert (bench.recorded(Path("out.run.old1")), bench.recorded()) == ([1, 2], [1, 2, 3, 4, 5])


def test_a_run_that_never_starts_leaves_no_folder(bench, agent):
    agent.hold()
    assert bench.profile("--wait 0.1 -- ncu -o out true").returncode == 75
    assert not bench.folder.exists()
    result = bench.profile("-- ncu -o out --log-file absent/log true")
    assert result.returncode == 125 and "cannot write the --log-file" in result.stderr
    assert not bench.folder.exists()
    run = agent.spawn("profile", "--", "ncu", "-o", "out", "true")
    until(lambda: agent.status()["queue"])
    run.terminate()
    until(lambda: not bench.folder.exists())


def test_when_time_runs_out_the_offered_line_records_exactly_the_rest(bench, brief_windows):
    bench.script({"stall_after": 4}, {}, launches=20)
    result = bench.profile("-- A='b c' ncu -s 2 -c 10 -o out true")
    assert result.returncode == 124 and "holds 4 launches (3 to 6)" in result.stderr
    assert bench.segments("status", "ended_by") == [("ok", "deadline")]
    assert bench.follow(result.stderr).returncode == 0
    assert Path("out.ncu-rep").read_text() == (bench.folder / "segment-001.ncu-rep").read_text()
    assert bench.recorded() + bench.recorded(Path("out.part2.run")) == list(range(3, 13))


def test_a_job_that_runs_on_after_its_count_is_pointed_to_kill_not_relaunch(bench, agent):
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "-- ncu -c 2 -o out true")
    cli("cancel", 1)
    errors = run.communicate()[1]
    assert run.returncode == 124 and "--kill yes" in errors and "--relaunch" not in errors


@pytest.mark.parametrize(("count", "exit_code"), [(3, 0), (9, 1)])
def test_a_job_that_is_killed_as_asked_is_no_failure(bench, agent, count, exit_code):
    bench.script({})
    assert bench.profile(f"-- ncu -c {count} --kill yes -o out false").returncode == exit_code


def test_a_busy_start_is_retried_inside_the_slot(bench, agent):
    bench.script({"fail": BUSY}, {})
    assert bench.profile("-- ncu -o out true").returncode == 0
    assert [start["slot"] for start in bench.starts] == ["1", "1"]
    assert bench.recorded() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("start", "starts", "remedy"),
    [
        ({"fail": BUSY}, 3, "dcgm-exporter"),
        ({"fail": BUSY, "fail_after": 2}, 1, "dcgm-exporter"),
        ({"fail": "ERR_NVGPUCTRPERM - The user does not have permission"}, 1, "CAP_SYS_ADMIN"),
        ({"fail": "InterprocessLockFailed"}, 1, "lock file"),
    ],
)
def test_a_failure_is_explained_and_ends_the_run(bench, agent, start, starts, remedy):
    bench.script(start)
    result = bench.profile("--relaunch -- ncu -o out true")
    assert (result.returncode, len(bench.starts)) == (9, starts)
    assert remedy in result.stderr
    assert len(bench.recorded()) == start.get("fail_after", 0)


def test_what_the_job_prints_is_not_taken_for_ncus_word(bench, agent):
    bench.script(launches=0)
    result = bench.profile(f"-- ncu -o out echo ==ERROR== {BUSY}")
    assert len(bench.starts) == 1 and "ncu profiled no launch" in result.stderr
    assert (result.returncode, bench.manifest["state"]) == (0, "failed")


def test_a_run_that_recorded_nothing_says_why_last_and_the_same_line_runs_again(bench, agent):
    bench.script(launches=2)
    errors = bench.profile("-- ncu -k gemm -s 2 -o out true").stderr
    assert errors.endswith(
        "recorded nothing: ncu profiled no launch.\n"
        "Check that a kernel launch matches --kernel-name and --launch-skip.\n"
    )
    assert not os.path.lexists("out.ncu-rep")
    bench.script(launches=3)
    assert bench.profile("-- ncu -k gemm -s 2 -o out true").returncode == 0
    assert bench.recorded() == [3]


def test_a_signal_reaches_ncu_behind_its_launcher_and_ends_a_relaunch(bench, agent):
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "--relaunch -- ncu -o out true")
    run.send_signal(signal.SIGTERM)
    output, errors = run.communicate()
    assert (run.returncode, output) == (128 + signal.SIGTERM, "==PROF== Received signal\n")
    assert bench.segments("launches", "ended_by") == [(2, "signal")]
    assert "--launch-skip=2 " in errors


def test_the_job_has_the_terminal_and_ctrl_c_keeps_the_report(bench, agent):
    bench.script({"stall_after": 2})
    keyboard, terminal = os.openpty()
    run = agent.spawn(
        *("profile", "--relaunch", "--", "ncu", "-o", "out", "sh", "-c", "test -t 1 && touch tty"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    with open(keyboard, "rb") as screen:
        assert b"==PROF== Stalled\r\n" in screen
        os.write(keyboard, b"\x03")
        assert run.wait(60) == 128 + signal.SIGINT
    assert bench.segments("launches", "ended_by") == [(2, "signal")] and Path("tty").exists()


def test_under_nohup_a_hangup_is_no_interruption(bench, agent):
    os.mkfifo("gate")
    ignore = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    words = "profile", "--", "ncu", "-o", "out", "cat", "gate"
    run = agent.spawn(*words, start_new_session=True, **ignore)
    with open("gate", "w"):
        os.killpg(run.pid, signal.SIGHUP)
    assert run.wait(60) == 0
    assert bench.segments("ended_by") == [("job_exit",)] and bench.resets == []


@pytest.mark.parametrize("victim", ["ncu", "command line", "process group", "guard"])
def test_whatever_is_killed_the_clocks_are_reset_inside_the_slot(bench, agent, victim):
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "-- ncu --devices 1 -o out true", start_new_session=True)
    pids = {"ncu": bench.starts[0]["pid"], "command line": run.pid, "guard": bench.guard(run).pid}
    os.kill(pids.get(victim, -run.pid), signal.SIGKILL)
    until(lambda: bench.manifest["state"] == "finished")
    (reset,) = bench.resets
    assert reset["flags"]["devices"] == "1"
    assert reset["holders"] == 1 or victim == "guard"  # the slot goes with its guard
    assert bench.recorded() == [1, 2]


def test_a_failed_reset_after_sigkill_is_told_with_the_command_to_run(bench, make_agent):
    agent = make_agent(margin=1, evict_after=2).start()
    bench.script(
        {"stall_after": 2, "on_signal": "ignore"}, reset_fails="Failed to load the driver."
    )
    run = bench.stalled(agent, "-- ncu -o out true")
    cli("cancel", 1)
    errors = run.communicate()[1]
    assert run.returncode == 124 and bench.recorded() == [1, 2]
    assert "Their reset failed: Failed to load the driver." in errors
    bench.follow(errors)
    assert [reset["flags"]["clock-control"] for reset in bench.resets] == ["reset", "reset"]


def test_clocks_that_ncu_never_locked_are_left_alone(bench, agent):
    bench.script({"stall_after": 2})
    run = bench.stalled(agent, "-- ncu --clock-control none -o out true")
    os.kill(bench.starts[0]["pid"], signal.SIGKILL)
    assert run.wait(60) == 128 + signal.SIGKILL and bench.resets == []


def test_max_disk_interrupts_ncu_and_keeps_the_report(bench, agent):
    bench.script({"stall_after": 4, "bytes": 240_000})
    result = bench.profile("--max-disk 1MB -- ncu -o out true")
    assert result.returncode == 124 and "--max-disk 1 MB is reached" in result.stderr
    assert bench.segments("launches", "ended_by") == [(4, "max_disk")]


def test_a_reader_that_has_gone_does_not_cost_the_profile(bench, agent):
    reader, writer = os.pipe()
    os.close(reader)
    run = agent.spawn("profile", "--", "ncu", "-o", "out", "true", stdout=writer)
    os.close(writer)
    assert run.wait(60) == 0 and bench.recorded() == [1, 2, 3, 4, 5]
