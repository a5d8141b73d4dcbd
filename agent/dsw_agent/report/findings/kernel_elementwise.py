"""Many elementwise kernels, each of which reads and writes all of its data."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.range_names import OPTIMIZER, SEPARATOR, name_of

MIN_LAUNCHES = 10  # in a step; fewer leave little to fuse
_LABEL = "compute/elementwise/unfused"


def find(job: Job) -> Iterator[Finding]:
    count = job.work("count", _LABEL).total()
    if (share := job.share(_LABEL)) < job.MIN_KERNELS:
        return
    if (job.count_per_step(count) or count) < MIN_LAUNCHES:
        return
    job.explained.add(_LABEL)
    where = job.where(_LABEL)
    places = job.places(_LABEL)
    own = [path for path in places if OPTIMIZER.search(name_of(path))]
    optimizer = max(own, key=lambda path: (places[path], -path.count(SEPARATOR)), default=None)
    if optimizer and places[optimizer] >= 1 / 3:
        where = name_of(optimizer)
        fix = job.fix(
            f"The optimizer launches {places[optimizer]:.0%} of that, in {quoted(where)}. "
            "Use a fused one",
            "torch.optim.AdamW(..., fused=True)",
        )
    elif job.is_compiled:
        fix = job.fix(
            "These lie outside the compiled code. Find out why", "TORCH_LOGS=graph_breaks"
        )
    else:
        fix = job.fix("Fuse them with a compiler", "model = torch.compile(model)")
    yield job.finding(
        "kernel",
        "elementwise",
        share,
        where,
        f"Unfused elementwise kernels ({job.times(count)}) take {job.amount(share)}.",
        fix if optimizer or not where else f"They are mainly in {quoted(where)}. {fix}",
    )
