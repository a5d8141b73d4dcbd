"""The tour. Everything in it is the real product, except AMPerf."""

import contextlib
import http.client
import importlib.util
import json
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

from dsw_agent.demo import train
from dsw_agent.demo.playground import COOLDOWN_SECONDS, MAX_PAUSE_SECONDS, Playground, set_up
from dsw_agent.report import extra

_RUNNING_JOB = ("train.py", "--no-ranges", "--resume", "1000", "--seconds", "6")
_SLOW_JOB_SECONDS = 14  # two windows, and the cooldown between them
_FIXED_JOB_SECONDS = 4
_NSYS = ("nsys", "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none")
# Later versions of nvtx give no ranges under an old nsys.
_NVTX = "nvtx<0.2.12"
_THE_FIX = "`next_batch` searches a list of all the samples so far. With --fixed it uses a set."


def tour() -> None:
    _chapter(
        "dsw-agent demo: AMPerf is SIMULATED",
        "AMPerf is the GPU monitor that must be paused for Nsight. Here a pause lasts "
        f"{MAX_PAUSE_SECONDS} s instead of 600, and the cooldown after it {COOLDOWN_SECONDS} s "
        "instead of 60. The daemon and the commands are real. No GPU is used, and your real "
        "monitoring is not touched.",
    )
    with set_up() as playground:
        playground.run("serve", "--detach", "--config", "demo.yaml")
        _take_turns(playground)
        missing = _find_and_fix(playground)
        _list_gaps(playground)
    print("\nThe demo has stopped its daemon and deleted its files.")
    if missing:
        _chapter("Left out", "The demo can show more on this machine.")
        print(missing)
    print("\nNext: install dsw-agent as README.md says, then follow docs/tutorial.md.")


def _take_turns(playground: Playground) -> None:
    _chapter(
        "Users take turns, and short jobs share a pause",
        "Three teams want to profile at the same time. Each gets a turn, called a slot. Here "
        "`sleep` takes the place of a profiler.",
    )
    runs = [
        playground.start(
            *("run", "--time", time, "--note", note, "--", "sleep", work), user=team, quiet=True
        )
        for team, time, work, note in (
            ("kernels", "2s", "1.5", "attention"),
            ("serving", "1s", "0.5", "decode"),
            ("vision", "1s", "0.5", "resize"),
        )
    ]
    playground.until(
        lambda status: (
            (status["holders"] and len(status["queue"]) == 2)
            or any(run.poll() is not None for run in runs)
        )
    )
    playground.run("status")
    for run in runs:
        playground.finish(run)


def _find_and_fix(playground: Playground) -> str:
    """Returns how to get what is missing for the chapters that were left out."""
    if wanted := extra.missing_packages():
        return f"To find out why a job is slow, install these packages:\n  {_pip(*wanted)}"
    playground.write("train.py", Path(train.__file__).read_text())
    unwatched = _watch_running_job(playground)
    if untraced := _missing_for_nsys() or _find_slowdown(playground):
        _count_steps_after_fix(playground)
    else:
        _confirm_fix(playground)
    return "\n".join(filter(None, [unwatched, untraced]))


def _watch_running_job(playground: Playground) -> str:
    _chapter(
        "Find out why a running job is slow",
        "This small job really runs, with `sleep` for its model, and has a mistake. It was not "
        "started under a profiler. `attach` reads its Python stacks from outside, and on a GPU "
        "its metrics too.",
    )
    job = playground.start_python(*_RUNNING_JOB)
    failed = playground.start("attach", "--no-metrics", str(job.pid), user="training").wait()
    playground.finish(job)
    return "`attach` could not read the job. `dsw-agent doctor` says why." if failed else ""


def _count_steps_after_fix(playground: Playground) -> None:
    _chapter("Fix it, and count the steps again", _THE_FIX)
    playground.finish(playground.start_python(*_RUNNING_JOB, "--fixed"))


def _missing_for_nsys() -> str:
    advice = []
    if not shutil.which("nsys"):
        advice.append(
            "To record a job across several pauses, put nsys on PATH. It comes with the CUDA\n"
            "toolkit, or from https://developer.nvidia.com/nsight-systems"
        )
    if not importlib.util.find_spec("nvtx"):
        advice.append(f"To name the job's steps under nsys, install nvtx:\n  {_pip(_NVTX)}")
    return "\n".join(advice)


def _find_slowdown(playground: Playground) -> str:
    """Returns advice if the job's ranges were not recorded."""
    _chapter(
        "Record it with nsys, for its steps and ranges",
        f"Real nsys records a {_SLOW_JOB_SECONDS} s job. That is longer than one pause, so each "
        "pause gives one part of the recording, called a segment. The job is not restarted.",
    )
    _profile(playground, "before", "--seconds", str(_SLOW_JOB_SECONDS))
    if not json.loads(playground.output_of("report", "--json", "before") or "{}").get("steps"):
        return f"nsys recorded no NVTX ranges. An old nsys needs an old nvtx:\n  {_pip(_NVTX)}"
    playground.run("report", "before")
    return ""


def _confirm_fix(playground: Playground) -> None:
    _chapter("Fix it, and check that the fix helped", _THE_FIX)
    _profile(playground, "after", "--seconds", str(_FIXED_JOB_SECONDS), "--fixed")
    playground.run("report", "after", "--against", "before")


def _profile(playground: Playground, name: str, *flags: str) -> None:
    job = (sys.executable, "train.py", "--no-gpu", *flags)
    playground.run("profile", "--", *_NSYS, "-o", name, *job, user="training")


def _list_gaps(playground: Playground) -> None:
    _chapter(
        "See what it cost in monitoring",
        "A time without monitoring is called a gap. Each one is recorded with who and why, and "
        "exported to Prometheus.",
    )
    address = playground.until(lambda status: status["monitor"]["state"] == "collecting")["metrics"]
    playground.run("gaps")
    print(f"\nFrom http://{address}/metrics:")
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        for line in connection.getresponse().read().decode().splitlines():
            if line.startswith("dsw_agent_monitoring_gap_seconds_total"):
                print(line)


def _pip(*packages: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def _chapter(title: str, text: str) -> None:
    bold, plain = ("\x1b[1m", "\x1b[0m") if sys.stdout.isatty() else ("", "")
    body = textwrap.fill(text, 80, break_on_hyphens=False)
    print(f"\n{bold}== {title}{plain}\n{body}", flush=True)
