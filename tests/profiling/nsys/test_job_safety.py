"""The job is the same job as without a profiler, whatever happens around it."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.nsight import job
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")

_SURROUNDINGS = """
import contextlib
import json, os, signal, sys
print(json.dumps({
    "umask": os.umask(0), "cwd": os.getcwd(), "argv": sys.argv[1:], "stdin": sys.stdin.read(),
    "env": dict(os.environ), "hup": signal.getsignal(signal.SIGHUP),
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}))
print("to stderr", file=sys.stderr)
"""


@pytest.mark.parametrize("options", ["", "--on-demand"])
def test_the_job_keeps_its_surroundings_and_its_output_is_its_own(lab, each_nsys, options):
    words = ["", "two words", "$HOME", "%p", "a\nb", "--session=x", "`id`"]
    odd = {"BASH_FUNC_module%%": "() { :; }", "a.b": "1", "TMPDIR": str(lab.temp)}
    job = [sys.executable, "-c", _SURROUNDINGS, *words]
    run = lab.profile(
        f"--trace-only {options}", job=job, umask=0o027, stdin=subprocess.PIPE, env=os.environ | odd
    )
    run.process.communicate(b"typed")

    assert run.wait() == 0
    seen = json.loads(run.stdout)
    assert seen.pop("blocked") == []
    assert odd.items() <= seen.pop("env").items()
    assert seen == {"umask": 0o027, "cwd": str(lab.path), "argv": words, "stdin": "typed", "hup": 0}
    assert "to stderr\n" in run.stderr
    assert run.folder.stat().st_mode & 0o777 == 0o700


def test_the_job_inherits_other_descriptors_too(lab):
    run = lab.profile(
        "--trace-only", job=["cat"], prefix=["bash", "-c", '"$@" <(echo config)', "-"]
    )
    assert (run.wait(), run.stdout) == (0, "config\n")


def test_a_job_that_dies_of_a_signal_gives_128_plus_its_number(lab):
    run = lab.profile("--trace-only", job=["sh", "-c", "kill -SEGV $$"])
    assert run.wait() == run.manifest["exit_code"] == 139


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_job_and_the_open_segment_is_kept(lab, agent, number):
    run = lab.profile()
    run.until_recording()
    run.process.send_signal(number)

    assert run.wait() == 40 + number
    assert run.stdout == f"{number.name}\n"
    assert "first" in run.names(run.segments("ok")[0])
    agent.settled()
    lab.until_nothing_is_left()


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGTERM, ""), (signal.SIGUSR1, ""), (signal.SIGTERM, "--delay 1")]
)
def test_a_scheduler_may_signal_every_process_at_once(lab, number, flags):
    run = lab.profile("--trace-only", flags)
    run.until_recording()
    until(lambda: time.time() > run.segments()[0]["started"] + 0.5)
    for process in lab.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)

    assert run.wait() == 40 + number
    assert "step" in run.names(run.segments("ok")[0])
    lab.until_nothing_is_left()


def test_a_job_whose_whole_group_is_killed_still_ends_the_run(lab):
    run = lab.profile("--trace-only")
    run.until_recording()
    os.killpg(os.getpgid(run.job().pid), signal.SIGKILL)
    assert run.wait() == 137
    assert run.segments()[0]["report"]
    lab.until_nothing_is_left()


def test_a_run_lasts_as_long_as_any_process_of_its_job(lab):
    job = ["sh", "-c", 'setsid "$@" & exit 3', "sh", *lab.job("steady")]
    run = lab.profile("--trace-only --segment 1s", job=job)
    until(lambda: len(run.segments()) == 2)
    run.job()
    run.process.terminate()
    assert run.wait() == 3
    assert run.stdout == "SIGTERM\n"


def assert_goes_on_detached(lab, run):
    until(lambda: "tick" in run.log)
    run.until_segments(len(run.segments()) + 1)
    (lab.path / "end").touch()
    until(lambda: run.manifest["state"] == "finished")
    assert run.manifest["exit_code"] == 7
    lab.until_nothing_is_left()
    assert "bye" in run.log


@pytest.mark.long
def test_after_sigkill_of_the_command_line_the_job_and_its_recording_go_on(lab, agent):
    run = lab.profile("--segment 2s", job=lab.job("steady", "--chatty"))
    run.until_recording()
    run.process.kill()
    assert_goes_on_detached(lab, run)


@pytest.mark.long
def test_after_a_dropped_terminal_the_job_and_its_recording_go_on(lab, agent):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    job = lab.job("steady", "--chatty")
    run = lab.profile("--segment 2s", job=job, prefix=["setsid", "--ctty"], **streams)
    os.close(theirs)
    run.until_recording()
    os.close(ours)
    assert run.wait() == 128 + signal.SIGHUP
    assert_goes_on_detached(lab, run)


def test_detach_returns_at_once_and_logs_to_the_folder(lab, agent):
    job = lab.job("steady", "--chatty")
    run = lab.profile("--detach --segment 2s", job=job, stdout=subprocess.PIPE)
    assert run.process.communicate(timeout=120)[0] == b""
    assert run.wait() == 0
    assert str(run.folder / "run.log") in run.stderr
    assert_goes_on_detached(lab, run)


def test_a_suspended_command_line_does_not_keep_the_counters(lab, agent):
    run = lab.profile("--segment 2s --max-segments 1")
    run.until_recording()
    run.process.send_signal(signal.SIGSTOP)
    run.until_segments(1)
    agent.settled()
    run.process.send_signal(signal.SIGCONT)
    assert run.finish() == 7


def test_a_reader_that_goes_away_does_not_break_the_job(lab):
    run = lab.profile("--trace-only", job=lab.job("steady", "--chatty"), stdout=subprocess.PIPE)
    assert run.process.stdout.readline() == b"tick\n"
    run.process.stdout.close()
    until(lambda: "tick" in run.log)
    assert run.finish() == 7


@pytest.mark.long
def test_when_the_recorder_is_killed_collection_ends_and_the_job_continues(lab):
    run = lab.profile("--trace-only", job=lab.job("steady", "--chatty"))
    run.until_recording()
    lab.process("dsw_agent.profiling.nsys.recorder").kill()

    assert run.wait() == 125
    until(lambda: b"Launched" in subprocess.check_output([lab.nsys, "sessions", "list"]))
    assert (run.folder / "segment-001.nsys-rep").exists()
    until(lambda: "tick" in run.log)
    (lab.path / "end").touch()
    lab.until_no_process_is_left()  # files can be, since it is the recorder that clears them
    assert "bye" in run.log

    assert "step" in cli("report", "--json", run.folder).stdout
    assert cli("profile", "--trace-only", "--", *lab.line(job=["true"])).returncode == 0
    assert Path("out.run.old1/segment-001.nsys-rep").exists()


def test_when_nsys_launch_is_killed_recording_and_the_exit_code_survive(lab, each_nsys):
    run = lab.profile("--trace-only")
    run.until_recording()
    lab.process("launch").kill()
    assert run.finish() == 7
    assert "first" in run.names(run.segments("ok")[0])
    lab.until_nothing_is_left()


def test_when_the_helper_of_nsys_dies_the_segment_fails_and_the_job_continues(
    lab, agent, each_nsys
):
    run = lab.profile()
    run.until_recording()
    lab.nsys_helper().kill()

    (segment,) = run.until_segments(1, "failed")
    run.until_said("the job continues")
    agent.settled()
    assert "helper has died" in segment["problem"]
    assert run.finish() == 7
    assert (run.manifest["state"], len(run.segments())) == ("failed", 1)
    lab.until_nothing_is_left()


def test_no_session_is_started_in_the_place_of_one_that_has_ended(lab):
    """`nsys start` would make a new one, and collect with nobody to stop it."""
    lab.spoil_nsys('[ "$1" = start -a -e agent ] && kill -9 $(cat agent) && sleep 0.2')
    run = lab.profile("--trace-only --on-demand")
    run.job()
    (lab.path / "agent").write_text(str(lab.nsys_helper().pid))

    assert cli("capture", "--time", "1s").returncode == 1
    until(lambda: not any("--start-agent" in p.cmdline() for p in lab.processes()))
    assert run.finish() == 7
    lab.until_nothing_is_left()


@pytest.mark.parametrize("redirect", ['"$@" 2>/dev/full', 'set -o pipefail; "$@" 2>&1 | head -1'])
def test_a_stream_that_cannot_be_written_does_not_change_the_exit_code(lab, redirect):
    run = lab.profile(
        "--trace-only", job=job("say=x", "exit=3"), prefix=["bash", "-c", redirect, "-"]
    )
    assert run.wait() == 3


def test_a_full_output_disk_does_not_change_the_exit_code(lab):
    script = "head -c 100M /dev/zero > disk/ballast; exit 3"
    keep = ["sh", "-c", '"$@"; code=$?; cp -r disk/out kept; exit $code', "sh"]
    small = [*lab.small_disk(lab.path / "disk", "64m"), *keep]
    run = lab.profile("--trace-only --out disk/out", job=["sh", "-c", script], prefix=small)
    assert run.wait() == 3
    assert f"the disk that holds {lab.path}/disk/out is full" in run.stderr.splitlines()[-1]
    assert json.loads(Path("kept/manifest.json").read_text())["exit_code"] == 3


@pytest.mark.parametrize("flags", ["", "--delay 60"])
def test_under_lang_c_the_job_gains_no_locale_and_ignores_no_signal(lab, flags):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LC_")} | {"LANG": "C"}
    run = lab.profile(
        "--trace-only", flags, ["env", "--list-signal-handling", "env"], env=environment
    )
    assert run.wait() == 0
    assert "LANG=C\n" in run.stdout
    assert "LC_CTYPE" not in run.stdout
    assert "IGNORE" not in run.stderr and "BLOCK" not in run.stderr


def test_a_job_blocked_by_a_terminal_continues_once_the_command_line_is_killed(lab):
    ours, theirs = pty.openpty()
    chatty = ["sh", "-c", "touch pid; head -c 3000000 /dev/zero; exit 7"]
    run = lab.profile("--trace-only", job=chatty, stdout=theirs)
    run.until_recording()
    until(lambda: not select.select([], [theirs], [], 0)[1])
    run.process.kill()

    until(lambda: run.manifest["exit_code"] == 7)
    assert len(run.log) > 2_000_000
    os.close(ours)
    os.close(theirs)


def test_the_job_survives_its_relay(lab):
    run = lab.profile("--trace-only", job=lab.job("steady", "--chatty"))
    run.until_recording()
    lab.process("-S", beside="relay.py").kill()
    until(lambda: "tick" in run.log)
    assert run.finish() == 7
    assert "the relay was killed" in run.stderr


def test_an_orphan_of_the_job_is_reaped_so_that_nsys_does_not_wait_for_it(lab):
    """Even in a container whose first process is no init."""
    script = '(setsid sh -c "echo \\$\\$ > orphan" &); exec "$@"'
    orphaning = ["sh", "-c", script, "sh", *job("until=end")]
    run = lab.profile("--trace-only", job=orphaning, prefix=lab.without_init())
    orphan = int(until(lambda: Path("orphan").exists() and Path("orphan").read_text()))
    until(lambda: not psutil.pid_exists(orphan))
    assert run.manifest["state"] == "running"
    run.finish()
