"""`dsw-agent attach` on real jobs, with real py-spy. test_metrics.py adds real nsys."""

import itertools
import json
import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from dsw_agent.profiling import manifest
from report import watching
from report.exports import EPOCH
from report.watching import FORWARD, LOAD
from support import nvml
from support.sandbox import box  # noqa: F401
from support.tools import ROOT, cli, until

TRAIN = ROOT / "tests/attach/train.py"


def functions(report, pid):
    shares = {}
    for row in report["stacks"]:
        if row["pid"] == pid:
            shares[row["function"]] = shares.get(row["function"], 0) + row["share"]
    return shares


def test_it_names_the_line_with_the_most_time_and_says_which_views_are_missing(jobs):
    job = jobs.start()
    done = cli("attach", "--time", "2s", job.pid)
    assert done.returncode == 0
    assert re.search(
        r"Python spends \d+% of its time in `train.py:\d+ (load|compute)`", done.stdout
    )
    assert "No GPU metrics: " in done.stderr and "No GPU utilisation: " in done.stderr
    folder = jobs.folder / "attach1.run"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["profiler"], manifest["state"], manifest["command"]) == (
        "attach",
        "finished",
        [],
    )
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    again = cli("attach", "--out", folder, job.pid)
    assert again.returncode == 2 and "holds an earlier run" in again.stderr


def test_a_main_thread_that_only_waits_gives_way_and_new_workers_are_followed(jobs, attach):
    job = jobs.start("thread")
    run = attach(job.pid)
    run.until_sampling(1)
    (jobs.folder / "new-worker").touch()
    run.until_sampling(2)
    time.sleep(1)
    (worker,) = psutil.Process(job.pid).children()
    jobs.end()
    assert run.wait() == 0 and "the job has ended" in run.stderr
    report = run.report()
    assert "load" in functions(report, job.pid)
    assert "decode" in functions(report, worker.pid)


@pytest.mark.needs("gcc")
@pytest.mark.long
def test_a_detached_run_shows_a_stall_and_its_rank_while_it_goes_on(jobs, attach, monkeypatch):
    for name, value in nvml.stub_nvml(jobs.folder, nvml.A100, nvml.A100).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("STUB_IDLE", str(jobs.folder / "idle"))
    ranks = [jobs.start(gpus=[0, 1], RANK=rank, LOCAL_RANK=rank) for rank in (0, 1)]
    run = attach("--detach", "--time", "12h", *(rank.pid for rank in ranks))
    assert run.wait() == 0 and "continues in the background" in run.stderr
    (live,) = json.loads(cli("runs", "--json").stdout)["runs"]
    assert (live["name"], live["state"]) == ("out", "watching")
    until(lambda: list(run.folder.glob("piece-*")))
    jobs.begin_stall(1)
    (jobs.folder / "idle.1").touch()
    began = time.time()
    time.sleep(5)
    (jobs.folder / "idle.1").unlink()
    jobs.end_stall(1)
    assert run.report()["runs"][0]["state"] == "running"
    for words in (("stop", "--job"), ("capture", "--time=1s")):
        assert "never touches its job" in cli(*words).stderr
    assert cli("stop").returncode == 0
    stall = run.report()["stalls"][0]
    assert (stall["pid"], stall["rank"], stall["gpu"]) == (ranks[1].pid, 1, 1)
    assert stall["stack"][-1].endswith(" save") and stall["ranks"][0]["where"].endswith(" barrier")
    assert stall["started"] == pytest.approx(began, abs=3) and stall["seconds"] > 3
    assert jobs.end() == [0, 0]


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_run_and_keeps_what_it_has(jobs, attach, number, exit_code):
    job = jobs.start()
    run = attach(job.pid, start_new_session=True)
    run.until_sampling(1)
    time.sleep(0.5)
    os.killpg(run.process.pid, number)
    assert run.wait() == exit_code
    assert functions(run.report(), job.pid)


def test_a_py_spy_that_is_frozen_or_killed_makes_no_stall(jobs, attach):
    job = jobs.start()
    run = attach(job.pid)
    (spy,) = run.until_sampling(1)
    time.sleep(0.5)
    spy.suspend()
    time.sleep(3)
    spy.resume()
    until(lambda: list(run.folder.glob("piece-*")))
    (spy,) = run.until_sampling(1)
    spy.kill()
    until(lambda: run.until_sampling(1) != [spy])
    run.process.terminate()
    run.wait()
    assert run.report()["stalls"] == []


def test_max_disk_is_kept(jobs):
    done = cli("attach", "--no-metrics", "--time=1s", "--max-disk=300B", jobs.start().pid)
    assert done.returncode == 1 and "--max-disk 300 B" in done.stderr
    assert not list(jobs.folder.glob("*/piece-*"))


@pytest.mark.needs("gcc")
def test_a_job_that_is_not_python_keeps_the_view_of_its_gpu(lab, jobs):
    pid = jobs.start_other("sleep", "600").pid
    blind = cli("attach", "--no-metrics", pid)
    assert blind.returncode == 1 and "no way to see this job" in blind.stderr
    assert not list(lab.path.glob("*.run"))
    done = cli("attach", "--time=2s", pid, env=os.environ | nvml.stub_nvml(lab.path, nvml.A100))
    assert done.returncode == 0 and "it is not Python" in done.stderr and "80%" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["999999999"], "there is no process 999999999"),
        (["python"], "use `dsw-agent profile`"),
        (["--time=0"], "too short"),
        (["--no-metrics", "--every=1m"], "are for GPU metrics"),
        (["--out="], "--out is empty"),
    ],
)
def test_a_wrong_line_is_refused(lab, words, message):
    done = cli("attach", *words)
    assert done.returncode == 2 and message in done.stderr


def _start_in(box, *words, user=True, **environment):  # noqa: F811
    ready = len(list(box.path("/run/home").glob("ready.*")))
    box.spawn(sys.executable, TRAIN, *words, user=user, env=environment, cwd="/run/home")
    until(lambda: len(list(box.path("/run/home").glob("ready.*"))) > ready)
    newest = max(box.path("/run/home").glob("ready.*"), key=lambda path: path.stat().st_mtime_ns)
    return int(newest.suffix[1:])


@pytest.mark.needs("gcc")
def test_with_no_pid_it_takes_this_users_gpu_processes(box):  # noqa: F811
    box.sh(
        "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; touch /dev/nvidia0 /dev/nvidia1"
    )
    box.environment = nvml.stub_nvml(box.folder, nvml.A100, nvml.A100._replace(process_count=2))
    attach = ("attach", "--no-metrics", "--time=1s")
    _start_in(box)
    _start_in(box, "/dev/nvidia0", user=False)
    _start_in(box, "/dev/nvidia0", LD_PRELOAD=str(box.folder / "libnvidia-ml.so.1"))
    nothing = box.cli(*attach, user=True, cwd="/run/home")
    assert nothing.returncode == 1 and "none of your processes uses a GPU" in nothing.stderr
    pid = _start_in(box, "/dev/nvidia1", "worker", RANK="5")
    done = box.cli(*attach, user=True, cwd="/run/home")
    assert f"watching process {pid} (rank 5) and 1 helper on GPU 1 " in done.stderr
    assert "Other processes use GPU 1 too" in done.stderr and " load" in done.stdout


@pytest.mark.needs("gcc")
def test_with_no_right_to_read_the_job_it_says_how_to_get_it_and_goes_on(box):  # noqa: F811
    box.environment = nvml.stub_nvml(box.folder, nvml.A100)
    pid = _start_in(box, user=False)
    done = box.cli("attach", "--time=2s", pid, user=True, cwd="/run/home")
    assert done.returncode == 0 and "no right to read its memory" in done.stderr
    assert "SYS_PTRACE" in done.stderr and "80%" in done.stdout


@pytest.mark.long
def test_real_stacks_line_up_with_a_gpus_clock_within_a_step(jobs, attach):
    """The job notes when it computes, and a GPU's metrics are made to be busy just then."""
    job = jobs.start("timed")
    run = attach("--time=10s", job.pid)
    assert run.wait() == 0 and jobs.end() == [0]
    moments = np.loadtxt(jobs.folder / "computed").ravel()
    doings = list(zip(itertools.cycle([FORWARD, LOAD]), np.diff(moments), strict=False))
    made = watching.Run(jobs.folder / "made").metrics(
        doings, {FORWARD: 90}, since=float(moments[0]) - EPOCH
    )
    shutil.copy(made.folder / "segment-001.sqlite", run.folder)
    record = manifest.load(run.folder)
    record.segments = made.manifest.segments
    record.save(run.folder)
    idle = {row["function"]: row["idle_share"] for row in run.report()["stacks"][::-1]}
    assert idle["load"] > 0.7 and idle["compute"] < 0.15
