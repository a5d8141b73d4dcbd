"""The line that a user already has either works unchanged or is refused before it costs."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from dsw_agent.profiling import manifest
from support.nsight import NO_CPU_DATA, job
from support.tools import cli, until

pytestmark = pytest.mark.needs("nsys")


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "--trace=cuda,cublas,cudnn,osrt,nvtx --stats=true --sample=none --export=sqlite"
            " -o profile.%q{SLURM_JOBID} python tsne.py",
            ["profile.42.run/segment-001.sqlite", "profile.42.run/segment-001.stats.txt"],
        ),
        (
            "--trace=cuda,nvtx,osrt --python-sampling=true --python-backtrace=cuda"
            " --cudabacktrace=all --pytorch=functions-trace,autograd-nvtx python train.py",
            ["report1.run/segment-001.nsys-rep"],
        ),
        (
            "--trace-fork-before-exec=true --cuda-graph-trace=node --capture-range=cudaProfilerApi"
            " --capture-range-end repeat vllm serve MODEL",
            ["report1.run/manifest.json"],  # without CUDA no range can fire
        ),
    ],
    ids=["stats", "pytorch", "vllm"],
)
@pytest.mark.parametrize(
    "added", [NO_CPU_DATA, pytest.param((), marks=pytest.mark.cpu_data)], ids=["no-cpu", "as-typed"]
)
def test_lines_that_people_type_run(lab, agent, each_nsys, monkeypatch, line, files, added):
    for name in ("tsne.py", "train.py", "vllm"):
        Path(name).write_text(f"#!{sys.executable}\nimport nvtx\nnvtx.mark('hi')\nexit(7)\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    words = shlex.split(line)
    words[:0] = (flag for flag in added if flag not in words)
    run = lab.start(["--", "SLURM_JOBID=42", lab.nsys, "profile", *words])

    assert run.wait() == 7
    assert all(Path(file).stat().st_size for file in files)
    assert ("OS Runtime Summary" in run.stdout) == ("--stats" in line)
    assert len(agent.settled()) == ("--capture-range" not in line)
    lab.until_nothing_is_left()


def test_counters_that_stay_busy_are_explained_and_the_job_does_not_start(lab, agent):
    lab.spoil_nsys('[ "$1" = start -a "$2" != --help ] && echo Already under profiling && exit 1')
    run = lab.profile()
    assert run.wait() == 125
    assert "another process holds the GPU counters" in run.stderr
    assert "dcgm-exporter" in run.stderr
    assert not Path("pid").exists()
    assert len(agent.settled()) == 1


def test_a_later_start_that_fails_is_marked_and_the_run_goes_on(lab, agent):
    lab.spoil_nsys('case "$*" in start*segment-002*) echo Something new; exit 1;; esac')
    run = lab.profile("--segment 1s")
    until(lambda: len(run.segments()) == 3)
    assert run.finish() == 7
    assert [segment["status"] == "failed" for segment in run.segments()[:3]] == [False, True, False]
    assert "nsys said: Something new." in run.segments()[1]["problem"]


@pytest.mark.long
def test_an_nsys_that_will_not_stop_is_killed_before_the_slot_is_evicted(lab, make_agent):
    agent = make_agent(margin=2, evict_after=12).start()
    lab.spoil_nsys('[ "$1" = stop ] && exec sleep 600')
    run = lab.profile("--segment 1s")

    (segment,) = run.until_segments(1, "failed")
    assert "did not stop collecting" in segment["problem"]
    assert agent.metric("slots_total", outcome="evicted") == 0
    assert run.finish() == 7
    lab.until_nothing_is_left()


def test_delay_and_duration_bound_the_recording_and_not_the_job(lab, agent):
    run = lab.profile(flags="-y 1 -d 1")
    run.until_said("recording has ended, and the job continues")
    assert "--kill=sigterm would end it" in run.stderr
    (segment,) = run.until_segments(1)
    assert segment["ended_by"] == "duration"
    assert run.finish() == 7
    assert segment["started"] >= run.manifest["started"] + 1


def test_with_kill_the_duration_ends_the_job(lab):
    run = lab.profile("--trace-only", "-d 1 --kill sigterm", job=["sleep", "600"])
    assert run.wait() == 128 + signal.SIGTERM
    assert run.segments()[0]["report"]


def test_show_output_false_sends_the_jobs_output_to_the_log(lab):
    run = lab.profile("--trace-only", "-w false", job=["echo", "quiet"])
    assert (run.wait(), run.stdout) == (0, "")
    until(lambda: "quiet\n" in run.log)


REFUSED = [
    ("-- mpirun -n 4 nsys profile -t mpi ./app x", "-- nsys profile -t mpi mpirun -n 4 ./app x"),
    ("-- srun -n 4 nsys profile ./app", "srun -n 4 dsw-agent profile -- nsys profile ./app"),
    ("-- nsys profile --duration-frames=60 true", "run --time max -- nsys profile --duration-f"),
    ("-- nsys profile -d 5", "names no job"),
    ("-- nsys stats x.nsys-rep", "only `nsys profile`"),
    ("-- nsys profile --gpu-metrics-devices=help", "help needs no slot"),
    ("-- nsys profile -t bogus true", "Illegal --trace argument 'bogus'"),
    ("-- nsys profile -c nvtx -p a --capture-range-end=none --gpu-metrics-device=0 true", "=stop"),
    ("-- nsys profile -t nvtx -c nvtx true", "Add `-p NAME`"),
    ("-- TMPDIR=/dev/null/none nsys profile true", "TMPDIR"),
    ("--trace-only -- nsys profile --gpu-metrics-device=all true", "GPU metrics need the counters"),
    ("--on-demand --every 1m -- nsys profile true", "leave out --every"),
    ("--every 1m -- nsys profile -c cudaProfilerApi true", "the job decides when"),
    ("--relaunch -- nsys profile true", "--relaunch is for ncu"),
    ("--max-segments 0 -- nsys profile true", "'0' is not a count"),
    ("--max-disk 1kB -- nsys profile true", "is too small"),
    ("--name 'a b' -- nsys profile true", "'a b' is not a name"),
]


@pytest.mark.long
def test_what_cannot_be_honoured_is_refused_before_anything_is_spent(lab, agent):
    for words, advice in REFUSED:
        result = cli("profile", *shlex.split(words))
        assert (result.returncode, result.stdout) == (125, ""), words
        assert advice in result.stderr
    assert cli("profile", "--", "nsys", "profile", "./missing").returncode == 127
    assert cli("profile", "--", "nsys", "profile", "/dev/null").returncode == 126
    assert agent.amperf.pauses == []
    assert os.listdir() == ["tmp"]


def test_without_a_daemon_the_user_is_told_how_to_start_one(lab):
    run = lab.profile()
    assert run.wait() == 125
    assert "dsw-agent serve" in run.stderr
    assert not run.folder.exists()


def test_a_folder_is_never_taken_from_a_live_run_and_moved_aside_after_it(lab):
    run = lab.profile("--trace-only")
    run.until_recording()
    again = ["profile", "--trace-only", "--", *lab.line("-f true", ["true"])]
    assert "belongs to a live run" in cli(*again).stderr
    assert run.finish() == 7

    assert "holds an earlier run" in cli("profile", "--trace-only", "--", *lab.line()).stderr
    assert cli(*again).returncode == 0
    assert '"exit_code": 7' in Path("out.run.old1/manifest.json").read_text()


def test_a_folder_may_have_any_name(lab):
    name = '%p [1] ü "a"\nb'
    run = lab.start(["--trace-only", "--out", name, "--", *lab.line(job=job("range=x"))])
    assert run.wait() == 0
    assert manifest.load(Path(name)).segments[0].status == "ok"
    lab.until_nothing_is_left()


def test_dry_run_prints_the_calls_and_the_cost_and_does_nothing(lab, agent):
    line = ["nsys", "profile", "-tnvtx", "--backtr", "fp", "--stats", "true", "-o", "out", "true"]
    result = cli("profile", "--dry-run", "--segment", "30s", "--every", "10m", "--", *line)

    calls = [shlex.split(call)[1:] for call in result.stdout.splitlines() if call[0] != "#"]
    assert [call[0] for call in calls] == ["start", "launch", "stop", "start"]
    assert calls[3][1:3] == calls[0][1:3]  # `start` forgets its flags each time
    assert calls[0][1:4] == [
        "--backtrace=fp",
        "--sample=process-tree",
        f"--output={lab.path}/out.run/segment-001",
    ]
    assert calls[1][1] == "--trace=nvtx"
    assert "up to 30s in every 10m (5% of the time)" in result.stderr
    assert (result.returncode, agent.amperf.pauses, os.listdir()) == (0, [], ["tmp"])
