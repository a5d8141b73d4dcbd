"""What `profile` records of a long job and what it costs that job, with real nsys."""

import contextlib
import itertools
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.row import Row
from support.agent import Agent
from support.nsight import NO_CPU_DATA
from support.tools import DSW_AGENT, until

WINDOW, COOLDOWN, MARGIN = 600, 60, 10
NSYS = ("nsys", "profile", "--trace=nvtx,osrt", *NO_CPU_DATA, "--output=out")

STEADY = """
import nvtx, os, time
while not os.path.exists("end"):
    with nvtx.annotate("step"):
        time.sleep(0.01)
"""
BUSY = """
import nvtx, time
began = time.perf_counter()
for _ in range(10_000):
    with nvtx.annotate("step"):
        sum(range(20_000))
open("result", "w").write(str(time.perf_counter() - began))
"""
FLOOD = """
import nvtx, time
for _ in range({}):
    nvtx.push_range("step")
    nvtx.pop_range()
open("result", "w").write(str(time.time()))
"""


def measure(full: bool) -> list[Row]:
    coverage = _coverage(WINDOW, COOLDOWN, cycles=1) if full else _coverage(16, 6, cycles=4)
    return [*coverage, _slowdown(9 if full else 3), _write_limit(1_000_000 if full else 300_000)]


@contextlib.contextmanager
def _workspace(max_pause=WINDOW, cooldown=COOLDOWN):
    """A daemon, and the options that run a command against it in a folder of its own."""
    limits = {"max_pause": max_pause, "cooldown": cooldown, "margin": MARGIN, "evict_after": 60}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Agent(**limits).start()) as agent,
    ):
        environment = os.environ | {"TMPDIR": folder, "DSW_AGENT_SOCKET": str(agent.socket)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        yield Path(folder), {"cwd": folder, "env": environment, **quiet}


def _line(job, ours):
    return [*((DSW_AGENT, "profile", "--") if ours else ()), *NSYS, sys.executable, "-c", job]


def _coverage(max_pause, cooldown, cycles):
    """A cycle runs from one segment's first event to the next one's, by the job's own ranges."""
    with _workspace(max_pause, cooldown) as (folder, options):
        manifest = folder / "out.run/manifest.json"

        def segments():
            time.sleep(0.5)  # leave the cores to the run
            return json.loads(manifest.read_text())["segments"] if manifest.exists() else []

        with subprocess.Popen(_line(STEADY, ours=True), **options):
            try:
                until(lambda: len(segments()) > cycles, cycles * (max_pause + cooldown) + 120)
                time.sleep(0.5)
            finally:
                (folder / "end").touch()
        if problems := [segment["problem"] for segment in segments() if segment["status"] != "ok"]:
            return [
                Row("Share of a long job recorded", str(problems), "", "no segment lost", False)
            ]
        spans = [_span(folder / "out.run" / segment["report"], options) for segment in segments()]
    pairs = list(itertools.pairwise(spans))
    lost = max(after[0] - before[1] - cooldown for before, after in pairs)
    best = WINDOW / (WINDOW + COOLDOWN)
    if max_pause == WINDOW:
        share = sum(end - start for (start, end), _ in pairs) / (spans[-1][0] - spans[0][0])
        how = "over one whole cycle"
    else:
        share = (WINDOW - MARGIN) / (WINDOW - MARGIN + COOLDOWN + lost)
        how = "worked out from the loss below"
    return [
        Row(
            f"Share of a long job recorded, {how}",
            f"{share:.2%} ({share / best:.2%} of the reference)",
            f"{WINDOW} / {WINDOW + COOLDOWN}: {best:.2%}",
            "99.5% of it",
            share / best >= 0.995,
        ),
        Row(
            f"Time lost per cycle beyond the cooldown (worst of {len(pairs)})",
            f"{lost:.2f} s",
            "0",
            "under 1 s",
            lost < 1,
        ),
    ]


def _span(report, options):
    database = report.with_suffix(".sqlite")
    subprocess.run(
        ["nsys", "export", "-t", "sqlite", "-o", database, report], check=True, **options
    )
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return connection.execute(
            "SELECT (utcEpochNs + min(start)) / 1e9, (utcEpochNs + max(start)) / 1e9"
            " FROM TARGET_INFO_SESSION_START_TIME, NVTX_EVENTS WHERE eventType = 59 AND end > start"
        ).fetchone()


def _result(job, ours):
    """The number that the job wrote, and when its command line returned."""
    with _workspace() as (folder, options):
        subprocess.run(_line(job, ours), check=True, **options)
        return float((folder / "result").read_text()), time.time()


def _slowdown(repeats):
    turns = [(_result(BUSY, ours=True)[0], _result(BUSY, ours=False)[0]) for _ in range(repeats)]
    ours, plain = map(statistics.median, zip(*turns, strict=True))
    noise = 2 * statistics.stdev(seconds for _, seconds in turns)
    return Row(
        f"A CPU-bound job's own time under `profile` (median of {repeats})",
        f"{ours:.2f} s ({ours / plain - 1:+.1%})",
        f"plain nsys: {plain:.2f} s",
        f"within noise: two standard deviations, {noise / plain:.1%}",
        ours - plain <= noise,
    )


def _write_limit(events):
    def limit(ours):
        """From the time between the job's end and its report, without events and with them."""
        results = (_result(FLOOD.format(count), ours) for count in (0, events))
        fixed, loaded = (returned - job_ended for job_ended, returned in results)
        return (COOLDOWN - fixed) / (loaded - fixed) * events

    ours, plain = limit(ours=True), limit(ours=False)
    return Row(
        f"NVTX ranges per segment whose report takes a cooldown to write (from {events:,})",
        f"{ours / 1e6:.1f} million",
        f"plain nsys: {plain / 1e6:.1f} million",
        "at least 80% of plain nsys",
        ours >= 0.8 * plain,
    )
