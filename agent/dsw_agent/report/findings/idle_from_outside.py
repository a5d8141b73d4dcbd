"""The GPU is idle, and only its metrics or NVML show that. Python stacks tell where."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Finding, Line

_IN_USE_PERCENT = 1
_FIXES = {
    "input": "Give the loader more workers, or make each sample cheaper to read and decode.",
    "cpu": "Make that code faster, or run it in the background.",
}


def find(job: Job) -> Iterator[Finding]:
    if job.steady.gpus:
        yield from _from_metrics(job)
    else:
        yield from _from_nvml(job)


def what_was_seen(job: Job) -> str:
    """In place of findings, for a run without GPU metrics."""
    line, share = _top_line(job, by_idle_time=False)
    python = f"Python spends {share:.0%} of its time in {_place(line)}. " if line else ""
    if any(gpu.mean_percent is not None for gpu in job.report.utilization):
        return f"None. NVML shows little idle time, and the job did not stall. {python}".strip()
    return f"{python}The job did not stall. Whether its GPU waits for Python was not seen."


def _from_metrics(job: Job) -> Iterator[Finding]:
    if job.share("idle") < job.MIN_IDLE:
        return
    # A GPU that was idle from the start has no stall, which takes one that was working.
    long = job.share("idle/long", *["idle/stall"] * (not job.report.stalls))
    if long >= job.MIN_SHARE:
        line, share = _top_line(job, by_idle_time=True)
        cause = "input" if line and line.in_loader else "cpu"
        evidence = "To see which Python line runs meanwhile, use `dsw-agent attach`."
        if line:
            evidence = f"{share:.0%} of all idle time is in {_place(line)}. {_FIXES[cause]}"
        elif job.report.profiler == "attach":
            evidence = "Too few Python stacks were taken meanwhile to say on which line."
        opening = f"{job.the_gpu_is} idle {job.amount(long)}, in gaps of a millisecond or more."
        yield job.finding("gpu_idle", cause, long, line.where if line else None, opening, evidence)
    if (short := job.share("idle/short")) >= job.MIN_SHARE:
        yield job.finding(
            "gpu_idle",
            "launches",
            short,
            None,
            f"{job.the_gpu_is} idle {job.amount(short)} in short gaps between kernels.",
            "The CPU probably cannot launch them fast enough: use a larger batch, or CUDA graphs.",
        )


def _from_nvml(job: Job) -> Iterator[Finding]:
    """NVML's means are too coarse to tell which line runs in the gaps."""
    report = job.report
    means = [gpu.mean_percent for gpu in report.utilization if gpu.mean_percent is not None]
    if not means or not (activity := report.details.activity):
        return
    in_use = [mean for mean in means if mean >= _IN_USE_PERCENT] or means
    stalled = sum(s.seconds * min(1, len(s.idle_gpus) / len(in_use)) for s in report.stalls)
    share = 1 - fmean(in_use) / 100 - stalled / (activity.ended - activity.started)
    if share < job.MIN_IDLE:
        return
    line, line_share = _top_line(job, by_idle_time=False)
    is_input = bool(line and line.in_loader and line_share >= share / 2)
    yield job.finding(
        "gpu_idle",
        "input" if is_input else None,
        share,
        line.where if line and is_input else None,
        f"NVML shows no kernel on the GPU{'s' * (len(in_use) > 1)} for {share:.0%} of the time"
        f"{', apart from stalls' * bool(stalled)}.",
        f"Python spends {line_share:.0%} of its time in {_place(line)}." if line else "",
        _FIXES["input"] if is_input else "GPU metrics would show which line runs in the gaps.",
    )


def _top_line(job: Job, by_idle_time: bool) -> tuple[Line | None, float]:
    """With its mean share among the ranks. Stalls have a finding of their own, so they lose."""
    shares = {
        (line.pid, line.where): (line, share)
        for line in job.report.stacks
        if not line.helper and (share := line.idle_share if by_idle_time else line.share)
    }
    totals: dict[str, float] = defaultdict(float)
    for line, share in shares.values():
        totals[line.where] += share
    if not totals:
        return None, 0
    count, stalled = len({pid for pid, _ in shares}), _stalled_shares(job, by_idle_time)
    place = max(totals, key=lambda where: totals[where] / count - stalled[where])
    line = next(line for line, _ in shares.values() if line.where == place)
    return line, totals[place] / count


def _stalled_shares(job: Job, of_idle_time: bool) -> dict[str | None, float]:
    """By line, the part of the ranks' time, or of the GPUs' idle time, that lies in stalls."""
    report, shares = job.report, defaultdict[str | None, float](float)
    whole = report.details.activity
    spans = [(whole.started, whole.ended)] if whole else []
    total = sum(until - since for since, until in spans)
    if of_idle_time:
        spans = [(s.started, s.ended) for s in report.segments if s.started and s.ended]
        total = fmean(gpu.idle_ns for gpu in report.gpus) / 1e9
    for stall in report.stalls:
        ended = stall.started + stall.seconds
        seconds = sum(max(0, min(ended, b) - max(stall.started, a)) for a, b in spans)
        for rank in stall.ranks:
            counts = not of_idle_time or rank.gpu_idle is not False
            shares[rank.where] += counts * seconds / max(total, 1e-9) / len(stall.ranks)
    return shares


def _place(line: Line) -> str:
    return quoted(line.where) + (f", which calls {quoted(line.calls)}" if line.calls else "")
