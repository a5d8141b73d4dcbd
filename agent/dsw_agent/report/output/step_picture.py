"""Lays out the drawings of single steps for the page. Positions are in percent of the width."""

from typing import NamedTuple

from dsw_agent.report.model import Details, Drawing, Piece
from dsw_agent.report.names import label_in_words, nanoseconds, round_ticks

_LABELLED_FROM = 3  # percent; a narrower piece has no room for a word
_LEGEND = {
    "range": "Range",
    **{name: name.capitalize() for name in ("matmul", "convolution", "attention", "elementwise")},
    **{name: name.capitalize() for name in ("reduction", "optimizer", "layout", "other")},
    "graph": "CUDA graph",
    "communication": "Communication",
    "copy": "Copy",
    "idle": "Idle",
}


class Box(NamedTuple):
    kind: str  # a class in the style sheet
    left: float
    width: float
    strength: float  # pieces with gaps between them are paler
    text: str
    tip: str


class Picture(NamedTuple):
    key: str
    title: str
    lanes: list[tuple[str, list[Box]]]
    ticks: list[tuple[float, str]]


def pictures(details: Details) -> list[Picture]:
    """The old step and the new one have the same scale."""
    old, new, slowest = details.old_typical_step, details.typical_step, details.slowest_step
    if new is None:
        return []
    scale = max(new.duration_ns, old.duration_ns if old else 0)
    found = [_picture("old-step", "Before", old, scale)] if old else []
    found.append(_picture("typical-step", "After" if old else "Typical", new, scale))
    if slowest:
        found.append(_picture("slowest-step", "Slowest", slowest, slowest.duration_ns))
    return found


def legend(shown: list[Picture]) -> list[tuple[str, str]]:
    kinds = {box.kind for picture in shown for _, boxes in picture.lanes for box in boxes}
    return [(kind, meaning) for kind, meaning in _LEGEND.items() if kind in kinds]


def _picture(key: str, title: str, drawing: Drawing, scale_ns: int) -> Picture:
    scale = 100 / max(scale_ns, 1)
    lanes = [(lane.title, [_box(piece, scale) for piece in lane.pieces]) for lane in drawing.lanes]
    ticks = [(round(ns * scale, 2), nanoseconds(ns)) for ns in round_ticks(0.9 * scale_ns)[1:-1]]
    title = f"{title}: step {drawing.number}, {nanoseconds(drawing.duration_ns)}"
    return Picture(key, title, lanes, ticks)


def _box(piece: Piece, scale: float) -> Box:
    kind, _, cause = piece.kind.partition("-")
    name = label_in_words(f"idle/{cause}") if cause else piece.name
    others = f" and {piece.count - 1} more" if piece.count > 1 and not cause else ""
    length = piece.end_ns - piece.start_ns
    tip = f"{name}{others}, {nanoseconds(piece.busy_ns)}"
    left, width = round(piece.start_ns * scale, 2), round(length * scale, 2)
    strength = round(min(1, 0.3 + piece.busy_ns / max(length, 1)), 1)
    text = name.removeprefix("idle: ") if width >= _LABELLED_FROM else ""
    return Box(kind, left, width, strength, text, tip)
