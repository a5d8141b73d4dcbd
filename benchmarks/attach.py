"""What `attach` costs a job and the machine, and how its report grows with the run."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.row import Row
from report.watching import Run, loop
from support import nvml
from support.tools import DSW_AGENT, until

# 40 frames deep, through many different lines, beside six threads that wait. It counts its turns
# in a file. With an argument it sleeps most of the time, as a job that waits for its GPU does.
JOB = """
import mmap, os, random, struct, sys, threading, time
for _ in range(6):
    threading.Thread(target=time.sleep, args=(1e6,), daemon=True).start()
def work(depth):
    return time.sleep(0.01) if sys.argv[1:] else sum(i * i for i in range(5000))
layers = []
for n in range(200):
    source = "\\n" * n + "def layer(depth): return (random.choice(layers) if depth % 8 == 0"
    exec(source + f" else layers[{(n * 7 + 1) % 200}])(depth - 1) if depth else work(depth)")
    layers.append(layer)
with open(f"turns.{os.getpid()}", "w+b") as file:
    file.truncate(8)
    counter = mmap.mmap(file.fileno(), 8)
for turn in range(1, 1 << 62):
    layers[turn % 20](39)
    struct.pack_into("q", counter, 0, turn)
"""


def measure(full: bool) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="dsw-bench-") as name:
        folder = Path(name)
        (folder / "job.py").write_text(JOB)
        return [_slowdown(folder, full), *_long_run(folder, full), _report(folder, full)]


@contextlib.contextmanager
def _started(folder, *command, **options):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(list(map(str, command)), cwd=folder, **quiet, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def _job(stack, folder, *words):
    job = stack.enter_context(_started(folder, sys.executable, "job.py", *words))
    until((folder / f"turns.{job.pid}").exists)
    return job


def _attach(folder, out, seconds, *pids, **options):
    words = ("attach", "--no-metrics", f"--time={seconds}", f"--out={out}", *pids)
    return _started(folder, DSW_AGENT, *words, **options)


def _slowdown(folder, full):
    """Alone and watched in turn, so that both see the same noise.

    Time in which the job waits for a core is left out, as on a machine with one to spare.
    """
    pairs, seconds = (15, 3) if full else (3, 1)
    with contextlib.ExitStack() as stack:
        job = _job(stack, folder)

        def speed():
            def turns():
                return int.from_bytes((folder / f"turns.{job.pid}").read_bytes(), sys.byteorder)

            def clock():
                queued_ns = int(Path(f"/proc/{job.pid}/schedstat").read_text().split()[1])
                return time.monotonic() - queued_ns / 1e9

            before, began = turns(), clock()
            time.sleep(seconds)
            return (turns() - before) / (clock() - began)

        changes = []
        for number in range(pairs):
            alone = speed()
            with _attach(folder, f"short-{number}", 60, job.pid) as watcher:
                until(psutil.Process(watcher.pid).children)
                time.sleep(0.3)
                changes.append(100 * (alone / speed() - 1))
    mean, noise = statistics.fmean(changes), 2 * statistics.stdev(changes) / pairs**0.5
    return Row(
        "A CPU-bound Python job, watched at 100 stacks a second",
        f"{mean:+.1f}% time (± {noise:.1f})",
        "the same job alone",
        "under 1% slower, or within the noise",
        mean < max(1, noise),
    )


def _long_run(folder, full):
    """Pieces have their full length after 90 s."""
    settle, seconds = (90, 270) if full else (10, 30)
    environment = os.environ | nvml.stub_nvml(folder, *nvml.EIGHT)
    with contextlib.ExitStack() as stack:
        pids = [_job(stack, folder, "waits").pid for _ in range(8)]
        watcher = stack.enter_context(_attach(folder, "long", "12h", *pids, env=environment))
        process, readings = psutil.Process(watcher.pid), []
        time.sleep(settle + 3)
        for _ in range(seconds + 1):
            size = sum(path.stat().st_size for path in folder.glob("long/piece-*"))
            readings.append((time.monotonic(), *_usage(process), size))
            time.sleep(1)
    span, cpu, _, size = (
        last - first for first, last in zip(readings[0], readings[-1], strict=True)
    )
    third = len(readings) // 3
    # The median, since the py-spies of two pieces overlap for a moment.
    ends = readings[:third], readings[-third:]
    first, last = (statistics.median(reading[2] for reading in part) / 1e6 for part in ends)
    core, hourly = 100 * cpu / span, size / span * 3600 / 1e6
    what = "A long `attach` on eight processes and GPUs, between segments"
    return [
        Row(f"{what}: CPU", f"{core:.1f}% of a core", "", "under 10%", core < 10),
        Row(
            "The same: memory",
            f"{last:.0f} MB",
            f"{first:.0f} MB before",
            "flat",
            last < 1.1 * first,
        ),
        Row("The same: disk", f"{hourly:.1f} MB an hour", "", "under 20 MB", hourly < 20),
    ]


def _usage(process):
    """CPU seconds and bytes of memory, with its children, the ended ones too."""
    cpu, memory = sum(process.cpu_times()[:4]), process.memory_info().rss
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            cpu, memory = cpu + sum(child.cpu_times()[:2]), memory + child.memory_info().rss
    return cpu, memory


def _report(folder, full):
    """Eight ranks, with 200 different stacks and a stall every ten minutes."""
    layers = [
        (("train.py:11 main", *(f"~lib.py:{d} call" for d in range(20)), f"model.py:{n} f"), 0.005)
        for n in range(200)
    ]
    ten_minutes = [*loop(580, layers), (("train.py:14 main", "train.py:60 save"), 20)]
    times = []
    for periods in (6, 72) if full else (1, 12):
        run = Run(folder / f"generated-{periods}")
        for rank in range(8):
            run.thread(ten_minutes * periods, pid=100 + rank, rate=5, rank=rank, gpus=(rank,))
            run.nvml(rank)
        command, began = [DSW_AGENT, "report", "--json", run.save()], time.monotonic()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.monotonic() - began)
    return Row(
        f"`report` on {'12 hours' if full else '2 hours'} of `attach` (generated)",
        f"{times[1] / times[0]:.1f} times ({times[1]:.1f} s)",
        f"a twelfth of it: {times[0]:.1f} s",
        "12 times at most",
        times[1] <= 12 * times[0],
    )
