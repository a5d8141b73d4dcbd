"""The CPU waits for the GPU again and again, and each time the GPU's queue runs empty."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    if not (share := job.idle_share("sync")):
        return
    where = job.where("idle/sync")
    copies = job.work("count", "copy")
    reads, writes = (copies[f"[CUDA memcpy {way}]"] for way in ("Device-to-Host", "Host-to-Device"))
    waits = sum(row.count for row in job.report.cuda_api if "Synchronize" in row.name)
    if 2 * sum(row.count for row in job.report.memory if "Host" in row.name) < waits:
        fix = "Remove the calls that synchronize, or keep one at the end of a step."
    elif reads >= writes:
        fix = job.fix(
            f"It reads results back ({job.times(reads)}). Keep them on the GPU, and read them once",
            "total += loss.detach()",
        ).replace("`.", "`, in place of `.item()` or `.cpu()`.")
    else:
        fix = job.fix(
            f"It waits for copies to the GPU ({job.times(writes)}). Make such data on the GPU, or "
            "copy it without waiting",
            "x.to(device, non_blocking=True)",
        )
    yield job.finding(
        "gpu_idle",
        "sync",
        share,
        where,
        f"{job.the_gpu_is} idle {job.amount(share)} after the CPU waits for it{inside(where)}.",
        fix,
    )
