"""One kernel has much of the time, for no known reason."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.kernel_classes import is_library_product
from dsw_agent.report.model import Finding
from dsw_agent.report.names import nanoseconds, short_name

LAST_RESORT = True
MIN_SHARE = 0.3
MIN_KERNEL_NAMES = 5  # with fewer, it is no news that one has much of the time
_ADVICE = {
    "memory": "DRAM bandwidth limits it: fuse it with others, or use smaller types.",
    "neither": "Neither DRAM nor the tensor cores limit it: run ncu to see what does.",
    None: "Run ncu to see what limits it.",
}


def find(job: Job) -> Iterator[Finding]:
    labels = {label for track in job.steady.gpus for label in track.labels} - job.explained
    for label in sorted(each for each in labels if each.startswith("compute/")):
        owned = job.work("owned", label)
        for kernel, ns in owned.most_common(1) if label != "compute/graph" else ():
            share = job.share(label) * ns / max(owned.total(), 1)
            if share >= MIN_SHARE and not is_library_product(kernel):
                yield from _of_kernel(job, label, kernel, share, 2 * ns >= owned.total())


def _of_kernel(job: Job, label: str, kernel: str, share: float, alone: bool) -> Iterator[Finding]:
    limit = next((row.limited_by for row in job.report.dram if row.name == kernel), None)
    # A kernel that keeps the tensor cores busy is doing what the GPU is for.
    if limit == "tensor" or (limit != "neither" and len(job.report.kernels) < MIN_KERNEL_NAMES):
        return
    where = job.where(label) if alone else None
    median_ns = next(row.median_ns for row in job.report.kernels if row.name == kernel)
    yield job.finding(
        "kernel",
        "dominant",
        share,
        where,
        f"The kernel {quoted(short_name(kernel))} takes {job.amount(share)}{inside(where)}.",
        f"A launch takes {nanoseconds(median_ns)}.",
        _ADVICE[limit],
    )
