"""The page's pictures of a job seen from outside. Positions are in percent of the width."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from dsw_agent.report.model import Activity, Flame, Stall
from dsw_agent.report.names import clock
from dsw_agent.units import format_duration

_MOST_MARKS = 300
_DEEPEST = 120
_ROOM_FOR_TEXT = 2.5


class Box(NamedTuple):
    left: float
    width: float
    kind: str
    text: str
    tip: str


def areas(percent: list[int | None]) -> list[str]:
    """The points of a polygon for each stretch with values, in a box of 100 by 100."""
    found, width = [], 100 / len(percent)
    for has_values, group in groupby(enumerate(percent), lambda point: point[1] is not None):
        if has_values:
            points = list(group)
            tops = [
                f"{(n + side) * width:.1f},{100 - (v or 0)}" for n, v in points for side in (0, 1)
            ]
            left, right = points[0][0] * width, (points[-1][0] + 1) * width
            found.append(" ".join([f"{left:.1f},100", *tops, f"{right:.1f},100"]))
    return found


def marks(activity: Activity, stalls: list[Stall]) -> list[Box]:
    scale = 100 / (activity.ended - activity.started)
    return [
        Box(
            round(max(0, stall.started - activity.started) * scale, 3),
            round(stall.seconds * scale, 3),
            "stall",
            "",
            f"{format_duration(stall.seconds)} at {clock(stall.started)}: {stall.where or 'idle'}",
        )
        for stall in stalls[:_MOST_MARKS]
    ]


def flame_rows(root: Flame) -> Iterator[list[Box]]:
    """From the outermost calls down.

    A chain of library calls that all take the same time is one box: a model's frames would
    otherwise fill several screens.
    """
    level = _placed(0, root)
    for _ in range(_DEEPEST):
        if not level:
            return
        boxes, below = [], []
        for left, flame in level:
            skipped = 0
            while not flame.own and (inner := _only_library_call(flame)):
                flame, skipped = inner, skipped + 1
            width, through = 100 * flame.share, f", through {skipped} more calls" * bool(skipped)
            text = flame.name if width >= _ROOM_FOR_TEXT else ""
            tip = f"{flame.name}: {flame.share:.1%}{through}"
            kind = "own" if flame.own else "range"
            boxes.append(Box(round(left, 3), round(width, 3), kind, text, tip))
            below += _placed(left, flame)
        yield boxes
        level = below


def _only_library_call(flame: Flame) -> Flame | None:
    whole = (call for call in flame.calls if call.share >= 0.999 * flame.share and not call.own)
    return next(whole, None)


def _placed(left: float, caller: Flame) -> list[tuple[float, Flame]]:
    placed = []
    for call in sorted(caller.calls, key=lambda call: -call.share):
        placed.append((left, call))
        left += 100 * call.share
    return placed
