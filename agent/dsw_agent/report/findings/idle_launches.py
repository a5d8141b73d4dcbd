"""The GPU finishes small kernels faster than the CPU launches them."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside
from dsw_agent.report.model import Finding
from dsw_agent.report.names import nanoseconds


def find(job: Job) -> Iterator[Finding]:
    count = job.work("count", "compute").total()
    if not (share := job.idle_share("launches")) or not count:
        return
    where = job.where("idle/launches")
    mean_ns = job.work("total", "compute").total() / count
    yield job.finding(
        "gpu_idle",
        "launches",
        share,
        where,
        f"{job.the_gpu_is} idle {job.amount(share)} in short gaps between kernels{inside(where)}.",
        f"The kernels ({job.times(count)}) take only {nanoseconds(mean_ns)} on average.",
        _fix(job),
        "The profiler slows each launch, so the job loses less than this without it.",
    )


def _fix(job: Job) -> str:
    if job.uses(r"^\[CUDA graph") or _launches_graphs(job):
        return "It uses CUDA graphs already: put more of a step in them, or use a larger batch."
    if job.is_compiled:
        return job.fix("Launch them as CUDA graphs", 'torch.compile(..., mode="reduce-overhead")')
    return job.fix(
        "Launch them as CUDA graphs",
        'model = torch.compile(model, mode="reduce-overhead")',
    )


def _launches_graphs(job: Job) -> bool:
    """Where the kernels in a graph are recorded, only the calls show that there is one."""
    return not job.report.graphs and job.uses("GraphLaunch")
