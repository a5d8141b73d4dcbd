"""Products in 32 bits, on a GPU whose tensor cores are far faster in 16."""

import re
from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, inside, quoted
from dsw_agent.report.kernel_classes import PRODUCTS, WIDE
from dsw_agent.report.model import Finding
from dsw_agent.report.names import short_name

_WORDS = {"matmul": "matrix products", "convolution": "convolutions", "attention": "attention"}
_VOLTA, _AMPERE = 7, 8  # the first with tensor cores, and the first with TF32 and bfloat16
# For a recording that does not say what its GPU can do.
_GENERATION_IN_NAMES = {
    _AMPERE: r"ampere|hopper|nvjet|sm(8|9|1\d)\d|cutlass_80|tf32|\b[AHB]\d00\b|RTX [345]0",
    _VOLTA: r"volta|turing|sm7\d|cutlass_7\d|V100|\bT4\b",
}


def find(job: Job) -> Iterator[Finding]:
    labels = [f"compute/{name}/{precision}" for name in PRODUCTS for precision in WIDE]
    if (share := job.share(*labels)) < job.MIN_KERNELS or (generation := _generation(job)) < _VOLTA:
        return
    job.explained.update(labels)
    shares = {name: job.share(*(f"compute/{name}/{each}" for each in WIDE)) for name in PRODUCTS}
    ranked = sorted(shares, key=lambda name: -shares[name])
    subject = " and ".join(_WORDS[name] for name in ranked if shares[name] >= share / 20)
    verb = "takes" if subject == "attention" else "take"
    ((kernel, _),) = job.work("owned", *labels).most_common(1)
    where = job.where(*labels)
    narrow = "bfloat16" if generation >= _AMPERE else "float16"
    line = f'with torch.autocast("cuda", dtype=torch.{narrow}):'
    if job.share(*(f"compute/{name}" for name in PRODUCTS)) - share >= share / 4:
        fix = "Other products use 16 bits or less already: find out why these do not."
    else:
        fix = job.fix(f"Use mixed precision with {narrow}, and check your accuracy", line)
    yield job.finding(
        "kernel",
        "precision",
        share,
        where,
        f"32-bit {subject} {verb} {job.amount(share)}{inside(where)}.",
        f"The largest is {quoted(short_name(kernel))}.",
        fix,
    )


def _generation(job: Job) -> int:
    devices = [gpu.device for part in job.steady.parts for gpu in part.summary.gpus.values()]
    if any(re.search(r"GTX 16|\bT\d{3,4}\b|\bMX", device.name) for device in devices):
        return 0  # Turing without tensor cores
    if known := [device.compute_major for device in devices if device.compute_major]:
        return min(known)
    names = " ".join(device.name for device in devices)
    patterns = _GENERATION_IN_NAMES.items()
    return next((n for n, each in patterns if re.search(each, names) or job.uses(each)), 0)
