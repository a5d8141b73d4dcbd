"""The job gets slower as it runs. Other findings may count the same time."""

from collections.abc import Iterator

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.answers import drift
from dsw_agent.report.answers.noise import is_significant
from dsw_agent.report.answers.track import Track
from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Drift, Finding
from dsw_agent.report.names import nanoseconds, short_name
from dsw_agent.report.range_names import SEPARATOR

MIN_SHARE = 0.05

Explanation = tuple[float, str | None, str, str]  # its share, place, evidence and advice


def find(job: Job) -> Iterator[Finding]:
    if (track := job.steady.main) is None or (ends := drift.ends(track)) is None:
        return
    # The best explanation comes first: a range, a kernel, or only more idle time.
    found = [*_ranges(job, track, ends), *_kernels(job, track, ends), *_idle_time(job)]
    least, share, opening = MIN_SHARE, None, "The job is getting slower:"
    if job.steady.lead:  # a part can grow while another shrinks, and the job is no slower
        if (step := _step(track, ends)) is None:
            return
        share = 1 - step[0] / step[1]
        least, opening = share / 3, f"{opening} a step {_grew(*step)},"
    unknown = (0.0, None, "", "Add NVTX ranges to a step to see which part grows.")
    part, where, evidence, advice = next((each for each in found if each[0] >= least), unknown)
    if share is None:
        share, opening, evidence = part, f"{opening} {evidence},", ""
    if share >= MIN_SHARE:
        cost = f"which costs {min(share, 1):.0%} of the time."
        yield job.finding(
            "slowdown",
            None,
            share,
            where,
            opening,
            cost,
            evidence and f"In it, {evidence}.",
            advice,
        )


def _step(track: Track, ends: drift.Ends) -> tuple[float, float] | None:
    """The median of the blocks' means at both ends, which one slow step does not move."""
    counts = track.by_block(np.ones_like(track.lengths))
    if not ends.have_enough(counts):
        return None
    old, new = ends.ratios(track.by_block(track.lengths), counts)
    first, last = float(np.median(old)), float(np.median(new))
    return (first, last) if last > first and is_significant(first, last, old, new) else None


def _ranges(job: Job, track: Track, ends: drift.Ends) -> Iterator[Explanation]:
    grown = {
        SEPARATOR.join(r.path): r for r in job.report.range_drift or [] if r.change_percent > 0
    }
    shares = {}
    for path, row in grown.items():
        sums = track.ranges[path]
        waited = (float(np.median(end)) for end in ends.ratios(sums["waiting"], sums["count"]))
        # A range that only waits longer for the GPU is not what grew.
        growth = row.last_median_ns - row.first_median_ns + next(waited) - next(waited)
        if not (path == track.step and range_names.is_clearly_a_step(path)):
            shares[path] = drift.growth_share(track, ends, sums, growth)
    if inner := range_names.innermost(shares, max(shares.values(), default=0) / 2):
        name = range_names.name_of(inner)
        advice = f"Look in {quoted(name)} for work that grows as the job runs."
        yield shares[inner], name, f"{quoted(name)} {_growth(grown[inner])}", advice


def _kernels(job: Job, track: Track, ends: drift.Ends) -> Iterator[Explanation]:
    found = []
    for name, row in track.kernels.items():
        if ends.have_enough(row["count"]):
            old, new = ends.ratios(row["total"], row["count"])
            first, last = float(old.mean()), float(new.mean())
            share = drift.growth_share(track, ends, row, last - first)
            if share >= MIN_SHARE / 3 and is_significant(first, last, old, new):
                found.append((share, f"the kernel {quoted(short_name(name))} {_grew(first, last)}"))
    if found:
        advice = "Check the size of its input, and the GPU's clock."
        yield sum(share for share, _ in found), None, max(found)[1], advice


def _idle_time(job: Job) -> Iterator[Explanation]:
    for idle in job.report.idle_drift or []:
        yield (
            (idle.last_percent - idle.first_percent) / 100,
            None,
            f"the idle time of GPU {idle.gpu} grew from {idle.first_percent:.0f}% to "
            f"{idle.last_percent:.0f}%",
            "Add NVTX ranges to a step to see which part grows.",
        )


def _growth(row: Drift) -> str:
    return _grew(row.first_median_ns, row.last_median_ns)


def _grew(first: float, last: float) -> str:
    return f"grew from {nanoseconds(first)} to {nanoseconds(last)}"
