"""Copies and memsets within the GPUs."""

from collections.abc import Iterator

from dsw_agent.report.findings import copies
from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    def fix(direction: str) -> str:
        if direction == "memset":
            return "Do not clear memory that is then overwritten."
        if direction.startswith("Peer"):
            return "Keep the data on one GPU, or copy it on a second stream while kernels run."
        return job.fix("Work in place, and do not clone data", "torch.add(a, b, out=a)")

    return copies.of_kind(job, "on_device", "Copies and memsets on the GPU", fix)
