"""The finished report. `--json` prints all of it but `details`, so fields are only ever added."""

from collections.abc import Callable

from msgspec import UNSET, Struct, UnsetType, field, json, structs

METRICS = ("sm_active_percent", "tensor_active_percent", "dram_read_percent", "dram_write_percent")
SM, TENSOR, READ, WRITE = METRICS
DRAM_METRICS = (READ, WRITE)
# These stand in for the kernels and copies of a recording that has only metrics.
BUSY, PCIE = "busy_percent", ("pcie_in_percent", "pcie_out_percent")
MIN_STEADY_LAUNCHES = 20  # with fewer, start-up cannot be separated from the rest
_UNTRACED_POINTS = 25


class Timing(Struct):
    name: str
    count: int
    total_ns: int
    mean_ns: float
    median_ns: float
    min_ns: int
    max_ns: int
    stddev_ns: float


class Transfer(Timing):
    bytes: int


class CountedKernel(Timing):
    """A kernel as ncu measured it. A value is None if ncu did not collect its metric."""

    dram_percent: float | None
    dram_bytes_per_second: float | None
    dram_read_bytes_per_second: float | None
    dram_write_bytes_per_second: float | None


class Bandwidth(Struct):
    name: str
    gpu: int
    count: int
    total_ns: int
    launches_sampled: int
    concurrent_share: float
    sampled_read_percent: float | None
    sampled_write_percent: float | None
    fitted_read_percent: float | None
    fitted_write_percent: float | None
    fitted_read_bytes_per_second: int | None
    fitted_write_bytes_per_second: int | None
    fit_reliable: bool
    fit_problem: str | None
    peak_bytes_per_second: int | None
    fitted_sm_percent: float | None  # these three are None unless they are reliable
    fitted_tensor_percent: float | None
    limited_by: str | None


class Drift(Struct):
    name: str
    first_median_ns: float
    last_median_ns: float
    change_percent: float
    segment_medians_ns: list[float | None]  # one for each segment that was read


class RangeDrift(Drift):
    path: list[str]


class IdleDrift(Struct):
    gpu: int
    first_percent: float
    last_percent: float


class Finding(Struct):
    kind: str
    message: str
    share: float  # of the steady state: the most that the fix can save
    cause: str | None = None
    where: str | None = None  # a range, an operator or a line of Python
    ns_per_step: int | None = None


class KernelClass(Struct):
    name: str
    precision: str | None
    count: int  # these two are of the whole recording, as in `kernels`
    total_ns: int
    share: float  # of the steady state, where each moment counts once


class GpuTime(Struct):
    span_ns: int
    compute_ns: int
    communication_ns: int
    copy_ns: int
    idle_ns: int


class Gpu(Struct):
    gpu: int
    name: str
    span_ns: int
    compute_ns: int
    communication_ns: int
    copy_ns: int
    idle_ns: int
    metrics: dict[str, float]
    steady: GpuTime  # without start-up and warm-up
    host: str | None = None
    rank: int | None = None


class IdleCall(Struct):
    name: str
    idle_ns: int  # in the steady state


class Range(Struct):
    path: list[str]
    name: str
    count: int
    total_ns: int
    median_ns: float
    kernel_ns: int
    launches: int
    idle_ns: int
    metrics: dict[str, float]


class ProcessSteps(Struct):
    pid: int
    count: int
    median_ns: float
    p95_ns: float
    mean_ns: float
    host: str | None
    rank: int | None


class SlowStep(Struct):
    number: int
    started: float | None
    duration_ns: int
    where: str | None  # the range that grew


class StepPoint(Struct):
    """A few steps in a row, in the steady state."""

    segment: int  # its place among the segments that were read, from 0
    seconds: float  # since the segment began
    median_ns: float
    mean_ns: float


class Steps(Struct):
    """Every time is from a step's start to the next one's, in the steady state."""

    name: str
    source: str  # "ranges", "kernels" or "metrics"
    count: int
    mean_ns: float
    median_ns: float
    p95_ns: float
    max_ns: int
    slowest: list[SlowStep]
    left_out: list[str]  # such as start-up and other loops
    segment_medians_ns: list[float | None]
    segment_p95s_ns: list[float | None]
    processes: list[ProcessSteps]
    over_time: list[StepPoint]


class TopKernel(Struct):
    name: str
    share: float  # of the GPUs' time in the steady state
    limited_by: str | None
    ncu_command: str  # it ends in `JOB`


class Change(Struct):
    name: str
    before_ns: float  # 0 if it is new
    after_ns: float
    change_percent: float | None
    significant: bool


class RangeChange(Change):
    path: list[str]
    waiting_before_ns: float  # the part in which the CPU waited for the GPU
    waiting_after_ns: float


class GpuChange(Change):
    gpu: int


class Comparison(Struct):
    against: list[str]  # the old reports
    per: str  # "step" or "call"; without steps, a GPU's times are per second
    steps: Change | None
    gpus: list[GpuChange]
    ranges: list[RangeChange]
    kernels: list[Change]
    span: Change | None  # the lengths of two whole jobs with no steps
    conclusive: bool  # there are enough steps to tell a change from noise
    time: list[Change]  # by kernel class, kind of copy and cause of idleness; it adds up to a step
    waiting: Change | None  # of the CPU for the GPU
    findings_gone: list[Finding]
    findings_new: list[Finding]


class Run(Struct):
    """What a manifest says, but never the job's command: reports are shared."""

    folder: str
    state: str
    exit_code: int | None
    note: str
    host: str | None
    gpus: list[str]
    profiler_version: str | None


class Segment(Struct):
    report: str
    started: float | None = None
    ended: float | None = None
    problem: str | None = None  # why it was left out
    note: str = ""


class Coverage(Struct):
    started: float
    ended: float
    recorded_seconds: float
    share: float


class Piece(Struct, array_like=True):
    """Of a drawing: one event, or several narrow ones."""

    start_ns: int
    end_ns: int
    busy_ns: int
    count: int
    kind: str  # "range", a kernel's class, "copy", or "idle-" and a cause
    name: str


class Lane(Struct):
    title: str
    pieces: list[Piece]


class Drawing(Struct):
    """One real step."""

    duration_ns: int
    lanes: list[Lane]
    number: int = 0


class Line(Struct):
    """A line of Python in one process: the innermost of the user's own, if the stack has one."""

    pid: int
    rank: int | None
    function: str
    file: str
    line: int
    share: float  # of the process's time
    idle_share: float | None  # of its GPU's idle time, while there were metrics
    calls: str | None  # the library's function that it is usually in
    own: bool
    in_loader: bool
    helper: bool  # the process is a loader's worker, a launcher or the like

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line} {self.function}"


class StalledRank(Struct):
    pid: int
    rank: int | None
    gpu_idle: bool | None  # None if its GPU is unknown
    stood_still: bool = False  # on one line
    where: str | None = None
    stack: list[str] = []


class Stall(Struct):
    """`gpu` to `where` are of the rank that stands out, or else of any that stood still."""

    started: float
    seconds: float
    gpu: int | None
    pid: int | None
    rank: int | None
    stack: list[str]  # from the outside in
    where: str | None
    idle_gpus: list[int]
    stands_out: bool
    until_the_end: bool
    ranks: list[StalledRank]


class Utilization(Struct):
    """From NVML, over the whole run."""

    gpu: int
    name: str
    mean_percent: float | None
    peak_memory_bytes: float | None
    mean_power_watts: float | None


class Activity(Struct):
    started: float
    ended: float
    percent: dict[int, list[int | None]]  # by GPU, how busy it was in equal parts of that time


class Flame(Struct):
    name: str
    share: float
    own: bool
    calls: list["Flame"] = []


class Details(Struct):
    """For the page and for CSV, and too long for the JSON."""

    steps: Callable[[], list[list[object]]] = list  # as `STEP_COLUMNS`
    typical_step: Drawing | None = None
    slowest_step: Drawing | None = None
    old_typical_step: Drawing | None = None
    kernel_shares: dict[str, float] = {}  # of the steady state; ncu has none
    activity: Activity | None = None
    flames: list[Flame] = []


class Report(Struct, kw_only=True):
    format: int = 1
    profiler: str
    findings: list[Finding]
    # Each says why there are none, if there are none.
    no_findings: str | None = None
    no_steps: str | None = None
    no_ranges: str | None = None
    warnings: list[str]
    runs: list[Run]
    coverage: Coverage | None
    segments: list[Segment]
    gpus: list[Gpu]
    idle_calls: list[IdleCall]
    steps: Steps | None
    ranges: list[Range]
    top_kernel: TopKernel | None
    kernel_classes: list[KernelClass]
    kernels: list[Timing]
    graphs: list[Timing]
    cuda_api: list[Timing]
    memory: list[Transfer]
    nvtx: list[Timing]
    osrt: list[Timing]
    dram: list[Bandwidth]
    drift: list[Drift] | None  # None if there is no first and last to compare
    range_drift: list[RangeDrift] | None
    idle_drift: list[IdleDrift] | None
    stacks: list[Line] = []
    stalls: list[Stall] = []
    utilization: list[Utilization] = []
    comparison: Comparison | UnsetType = UNSET
    details: Details = field(default_factory=Details)

    def as_json(self) -> bytes:
        fields = structs.asdict(self).items()
        shown = {name: value for name, value in fields if name != "details" and value is not UNSET}
        return json.format(json.encode(shown)) + b"\n"


def has_untraced_work(gpu: Gpu) -> bool:
    """Whether its SMs were active for far longer than the traced kernels ran."""
    traced = 100 * (1 - gpu.idle_ns / gpu.span_ns) if gpu.span_ns else 100
    return gpu.metrics.get(SM, 0) > traced + _UNTRACED_POINTS


def work_repeats(report: Report) -> bool:
    """Without steps and with little GPU work, all that was recorded can be start-up."""
    pieces = sum(
        row.count for rows in (report.kernels, report.graphs, report.memory) for row in rows
    )
    return report.steps is not None or pieces >= MIN_STEADY_LAUNCHES


TITLES = {
    "kernels": "Kernels",
    "graphs": "Graph launches",
    "memory": "Copies and memsets",
    "cuda_api": "CUDA API",
    "nvtx": "NVTX ranges",
    "osrt": "OS runtime",
}
TABLES = (
    *("findings", "steps", "comparison", "gpus", "kernel_classes", "ranges"),
    *(*TITLES, "dram", "drift", "range_drift", "segments", "stacks", "stalls"),
)
STEP_COLUMNS = (
    *("number", "segment", "started", "duration_ns"),
    *("compute_ns", "communication_ns", "copy_ns", "idle_ns"),
)
JOB = "YOUR_COMMAND"
