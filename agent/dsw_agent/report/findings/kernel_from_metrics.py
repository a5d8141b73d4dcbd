"""What holds the GPU's work back, as far as its metrics show that without the kernels."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job
from dsw_agent.report.model import TENSOR, Finding

# Healthy training has some of each kind, so one must have half of the time with kernels.
MIN_SHARE_OF_WORK = 0.5
UNUSED_TENSOR_PERCENT = 0.5
_PROFILE = "`dsw-agent profile` names the kernels."


def find(job: Job) -> Iterator[Finding]:
    # Ranks that hang in NCCL keep a few SMs busy, which is no fault of a kernel.
    if any(stall.until_the_end for stall in job.report.stalls):
        return
    least = max(job.MIN_KERNELS, MIN_SHARE_OF_WORK * job.share("compute"))
    if (share := job.share("compute/memory")) >= least:
        yield job.finding(
            "kernel",
            "memory",
            share,
            None,
            f"DRAM bandwidth limits the GPU for {job.amount(share)}.",
            f"Fuse kernels, use smaller types, or use a larger batch. {_PROFILE}",
        )
    if (share := job.share("compute/few_sms")) >= least:
        ranks = {line.pid for line in job.report.stacks if line.rank is not None}
        yield job.finding(
            "kernel",
            "occupancy",
            share,
            None,
            f"Kernels run on less than half of the SMs for {job.amount(share)}.",
            "They are too small for this GPU, or they wait for other GPUs in NCCL."
            if ranks or len(job.steady.gpus) > 1
            else "They are too small for this GPU: use a larger batch.",
            _PROFILE,
        )
    tensor = [gpu.metrics.get(TENSOR, 100) for gpu in job.report.gpus]
    if (share := job.share("compute/unknown")) >= least and max(tensor) < UNUSED_TENSOR_PERCENT:
        yield job.finding(
            "kernel",
            "precision",
            share,
            None,
            f"The tensor cores are not used, and other arithmetic takes {job.amount(share)}.",
            "If that is matrix products or convolutions in 32 bits, use bf16 or TF32.",
            _PROFILE,
        )
