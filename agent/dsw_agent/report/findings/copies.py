"""What the findings about copies share. Each is time in which a copy runs and no kernel does."""

from collections.abc import Callable, Iterator

from dsw_agent.report.findings.job import Job, inside
from dsw_agent.report.model import Finding
from dsw_agent.units import format_size


def of_kind(job: Job, cause: str, subject: str, fix: Callable[[str], str]) -> Iterator[Finding]:
    """`fix` gets the direction with the most time, such as "Host-to-Device"."""
    label = f"copy/{cause}"
    if (share := job.share(label)) < job.MIN_SHARE:
        return
    ((name, _),) = job.work("owned", label).most_common(1)
    direction = name.strip("[]").removeprefix("CUDA ").removeprefix("memcpy ")
    size, ns = job.work("size", label)[name], job.work("total", label)[name]
    per_step = job.count_per_step(size)
    amount = format_size(size) if per_step is None else f"{format_size(per_step)} a step"
    where = job.where(label)
    yield job.finding(
        "copies",
        cause,
        share,
        where,
        f"{subject} take {job.amount(share)} while no kernel runs{inside(where)}.",
        f"Most are {direction}: {amount} at {format_size(size * 1e9 / max(ns, 1))}/s.",
        fix(direction),
    )
