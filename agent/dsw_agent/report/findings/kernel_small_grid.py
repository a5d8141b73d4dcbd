"""A long kernel has too few blocks to fill the GPU, and runs alone."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.names import nanoseconds, short_name
from dsw_agent.report.timeline.labels import SMALL_GRID

_LABEL = f"compute/{SMALL_GRID}"


def find(job: Job) -> Iterator[Finding]:
    if (share := job.share(_LABEL)) < job.MIN_KERNELS:
        return
    job.explained.add(_LABEL)
    ((kernel, _),) = job.work("owned", _LABEL).most_common(1)
    count, blocks, ns = (job.work(column, _LABEL)[kernel] for column in ("count", "size", "total"))
    gpus = (gpu for part in job.steady.parts for gpu in part.summary.gpus.values())
    multiprocessors = max(gpu.device.multiprocessors for gpu in gpus)
    where = job.where(_LABEL)
    yield job.finding(
        "kernel",
        "small_grid",
        share,
        where,
        f"Kernels with too few blocks to fill the GPU take {job.amount(share)}{inside(where)}.",
        f"{quoted(short_name(kernel))} runs for {nanoseconds(ns / max(count, 1))} with a grid of "
        f"{blocks / max(count, 1):.0f}, and the GPU has {multiprocessors} SMs.",
        "Split its work into more blocks, or give it a larger batch.",
    )
