"""cuDNN converts tensors from NCHW to NHWC and back, around its convolutions."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside
from dsw_agent.report.model import Finding

_LABEL = "compute/layout"


def find(job: Job) -> Iterator[Finding]:
    if (share := job.share(_LABEL)) < job.MIN_KERNELS:
        return
    job.explained.add(_LABEL)
    where = job.where(_LABEL)
    layout = (
        "channels_last_3d" if job.uses(r"(?i)conv\w*3d|5d_kernel|convolveNd") else "channels_last"
    )
    yield job.finding(
        "kernel",
        "layout",
        share,
        where,
        f"Conversions between NCHW and NHWC take {job.amount(share)}{inside(where)}.",
        job.fix(
            "Keep the model and its input with the channels last",
            f"model.to(memory_format=torch.{layout})",
        ),
    )
