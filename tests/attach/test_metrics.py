"""`attach` with a real daemon and real nsys, and its promises. A stand-in answers for the GPU."""

import contextlib
import gzip
import json
import os
import re
import shlex
import signal
from pathlib import Path

import psutil
import pytest

from dsw_agent.attach.metrics import schedule
from report.reporting import recording
from support import nsys_gpu, nvml
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")


@pytest.fixture
def gpus(lab, agent, monkeypatch):
    lab.with_gpus(agent, bus_ids=[nvml.bus_id(1), nvml.bus_id(0)])
    monkeypatch.setenv("PATH", str(Path(lab.nsys).parent), prepend=os.pathsep)
    yield agent
    for process in in_temp(lab):
        with contextlib.suppress(psutil.Error):
            process.kill()


def in_temp(lab):
    """nsys's helper leaves the process tree, but its TMPDIR lies in the lab's."""
    found = psutil.process_iter(["environ", "cmdline"])
    return [
        p for p in found if (p.info["environ"] or {}).get("TMPDIR", "").startswith(f"{lab.temp}/")
    ]


def is_helper(process):
    return "--start-agent" in process.info["cmdline"]


def test_a_short_run_takes_one_slot_for_its_whole_time(lab, gpus, jobs, attach):
    run = attach("--time=3s", "--note=slow since Monday", jobs.start().pid, metrics=True)
    assert run.wait() == 0
    (segment,) = run.segments("ok")
    assert segment["metrics_only"] and segment["ended"] - segment["started"] > 2
    assert not [line for line in run.manifest["missing"] if "metrics" in line]
    assert lab.metrics_at_each_start() == ["all"]
    (gap,) = gpus.settled()
    assert "slow since Monday" in json.dumps(gap)
    assert run.report()["stacks"]


@pytest.mark.needs("gcc")
def test_it_takes_only_the_jobs_gpu(lab, gpus, jobs, attach, monkeypatch):
    for name, value in nvml.stub_nvml(lab.path, nvml.A100, nvml.A100).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")  # of this shell, and not of the job
    job = jobs.start(gpus=[0], CUDA_VISIBLE_DEVICES=0)
    run = attach("--time=1s", job.pid, metrics=True)
    assert run.wait() == 0 and run.segments("ok")
    assert lab.metrics_at_each_start() in (["cuda-visible"], ["1"])


@pytest.mark.long
def test_a_long_run_takes_segments_and_samples_faster_in_them(gpus, jobs, attach):
    run = attach("--time=1h", "--segment=2s", "--every=8s", jobs.start().pid, metrics=True)
    run.until_segments(2)
    assert cli("stop").returncode == 0 and run.wait() == 0
    pieces = [json.loads(gzip.decompress(path.read_bytes())) for path in run.folder.glob("piece-*")]
    rates = {thread["rate"] for piece in pieces for thread in piece["threads"]}
    assert min(rates) <= 5 < 20 < max(rates)
    assert len(gpus.settled()) >= 2


@pytest.mark.parametrize(
    ("seconds", "given", "expected"),
    [
        (120, (None, None), (None, None)),
        (121, (None, None), (10, 600)),
        (3600, (30, None), (30, 600)),
        (60, (None, 5), (5, 5)),
    ],
)
def test_the_default_schedule(seconds, given, expected):
    plan = schedule(seconds, *given, wait=90)
    assert (plan.segment, plan.every) == expected


def test_a_hold_is_not_waited_for_and_nothing_is_paused(gpus, jobs):
    assert cli("hold", "--for", "1h").returncode == 0
    done = cli("attach", "--time=1s", jobs.start().pid, timeout=80)
    assert done.returncode == 0 and re.search("No GPU metrics: .* has set a hold", done.stderr)
    assert " load" in done.stdout and gpus.gaps() == []


def test_without_a_slot_in_time_it_leaves_the_queue_and_goes_on(gpus, jobs, attach):
    gpus.hold()
    run = attach("--wait=1s", jobs.start().pid, metrics=True)
    run.until_said("No GPU metrics: no slot was granted in time")
    until(lambda: not gpus.status()["queue"])
    run.process.send_signal(signal.SIGINT)
    assert run.wait() == 0 and run.segments() == []


def test_a_cancel_ends_the_metrics_and_not_the_stacks(gpus, jobs, attach):
    run = attach(jobs.start().pid, metrics=True)
    run.until_segments(1, "recording")
    assert cli("cancel", gpus.status()["holders"][0]["id"]).returncode == 0
    assert run.until_segments(1)[0]["ended_by"] == "cancelled"
    assert len(gpus.settled()) == 1 and run.until_sampling(1)


def test_an_nsys_that_gives_no_metrics_costs_only_that_view(lab, gpus, jobs):
    settings = json.loads((path := lab.path / "gpu/gpu.json").read_text())
    path.write_text(json.dumps(settings | {"drops_metrics": True}))
    done = cli("attach", "--time=1s", jobs.start().pid)
    assert done.returncode == 0 and "No GPU metrics: " in done.stderr and " load" in done.stdout
    assert len(nsys_gpu.starts(lab.path / "gpu")) == 1


def test_no_command_line_environment_or_variable_reaches_the_folder_or_a_report(
    lab, gpus, jobs, attach, monkeypatch
):
    monkeypatch.setenv("SHELL_TOKEN", "shell-s3cret")
    job = jobs.start("thread", "--token=argument-s3cret", TOKEN="environment-s3cret")
    run = attach("--time=2s", job.pid, metrics=True)
    assert run.wait() == 0 and run.segments("ok")
    shown = cli("report", run.folder, "--json", "--html", run.folder / "page.html")
    texts = [shown.stdout.encode(), run.stdout.encode(), run.stderr.encode()]
    for path in run.folder.iterdir():
        assert path.suffix in (".json", ".gz", ".html", ".sqlite")  # what can be searched
        texts.append((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()))
    assert any(b"train.py" in text for text in texts)
    assert not any(b"s3cret" in text for text in texts)


@pytest.mark.needs("strace")
def test_nothing_that_attach_starts_signals_traces_or_writes_to_the_job(lab, gpus, jobs, attach):
    job = jobs.start("thread")
    calls = "kill,tkill,tgkill,rt_sigqueueinfo,pidfd_open,ptrace,process_vm_writev,openat"
    strace = [
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-o",
        lab.path / "calls",
        "-e",
        f"trace={calls}",
    ]
    run = attach("--time=2s", job.pid, metrics=True, prefix=strace)
    assert run.wait() == 0 and run.segments("ok") and run.report()["stacks"]
    ids = "|".join(str(thread.id) for thread in psutil.Process(job.pid).threads())
    about_the_job = re.findall(
        rf"(?m)^\d+ +(\w+\(.*\b(?:{ids})\b.*)", (lab.path / "calls").read_text()
    )
    assert about_the_job
    assert [call for call in about_the_job if not re.match("openat.*O_RDONLY", call)] == []


@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("attach", "asking"),
        pytest.param("attach", "recording", marks=pytest.mark.long),
        pytest.param("attach", "writing", marks=pytest.mark.long),
        ("group", "recording"),
        pytest.param("nsys", "recording", marks=pytest.mark.long),
        pytest.param("daemon", "recording", marks=pytest.mark.long),
    ],
)
def test_whoever_is_killed_the_job_goes_on_and_nothing_is_left(
    lab, gpus, jobs, attach, victim, moment
):
    job = jobs.start()
    run = attach("--time=4s", job.pid, metrics=True, start_new_session=True)
    run.until_sampling(1)
    until(gpus.gaps) if moment == "asking" else run.until_segments(1, moment)
    run.descendants()
    if victim == "daemon":
        gpus.kill()
        gpus.start()
    elif victim == "nsys":
        next(filter(is_helper, in_temp(lab))).kill()
    else:
        (os.killpg if victim == "group" else os.kill)(run.process.pid, signal.SIGKILL)
    assert run.wait() == (-signal.SIGKILL if victim in ("attach", "group") else 0)
    assert all(gap["ended"] for gap in gpus.settled())
    until(lambda: {process.pid for process in lab.processes()} <= {job.pid, gpus.process.pid})
    until(lambda: not (run.descendants() or in_temp(lab) or list(lab.temp.iterdir())))
    assert psutil.Process(job.pid).status() != psutil.STATUS_STOPPED
    assert jobs.end() == [0] and not (lab.path / "signals").exists()


def test_real_metrics_come_through_to_the_printed_report(lab, gpus, jobs):
    """In the place of what nsys exports here, it gives a real GPU's export."""
    real = shlex.quote(str(recording("h100-steps-graph") / "segment-001.sqlite"))
    lab.spoil_nsys(
        'if [ "$1" = export ]; then for word; do case $word in --output=*) '
        f'exec install -m 600 {real} "${{word#*=}}"; esac; done; fi'
    )
    path = os.pathsep.join([str(lab.path), os.environ["PATH"]])
    done = cli("attach", "--time=1s", jobs.start().pid, env=os.environ | {"PATH": path})
    assert re.search(r"found in the GPU's metrics: mean 4\.[89]\d? ms", done.stdout), done.stderr


def test_without_nsys_it_takes_no_slot_and_says_so(agent, jobs):
    done = cli("attach", "--time=1s", jobs.start().pid, env=os.environ | {"PATH": str(jobs.folder)})
    assert done.returncode == 0 and "No GPU metrics: nsys is not on PATH" in done.stderr
    assert " load" in done.stdout and agent.gaps() == []


def test_every_call_of_nsys_has_a_private_tmpdir(lab, gpus, jobs):
    lab.spoil_nsys(f'echo "$TMPDIR" >> {shlex.quote(str(lab.path / "tmpdirs"))}')
    path = os.pathsep.join([str(lab.path), os.environ["PATH"]])
    assert (
        cli("attach", "--time=1s", jobs.start().pid, env=os.environ | {"PATH": path}).returncode
        == 0
    )
    used = (lab.path / "tmpdirs").read_text().splitlines()
    assert len(used) > 7 and all(lab.temp in Path(folder).parents for folder in used)
