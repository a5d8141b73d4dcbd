"""`dsw-agent report` beside `nsys stats` and `nsys recipe`. Needs nsys, pip and 6 GB of TMPDIR.

The GPU recordings are generated, in the installed nsys's own schema. The NVTX segments are real.
"""

import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.row import Row
from report.exports import KERNELS, METRIC_NAMES, Export, Phase, sample, stream, to_parquet, train
from support.nsight import NO_CPU_DATA

LAUNCHES = 2_000_000
KERNEL_NAMES = [f"void at::native::kernel<float, (int){n}>(float *, int)" for n in range(200)]
SEGMENTS = 4
RANGES_PER_SEGMENT = 250_000
TRAINING_STEPS = 135
MANY_STEPS = 200_000
TRACE_EVENTS = 1_000_000
LARGE_SEGMENT_RANGES = 2_000_000
METRICS_SECONDS = 590
METRICS_PER_GPU = 13  # as on an A100
REPEATS = 3

REPORT = [Path(sys.executable).with_name("dsw-agent"), "report"]
JOB = "import nvtx\nfor n in range({}):\n  nvtx.push_range(f'step {{n % 50}}'); nvtx.pop_range()"
# A child's peak memory starts from its parent's, so a small process has to be the parent.
METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process


def measure(_full: bool) -> list[Row]:
    """Nothing here waits on a clock, so there is no time to compress."""
    with tempfile.TemporaryDirectory(prefix="dsw-bench-") as name:
        folder = Path(name)
        _record(folder, "schema", ranges=1)
        _run(folder, "nsys", "export", "--type=sqlite", "--lazy=false", "schema.nsys-rep")
        measures = _launches, _training, _steps, _trace, _gpu_metrics, _segments, _large_segments
        return [row for each in measures for row in each(folder)]


def _launches(folder: Path) -> list[Row]:
    sizes = {"one": 1, "tenth": LAUNCHES // 10, "all": LAUNCHES}
    files = [_write_launches(folder, name, count) for name, count in sizes.items()]
    stats = ["nsys", "stats", "-r", "cuda_gpu_kern_sum", files[-1]]
    one, tenth, ours, theirs = _best(folder, *([*REPORT, file] for file in files), stats)
    files[-1].unlink()
    growth = (ours.seconds - one.seconds) / (tenth.seconds - one.seconds)
    what = f"`report` on {LAUNCHES:,} launches and their API calls"
    return [
        Row(
            f"{what}: time",
            f"{ours.seconds:.2f} s",
            f"`nsys stats`, kernels alone: {theirs.seconds:.2f} s",
            "2.5 times as fast",
            ours.seconds <= theirs.seconds / 2.5,
        ),
        Row(
            f"{what}: memory",
            f"{ours.megabytes:.0f} MB",
            f"`nsys stats`, kernels alone: {theirs.megabytes:.0f} MB",
            "half",
            ours.megabytes <= theirs.megabytes / 2,
        ),
        Row(
            f"{what}: time beyond start-up",
            f"{ours.seconds - one.seconds:.2f} s, {growth:.1f} times",
            f"a tenth of them: {tenth.seconds - one.seconds:.2f} s",
            "about ten times (13 at most)",
            growth <= 13,
        ),
    ]


def _write_launches(folder: Path, name: str, count: int) -> Path:
    """Each kernel has its own typical duration, from 2 us to 2 ms, and varies by 5% around it."""
    random = np.random.default_rng(0)
    kinds = random.integers(len(KERNEL_NAMES), size=count)
    typical = np.geomspace(2e3, 2e6, len(KERNEL_NAMES))[kinds]
    durations = (typical * random.lognormal(0, 0.05, count)).astype(np.int64)
    starts = np.cumsum(durations + 2000) - durations
    calls = random.lognormal(8.5, 0.5, count).astype(np.int64)
    with Export(shutil.copy(folder / "schema.sqlite", folder / f"{name}.sqlite")) as export:
        export.kernels(np.array(KERNEL_NAMES, object)[kinds], starts, durations)
        export.calls("CUPTI_ACTIVITY_KIND_RUNTIME", "cudaLaunchKernel_v7000", starts - calls, calls)
    return folder / f"{name}.sqlite"


def _training(folder: Path) -> list[Row]:
    """The launches per step and the threads are those of a real transformer on an A100."""
    phases = {
        "forward": Phase(49, tuple(KERNEL_NAMES[:30]), 692),
        "backward": Phase(101, tuple(KERNEL_NAMES[20:70]), 1230, tid=101),
        "optimizer": Phase(32, tuple(KERNEL_NAMES[70:80]), 1776),
    }
    file = shutil.copy(folder / "schema.sqlite", folder / "training.sqlite")
    with Export(file, seconds=30) as export:
        train(export, TRAINING_STEPS, phases, jitter=0.05)
        waits = np.arange(0, 24 * 10**9, 75_000)
        export.calls("OSRT_API", "pthread_cond_wait", waits, waits % 50_021)
    stats = ["nsys", "stats", "-r", "cuda_gpu_kern_sum,nvtx_gpu_proj_sum", file]
    ours, theirs = _best(folder, [*REPORT, file], stats)
    launches = TRAINING_STEPS * sum(phase.launches for phase in phases.values())
    what = f"`report` on training with {launches:,} launches"
    return [
        Row(
            what,
            f"{ours.seconds:.2f} s",
            f"`nsys stats`, kernels and ranges: {theirs.seconds:.2f} s",
            "3 times as fast",
            ours.seconds <= theirs.seconds / 3,
        ),
        _again(folder, what, [*REPORT, file], ours, 2),
    ]


def _steps(folder: Path) -> list[Row]:
    """Short steps, so that what is kept for each step counts most."""
    files = []
    for steps in (1, MANY_STEPS // 10, MANY_STEPS):
        with Export(folder / f"steps-{steps}.sqlite", seconds=steps) as export:
            train(export, steps, {"data": Phase(0.2), "work": Phase(1, tuple(KERNEL_NAMES[:5]), 5)})
        files.append(export.path)
    one, tenth, ours = _best(folder, *([*REPORT, file] for file in files))
    growth = [(ours[n] - one[n]) / (tenth[n] - one[n]) for n in range(2)]
    return [
        Row(
            f"`report` on {MANY_STEPS:,} steps: time and memory beyond start-up",
            f"{ours.seconds:.2f} s, {ours.megabytes:.0f} MB: "
            f"{growth[0]:.1f} and {growth[1]:.1f} times",
            f"a tenth of them: {tenth.seconds:.2f} s, {tenth.megabytes:.0f} MB",
            "about ten times (13 at most)",
            max(growth) <= 13,
        )
    ]


def _trace(folder: Path) -> list[Row]:
    """A real trace of PyTorch's profiler, repeated."""
    if not (recordings := os.environ.get("DSW_TEST_RECORDINGS")):
        print("The benchmark of a PyTorch trace needs DSW_TEST_RECORDINGS.", file=sys.stderr)
        return []
    (source,) = Path(recordings, "torch-recommender").glob("*.json.gz")
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events = [event for event in trace.pop("traceEvents") if "ts" in event]
    timed = [event for event in events if event["ph"] == "X"]
    length = max(e["ts"] + e["dur"] for e in timed) - min(e["ts"] for e in timed)
    copies = -(-TRACE_EVENTS // len(events))
    with (folder / "trace.json").open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        for copy in range(copies):
            file.write("," * bool(copy) + json.dumps(events, indent=1)[1:-1])
            for event in events:
                event["ts"] += length
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**7
        file.write("]}")
    load = [sys.executable, "-c", "import json; json.load(open('trace.json'))"]
    ours, theirs = _best(folder, [*REPORT, "trace.json"], load)
    (folder / "trace.json").unlink()
    what = f"`report` on a PyTorch trace of {copies * len(events):,} events"
    return [
        Row(
            f"{what}: time",
            f"{ours.seconds:.2f} s",
            f"`json.load`: {theirs.seconds:.2f} s",
            "half",
            ours.seconds <= theirs.seconds / 2,
        ),
        Row(
            f"{what}: memory",
            f"{ours.megabytes:.0f} MB",
            f"`json.load`: {theirs.megabytes:.0f} MB",
            "0.6 of it",
            ours.megabytes <= 0.6 * theirs.megabytes,
        ),
    ]


def _again(folder: Path, what: str, command: list[str | Path], first: Cost, factor: int) -> Row:
    _cost(folder, *command)
    again = min(_cost(folder, *command, cached=True) for _ in range(REPEATS))
    return Row(
        f"{what}, again",
        f"{again.seconds:.2f} s",
        f"the first time: {first.seconds:.2f} s",
        f"{factor} times as fast",
        again.seconds <= first.seconds / factor,
    )


def _gpu_metrics(folder: Path) -> list[Row]:
    random = np.random.default_rng(0)
    until_ns = METRICS_SECONDS * 10**9
    rates = {name: tuple(random.uniform(0, 45, 2)) for name in KERNEL_NAMES}
    launches = stream(random, KERNEL_NAMES, until_ns, lengths_ns=(5_000, 550_000))
    times, series = sample(random, [launches], rates, until_ns, periods=(1, 1))
    with Export(folder / "metrics.sqlite", seconds=METRICS_SECONDS) as export:
        export.gpu(0, seen_as=0)
        export.kernels(*launches)
        export.metrics(0, times, series)
    cost = _cost(folder, *REPORT, export.path)
    export.path.unlink()
    one, eight = (
        _cost(folder, *REPORT, _write_gpus(folder, n, launches, times, series)) for n in (1, 8)
    )
    what = f"`report` on {METRICS_SECONDS} s of"
    return [
        Row(
            f"{what} DRAM samples at 10 kHz, {len(launches[0]):,} launches",
            f"{cost.megabytes:.0f} MB, {cost.seconds:.1f} s",
            "none",
            "1 GB",
            cost.megabytes <= 1000,
        ),
        Row(
            f"{what} the same on eight GPUs, with {METRICS_PER_GPU} metrics each, as Parquet",
            f"{eight.megabytes:.0f} MB, {eight.seconds:.1f} s",
            f"one GPU: {one.megabytes:.0f} MB, {one.seconds:.1f} s",
            "1.5 GB, and about eight times as long (10 at most)",
            eight.megabytes <= 1500 and eight.seconds <= 10 * one.seconds,
        ),
    ]


def _write_gpus(folder: Path, count: int, launches, times, series) -> Path:
    """Each GPU has its own process, and they all run the same launches."""
    gpus, metrics = np.arange(count), np.arange(METRICS_PER_GPU)
    names = [*METRIC_NAMES, "SMs Active", "Tensor Active", *map(str, metrics[4:])]
    with Export(folder / f"gpus-{count}.sqlite", seconds=METRICS_SECONDS) as export:
        ids = export.strings(launches[0])
        for gpu in gpus.tolist():
            export.gpu(gpu, seen_as=0, pid=100 + gpu)
            export.add("TARGET_INFO_GPU_METRICS", typeId=gpu, metricId=metrics, metricName=names)
    shutil.rmtree(folder / "parquet", ignore_errors=True)
    tables = to_parquet(export.path, folder / "parquet")

    def write(table: str, length: int, columns_of) -> None:
        """A few seconds of each GPU in turn, as nsys writes them."""
        parts = (slice(first, first + 50_000) for first in range(0, length, 50_000))
        batches = (pa.table(columns_of(part, gpu)) for part in parts for gpu in gpus)
        first = next(batches)
        with parquet.ParquetWriter(tables / f"{table}.parquet", first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write_table(batch)

    def kernels(part: slice, gpu: int) -> dict:
        starts = launches[1][part]
        columns = {"start": starts, "end": starts + launches[2][part], "demangledName": ids[part]}
        return columns | {
            "globalPid": np.full(len(starts), 100 + gpu << 24),
            "deviceId": 0 * starts,
        }

    def samples(part: slice, gpu: int) -> dict:
        values = np.column_stack([series[METRIC_NAMES[n % 2]][part] for n in metrics])
        columns = {"timestamp": np.repeat(times[part], len(metrics)), "value": values.ravel()}
        return columns | {
            "typeId": np.full(values.size, gpu),
            "metricId": np.tile(metrics, len(values)),
        }

    write(KERNELS, len(ids), kernels)
    write("GPU_METRICS", len(times), samples)
    return tables


def _segments(folder: Path) -> list[Row]:
    reports = [_record(folder, f"segment-{n}", RANGES_PER_SEGMENT, rank=n) for n in range(SEGMENTS)]
    # Recipes run on the first Python on PATH, which must hold NVIDIA's list of packages.
    installed = Path(shutil.which("nsys") or "nsys").resolve().parent
    requirements = installed / "python/packages/nsys_recipe/requirements/common.txt"
    _run(folder, sys.executable, "-m", "venv", "recipe")
    _run(folder, "recipe/bin/pip", "install", "--quiet", "--requirement", requirements)
    path = f"PATH={folder}/recipe/bin:{os.environ['PATH']}"
    recipe = ["env", path, "nsys", "recipe", "nvtx_sum", "--input", *reports]
    ours, theirs = _best(folder, [*REPORT, *reports], recipe)
    row = Row(
        f"`report` on {SEGMENTS} real segments of {RANGES_PER_SEGMENT:,} ranges, export included",
        f"{ours.seconds:.2f} s",
        f"`nsys recipe nvtx_sum`: {theirs.seconds:.2f} s",
        "faster",
        ours.seconds < theirs.seconds,
    )
    return [row]


def _large_segments(folder: Path) -> list[Row]:
    """As many events as a few minutes of training have. They are copies, to save recording them."""
    report = folder / _record(folder, "large", LARGE_SEGMENT_RANGES)
    command = [
        *REPORT,
        *(shutil.copy(report, folder / f"large-{n}.nsys-rep") for n in range(SEGMENTS)),
    ]
    what = f"`report` on {SEGMENTS} real segments of {LARGE_SEGMENT_RANGES:,} ranges"
    return [_again(folder, what, command, _cost(folder, *command), 10)]


def _record(folder: Path, name: str, ranges: int, rank: int = 0) -> str:
    """Separate recordings are one job only if they are its ranks."""
    options = "--trace=nvtx", *NO_CPU_DATA, f"--output={name}"
    job = sys.executable, "-c", JOB.format(ranges)
    _run(folder, "env", f"RANK={rank}", "nsys", "profile", *options, *job)
    return f"{name}.nsys-rep"


def _best(folder: Path, *commands: list[str | Path]) -> list[Cost]:
    """The fastest run of each. They take turns, so that other load falls on all alike."""
    rounds = [[_cost(folder, *command) for command in commands] for _ in range(REPEATS)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def _cost(folder: Path, *command: str | Path, cached: bool = False) -> Cost:
    if not cached:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    for export in folder.glob("*_pqtdir"):  # a recipe would reuse its last export
        shutil.rmtree(export)
    seconds, kibibytes = _run(folder, sys.executable, "-c", METER, *command).split()
    return Cost(float(seconds), int(kibibytes) * 1024 / 1e6)


def _run(folder: Path, *command: str | Path) -> str:
    environment = os.environ | {"TMPDIR": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout
