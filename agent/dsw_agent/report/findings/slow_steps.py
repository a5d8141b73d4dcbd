"""A few steps take far longer than the others."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from dsw_agent.report import range_names
from dsw_agent.report.answers import steps
from dsw_agent.report.answers.slow_steps import SlowSteps
from dsw_agent.report.answers.track import Track
from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Finding
from dsw_agent.report.names import label_in_words, nanoseconds

_LISTED = 5


def find(job: Job) -> Iterator[Finding]:
    if (slow := job.slow) is None or (track := job.steady.lead) is None:
        return
    indexes = np.flatnonzero(slow.cells)
    share = job.slow_share
    places = Counter(steps.place(track, n) for n in indexes.tolist() if track.grew(n) is not None)
    where = places.most_common(1)[0][0] if places else None
    numbers = ", ".join(map(str, track.numbers[indexes[:_LISTED]]))
    numbers += ", ..." * (len(indexes) > _LISTED)
    period = steps.period_of(track, slow.cells)
    subject = f"Step {numbers} takes"
    if len(indexes) > 1:
        which = f"every {period} steps: {numbers}" if period else numbers
        subject = f"{len(indexes)} of {len(track.lengths)} steps ({which}) take"
    yield job.finding(
        "slow_steps",
        None,
        share,
        where,
        f"{subject} {nanoseconds(float(track.lengths[indexes].mean()))}, and a usual step "
        f"{nanoseconds(slow.median_ns)}. That costs {share:.0%} of the time.",
        _what_grew(slow, track, where),
        _fix(job, where),
    )


def _what_grew(slow: SlowSteps, track: Track, where: str | None) -> str:
    parts = [f"in {quoted(where)}"] if where else []
    if not where and any(track.grew(n) == "" for n in np.flatnonzero(slow.cells).tolist()):
        parts = ["in no range"]
    label = max(slow.by_label, key=slow.by_label.__getitem__, default=None)
    if label and 2 * slow.by_label[label] >= slow.excess_ns:
        parts.append(f"({label_in_words(label)})" if parts else f"this: {label_in_words(label)}")
    return f"The extra time is {' '.join(parts)}." if parts else ""


def _fix(job: Job, where: str | None) -> str:
    if where and range_names.SAVING.search(where):
        return job.fix(
            "Save less often, or in the background", "torch.distributed.checkpoint.async_save(...)"
        )
    if where and range_names.is_loading(where):
        return "The loader does not keep up: give it more workers, or let it prefetch more."
    if where:
        return "Run that code less often, or in the background."
    return "Look for what only these steps do, such as a save, a log, an evaluation or a compile."
