"""The GPU waits for the next batch."""

from collections.abc import Iterator

import numpy as np

from dsw_agent.report.findings.job import Job, inside
from dsw_agent.report.model import Finding


def find(job: Job) -> Iterator[Finding]:
    if not (share := job.idle_share("input")):
        return
    where = job.where("idle/input")
    place = inside(where, "in") or ", before a step's work begins"
    yield job.finding(
        "gpu_idle",
        "input",
        share,
        where,
        f"{job.the_gpu_is} idle {job.amount(share)}, waiting for the next batch{place}.",
        _how_often(job),
        _fix(job),
    )


def _how_often(job: Job) -> str:
    if (lead := job.steady.lead) is None:
        return ""
    totals = np.cumsum(np.sort(lead.time("idle/input"))[::-1])
    count = 1 + int(np.searchsorted(totals, 0.9 * totals[-1]))
    return f"Nearly all of it is in {count} of {len(totals)} steps." * (count < 0.6 * len(totals))


def _fix(job: Job) -> str:
    if job.uses(r"dali::|DALI"):
        return "DALI does not keep up: raise the pipeline's `num_threads`, or give it less to do."
    if job.uses("_MultiProcessingDataLoaderIter"):
        return (
            "The loader has workers, but they do not keep up: raise its `num_workers`, "
            "or make each sample cheaper to read and decode."
        )
    if job.uses("_SingleProcessDataLoaderIter"):
        return job.fix("The loader has no workers. Give it some", "DataLoader(..., num_workers=8)")
    return job.fix(
        "Prepare batches in the background, with more workers than now",
        "DataLoader(..., num_workers=N)",
    )
