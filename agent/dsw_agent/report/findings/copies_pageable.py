"""Copies from or to pageable memory, which are slow and block the CPU."""

from collections.abc import Iterator

from dsw_agent.report.findings import copies
from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    def fix(direction: str) -> str:
        if direction.startswith("Host"):
            return job.fix("Copy from pinned memory", "DataLoader(..., pin_memory=True)")
        return job.fix(
            "Copy less, or into pinned memory", "torch.empty(..., pin_memory=True).copy_(result)"
        )

    return copies.of_kind(job, "pageable", "Copies with pageable memory", fix)
