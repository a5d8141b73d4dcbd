"""Do the ranks wait for one of them? They all have the same period, so the slow one waits least."""

from statistics import median
from typing import NamedTuple

from dsw_agent.report import range_names
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.answers.track import Track


class Waiting(NamedTuple):
    """Shares of the time, in communication with no kernel beside it."""

    slow: Track
    own: float
    usual: float  # of the others


def of_ranks(steady: SteadyState) -> Waiting | None:
    shares = [(share, track) for track in steady.tracks if (share := _share(track))]
    if len(shares) < 2:
        return None
    (own, slow), *others = sorted(shares, key=lambda pair: pair[0])
    return Waiting(slow, own, median(share for share, _ in others))


def _share(track: Track) -> float:
    span_ns = max(int(track.lengths.sum()), 1)
    if track.labels:
        communicates = any(key.startswith("communication") for key in track.work)
        return max(int(track.time("communication").sum()), communicates) / span_ns
    # With no GPU work, the ranges of the collectives show it.
    waits = (row for path, row in track.ranges.items() if is_waiting(range_names.name_of(path)))
    return max((int(row["total"].sum()) for row in waits), default=0) / span_ns


def is_waiting(name: str) -> bool:
    return range_names.COLLECTIVE.search(name) is not None
