"""The GPU waits while the job allocates or frees memory."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.timeline.calls import ALLOCATE


def find(job: Job) -> Iterator[Finding]:
    if not (share := job.idle_share("allocator")):
        return
    where = job.where("idle/allocator")
    calls = (call.name for call in job.report.idle_calls if ALLOCATE.match(call.name))
    call = next(calls, "cudaMalloc")
    yield job.finding(
        "gpu_idle",
        "allocator",
        share,
        where,
        f"{job.the_gpu_is} idle {job.amount(share)} in {quoted(call)} and its like{inside(where)}.",
        _fix(job, call),
    )


def _fix(job: Job, call: str) -> str:
    if "Host" in call:
        return "Allocate pinned buffers once, and use them again."
    if job.uses("cuMem(Map|Create)"):
        return "Use less GPU memory, and do not empty the allocator's cache in the loop."
    return job.fix(
        "Keep memory from step to step, and do not empty the allocator's cache in the loop",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    )
