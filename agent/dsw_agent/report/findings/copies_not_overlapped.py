"""Copies between the host and the GPU that could run beside kernels, but do not."""

from collections.abc import Iterator

from dsw_agent.report.findings import copies
from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    label = "copy/not_overlapped"

    def fix(_: str) -> str:
        copying_ns = job.work("total", label).total()
        if copying_ns > job.steady.time("compute"):
            return (
                "There is too little compute to hide them: keep the data on the GPU, or send less."
            )
        if job.work("owned", label).total() < 0.9 * copying_ns or job.uses(r"dali::|DALI"):
            return "The job overlaps copies already: start them earlier, or send a smaller type."
        return job.fix(
            "Copy on a second stream, while the kernels of the step before run",
            "with torch.cuda.stream(side): x = x.to(device, non_blocking=True)",
        )

    return copies.of_kind(job, "not_overlapped", "Copies between the host and the GPU", fix)
