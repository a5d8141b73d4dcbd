"""Unified memory moves between the host and the GPU."""

from collections.abc import Iterator

from dsw_agent.report.findings import copies
from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    fix = "Move it ahead of time with `cudaMemPrefetchAsync`, on a second stream."
    if job.uses("MemPrefetch"):
        fix = "The job prefetches already: keep the data on the GPU, and touch it less on the CPU."
    return copies.of_kind(job, "unified", "Migrations of unified memory", lambda _: fix)
