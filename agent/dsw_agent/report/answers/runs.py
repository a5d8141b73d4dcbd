"""Are these files one job? Two runs must never be added up."""

import itertools
import shlex

from dsw_agent.errors import UsageError
from dsw_agent.report.answers.recording import Part
from dsw_agent.report.inputs import Inputs, profiler_of
from dsw_agent.report.summary.segment import Role


def refuse_several(parts: list[Part], inputs: Inputs) -> None:
    if (pair := _of_two_runs(parts)) is None:
        return
    old, new = (part.segment.report for part in pair)
    if len(inputs.named) == 2:  # as in `report after before`
        new, old = map(str, inputs.named)
    elif pair[0].path.parent != pair[1].path.parent:
        old, new = (name.rpartition("/")[0] or "." for name in (old, new))
    raise UsageError(
        f"{pair[0].segment.report} and {pair[1].segment.report} come from two different runs, "
        "which cannot be added up. To compare them:\n"
        f"  {shlex.join(['dsw-agent', 'report', new, '--against', old])}"
    )


def _of_two_runs(parts: list[Part]) -> tuple[Part, Part] | None:
    """Ranks are one job whenever they ran, so the test is made among the files of each rank."""
    for one, other in itertools.combinations(parts, 2):
        if profiler_of(one.path) != profiler_of(other.path):
            return one, other
    for rank in {part.rank for part in parts}:
        waiting = [part for part in parts if part.rank in (rank, None)]
        first, reached = waiting[0], [waiting.pop(0)]
        while reached and waiting:
            part = reached.pop()
            related = [_belong_together(part, other) for other in waiting]
            reached += itertools.compress(waiting, related)
            waiting = [other for other, yes in zip(waiting, related, strict=True) if not yes]
        if waiting:
            return first, waiting[0]
    return None


def _belong_together(one: Part, other: Part) -> bool:
    if one.source.run and one.source.run == other.source.run:
        return True
    if one.is_beside(other) and (one.rank is None or one.rank != other.rank):
        return True
    if one.host and other.host and one.host != other.host:
        return False
    sessions = one.summary.session, other.summary.session
    if all(sessions):
        return sessions[0] == sessions[1]
    if one.source.run and other.source.run:
        return False
    # In containers, different runs often have the same process ids.
    pids = set(one.summary.pids), set(other.summary.pids)
    same_process = not all(pids) or bool(pids[0] & pids[1])
    return same_process and one.path.parent == other.path.parent and not _count_twice(one, other)


def _count_twice(one: Part, other: Part) -> bool:
    """Whether both hold the same steps. Other ranges than PyTorch's can be counted anew in each
    epoch, so only those that begin at 0 on a known host tell.
    """

    def numbers(part: Part) -> set[int]:
        found: set[int] = set()
        for timeline in part.summary.timelines:
            own = timeline.numbers[timeline.roles == Role.STEP].tolist()
            if (timeline.step or "").startswith("ProfilerStep") or (part.host and own[:1] == [0]):
                found.update(own)
        return found

    return bool(numbers(one) & numbers(other))
