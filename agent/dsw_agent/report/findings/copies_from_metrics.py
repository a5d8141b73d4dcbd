"""The PCIe bus carries data while no kernel runs."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    if (share := job.share("copy/pcie")) >= job.MIN_SHARE:
        yield job.finding(
            "copies",
            "not_overlapped",
            share,
            None,
            f"Data crosses the PCIe bus while no kernel runs, for {job.amount(share)}.",
            "Copy less, or copy from pinned memory on a second stream while kernels run.",
        )
