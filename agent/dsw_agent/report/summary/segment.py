"""What is kept of one segment. It grows with the names, durations and steps, not the events.

The time of each GPU is cut into *cells*: one for each step, and a few for the time around them.
Tables with many names are kept for *blocks*, which are a few cells in a row. The differences
between blocks show how much of a change is noise.
"""

from enum import IntEnum

import numpy as np
from msgspec import Struct, field

from dsw_agent.report.model import TITLES, Drawing
from dsw_agent.report.summary.arrays import Integers
from dsw_agent.report.summary.busy import Busy
from dsw_agent.report.summary.dram import Traffic
from dsw_agent.report.summary.tally import Tally

USES = ("compute", "communication", "copy", "idle")  # of a GPU's time, in order of precedence
MAX_BLOCKS = 32
BEFORE, DURING, AFTER = range(3)  # a GPU's activity in the segment


class Role(IntEnum):
    """Of a cell."""

    OPENING = 0  # start-up, if the job began in this segment
    STEP = 1
    NO_LOOP = 2
    OTHER_LOOP = 3  # such as an evaluation after the training
    FRINGE = 4  # a step that the recording has cut, or the job's last few launches


class Blocks(Struct):
    """Each column has a row for each name, and a sum for each block."""

    names: list[str] = []
    columns: dict[str, Integers] = {}


class Timeline(Struct, kw_only=True):
    """One GPU, or one process if the segment has no GPU work."""

    gpu: int | None
    pid: int  # the process that gave it the most work
    step: str | None = None  # the name, if there are steps
    source: str = ""  # of the steps: "ranges", "kernels" or "metrics"
    launches_per_step: float = 0
    only_layers: bool = False  # what repeats is less than a step

    edges: Integers  # of the cells
    roles: Integers
    numbers: Integers  # those that the job gave its steps, or -1
    warm_up: int = 0  # the cells that the job itself calls warm-up
    time: dict[str, Integers] = {}  # by label: see `timeline.labels`
    waiting: Integers | None = None  # of the CPU for the GPU; None without CUDA calls
    grew: dict[int, str] = {}  # for the slowest steps, the path of the range that grew
    drawings: dict[int, Drawing] = {}  # of a typical step and the slowest

    blocks: Integers  # the first cell of each
    # By path: "count", "total", "waiting", and "medians", the median times the count.
    ranges: Blocks = field(default_factory=Blocks)
    # By label and name: "count", "total", "size", and "owned", the time that has this label.
    work: Blocks = field(default_factory=Blocks)
    places: Blocks = field(default_factory=Blocks)  # by label and path: "total"
    idle_calls: Blocks = field(default_factory=Blocks)  # by name: "total"


class Device(Struct):
    """0 is unknown."""

    name: str = ""
    peak_bytes_per_second: int = 0
    multiprocessors: int = 0
    compute_major: int = 0
    bus_id: str = ""


class Gpu(Struct):
    device: Device
    parts_ns: Integers  # the lengths of BEFORE, DURING and AFTER
    busy_ns: Integers = field(default_factory=lambda: np.zeros(3, np.int64))  # by use
    # By metric: for each of the three parts, the sum of value * time, and the time with samples.
    metrics: dict[str, Integers] = {}
    traffic: Traffic | None = None
    busy: Busy | None = None  # only where there are metrics alone
    pid: int | None = None  # of the process that gave it the most work
    # By path: "kernel_ns", "launches", "idle_before", "idle_during", "idle_after", "sampled_ns",
    # and the sum of value * time of each metric.
    ranges: dict[str, Integers] = {}


class Summary(Struct):
    started: float | None = None
    seconds: float | None = None
    origin_ns: int = 0  # the timestamp of the segment's start
    host: str | None = None
    rank: int | None = None
    session: str | None = None  # the same in all segments of one job
    pids: list[int] = []
    began_mid_job: bool = False
    ended_mid_job: bool = False
    warnings: list[str] = []
    unflushed: list[str] = []  # warnings that say nothing if the job continued
    kernels_lost: bool = False  # the job launched some, but the export has none
    has_metrics: bool = False
    ranges_lost: bool = False  # the job used NVTX in a way that this nsys could not record
    tallies: dict[str, Tally] = field(default_factory=lambda: {name: Tally() for name in TITLES})
    bytes_moved: dict[str, int] = {}
    cut_ranges: dict[str, int] = {}
    paths: list[str] = []  # of the ranges: the rows of `Gpu.ranges`
    range_durations: Tally = field(default_factory=Tally)  # by path
    gpus: dict[int, Gpu] = {}
    timelines: list[Timeline] = []
    # For ncu, by kernel and column: the sum of value * duration, and the sum of those durations.
    counters: dict[str, dict[str, tuple[float, int]]] = {}
