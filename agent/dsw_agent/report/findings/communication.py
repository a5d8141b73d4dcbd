"""The GPUs exchange data while no other kernel runs."""

from collections.abc import Iterator

from dsw_agent.report.answers import waiting
from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.names import short_name


def find(job: Job) -> Iterator[Finding]:
    share = job.share("communication")
    ranks = waiting.of_ranks(job.steady)
    if ranks and ranks.usual - ranks.own >= job.MIN_SHARE:
        share = min(share, ranks.own)  # the rest is waiting for a straggler
    if share < job.MIN_SHARE:
        return
    owned = job.work("owned", "communication")
    ((kernel, _),) = owned.most_common(1)
    where = job.where("communication")
    unseen = "Some of it may be waiting for a slower rank: record all ranks to see that."
    yield job.finding(
        "communication",
        None,
        share,
        where,
        f"Communication takes {job.amount(share)} while no other kernel runs{inside(where)}.",
        f"The largest part is {quoted(short_name(kernel))}.",
        _fix(job, kernel, owned.total() < 0.8 * job.work("total", "communication").total()),
        "" if ranks else unseen,
    )


def _fix(job: Job, kernel: str, overlaps: bool) -> str:
    if "AllReduce" in kernel and "f32" in kernel and job.uses("DistributedDataParallel"):
        return job.fix(
            "Send gradients in 16 bits", "model.register_comm_hook(None, bf16_compress_hook)"
        )
    if overlaps:
        return "Part of it overlaps with compute already: send less, or use fewer, closer GPUs."
    return "Run it while other kernels compute, or send less."
