"""The job stood still. Stalls on the same line are one finding."""

from collections.abc import Iterator

from dsw_agent.report.findings.job import Job, quoted
from dsw_agent.report.model import Finding, Stall
from dsw_agent.report.names import clock, process_in_words
from dsw_agent.units import format_duration

MOST = 3


def find(job: Job) -> Iterator[Finding]:
    if not (activity := job.report.details.activity):
        return
    by_place: dict[str | None, list[Stall]] = {}
    for stall in job.report.stalls:
        by_place.setdefault(stall.where, []).append(stall)
    groups = sorted(by_place.values(), key=lambda group: -sum(each.seconds for each in group))
    for group in groups[:MOST]:
        longest, seconds = group[0], sum(each.seconds for each in group)
        share = round(min(1.0, seconds / (activity.ended - activity.started)), 4)
        when = f"{format_duration(longest.seconds)} at {clock(longest.started)}"
        opening = f"The job stalled for {when}"
        if len(group) > 1:
            opening = (
                f"The job stalled {len(group)} times, for {format_duration(seconds)} in all. "
                f"The longest was {when}"
            )
        still = ", and was still stalled when the recording ended" * longest.until_the_end
        sentences = f"{opening}{still}.", _who(longest), _fix(longest)
        yield Finding("stall", " ".join(sentences), share, None, longest.where)


def _who(stall: Stall) -> str:
    if stall.where is None or stall.pid is None:
        return f"GPU {', '.join(map(str, stall.idle_gpus))} was idle."
    place, others = quoted(stall.where), [r for r in stall.ranks if r.pid != stall.pid]
    name = process_in_words(stall.pid, stall.rank).capitalize()
    if not others:
        return f"It was in {place}."
    places = {rank.where for rank in others}
    if places == {stall.where}:
        return f"All {len(stall.ranks)} ranks were in {place}."
    if not stall.stands_out:
        return f"{name} was in {place}, and no one rank stands out."
    rest = f"the other{'s were' if len(others) > 1 else ' was'}"
    where = next(iter(places)) if len(places) == 1 else None
    return f"{name} was in {place}, while {rest} {f'in {quoted(where)}' if where else 'elsewhere'}."


def _fix(stall: Stall) -> str:
    if stall.where is None:
        return "Python stacks, which `dsw-agent attach` records, would show where."
    if len(stall.ranks) > 1 and not stall.stands_out and not stall.idle_gpus:
        return "If that line waits for other ranks, look at the job's other hosts and its network."
    return "Look at what that line waits for, or move its work to the background."
