"""Reduces py-spy's traces to a piece: each frame and stack once, and the times of the changes."""

import bisect
import posixpath
import re
from collections.abc import Callable
from itertools import pairwise

import msgspec

from dsw_agent.attach import pieces
from dsw_agent.attach.pieces import ROOT, UNKNOWN, Frame
from dsw_agent.attach.spy import Recording

_LIBRARY = re.compile(
    r".*/(?:site-packages|dist-packages|lib(?:64)?/python[0-9.]+t?)/(.*)", re.DOTALL
)
_LAUNCHER = re.compile(r"(?:.*/)?bin/([^./]*)", re.DOTALL)  # such as `torchrun`
_LONGEST_NAME = 200
_WAITING_SHARE = 0.9  # of a piece: a main thread that stays in one stack may wait for another
_OTHER_THREADS = 3

_Changes = list[tuple[int, int]]  # microseconds, and the stack from then on


class _Place(msgspec.Struct, frozen=True, gc=False):
    filename: str
    line: int


class _Event(msgspec.Struct, gc=False):
    args: _Place
    name: str
    ph: str  # "B" when a frame begins and "E" when it ends
    tid: int
    ts: int


class _Trace:
    """Its stacks form a tree with one root for each thread."""

    def __init__(self, text: bytes) -> None:
        self.nodes: list[tuple[int, str, _Place]] = []  # the caller, the function, its place
        self.changes: dict[int, _Changes] = {}
        self.names: dict[int, str] = {}
        numbers: dict[tuple[int, str, _Place], int] = {}
        open_stacks: dict[int, list[int]] = {}
        # A name that was read while it changed need not be text.
        for event in msgspec.json.decode(text.decode(errors="replace"), type=list[_Event]):
            path = open_stacks.setdefault(event.tid, [])
            if event.ph == "E":
                del path[-1:]
            elif not path:  # the frame that --threads adds
                self.names[event.tid] = event.name
                path.append(ROOT)
            else:
                node = (path[-1], event.name, event.args)
                path.append(numbers.setdefault(node, len(numbers)))
            changes = self.changes.setdefault(event.tid, [])
            if changes and changes[-1][0] == event.ts:
                changes.pop()
            changes.append((event.ts, path[-1] if path else UNKNOWN))
        self.nodes = list(numbers)

    def main_thread(self, pid: int) -> int | None:
        """Before Python 3.11, a thread is known only by its name, which needs `threading`."""
        for tid, name in self.names.items():
            if name.startswith(f"thread ({pid})") or name.endswith(": MainThread"):
                return tid
        return next((tid for tid in self.names if "<module>" in self.outermost(tid)[:1]), None)

    def outermost(self, tid: int) -> list[str]:
        return [name for name, _ in self.frames(self.changes[tid][0][1])]

    def frames(self, stack: int) -> list[tuple[str, _Place]]:
        found = []
        while stack != ROOT:
            stack, name, place = self.nodes[stack]
            found.append((name, place))
        return found[::-1]

    def own_files(self, tid: int) -> list[str]:
        """In the thread's first stack, from the outside in."""
        files = (place.filename for _, place in self.frames(self.changes[tid][0][1]))
        return [file for file in files if _library_name(file) is None]


class Reduction:
    def __init__(self, piece: pieces.Piece) -> None:
        self._piece = piece
        self._frames: dict[Frame, int] = {}
        self._stacks: dict[tuple[int, int], int] = {}

    def add(self, recording: Recording, live_threads: Callable[[int], set[int] | None]) -> None:
        """Keep the main thread. Where that stands still, keep the busiest others of the user's."""
        trace = _Trace(recording.trace)
        if (main := trace.main_thread(recording.pid)) is None:
            return
        kept = {main: _known(trace.changes[main], recording)}
        if _stands_still(kept[main]):
            others = [tid for tid in trace.names if tid != main and trace.own_files(tid)]
            others.sort(key=lambda tid: -len(trace.changes[tid]))
            alive = (live_threads(recording.pid) if others else None) or set()
            for tid in others[:_OTHER_THREADS]:
                changes = trace.changes[tid]
                if tid not in alive and len(changes) > 1:  # py-spy leaves its last stack open
                    changes = [*changes[:-2], (changes[-2][0], UNKNOWN)]
                kept[tid] = _known(changes, recording)
        home = posixpath.dirname(next(iter(trace.own_files(main)), ""))
        numbers = {ROOT: ROOT}
        for tid, changes in kept.items():
            thread = pieces.Thread(
                pid=recording.pid,
                number=0 if tid == main else tid % 2**31 or 1,
                rate=recording.rate,
                started=recording.zero,
                times_us=[moment for moment, _ in changes],
                stacks=[self._number(trace, stack, home, numbers) for _, stack in changes],
            )
            self._piece.threads.append(thread)

    def _number(self, trace: _Trace, stack: int, home: str, numbers: dict[int, int]) -> int:
        """The piece's number for a stack of this trace."""
        new, piece = [], self._piece
        while stack not in numbers:
            new.append(stack)
            stack = trace.nodes[stack][0]
        number = numbers[stack]
        for stack in reversed(new):
            frame = _frame(*trace.nodes[stack][1:], home)
            if frame not in self._frames:
                self._frames[frame] = len(piece.frames)
                piece.frames.append(frame)
            if (key := (number, self._frames[frame])) not in self._stacks:
                self._stacks[key] = len(piece.callers)
                piece.callers.append(key[0])
                piece.innermost.append(key[1])
            number = numbers[stack] = self._stacks[key]
        return number


def _known(changes: _Changes, recording: Recording) -> _Changes:
    """Cut each stay where py-spy stopped seeing: it then writes nothing, as in a real stall."""

    def offset(moment: float) -> int:
        return round((moment - recording.zero) * 1e6)

    failures, end = list(map(offset, recording.failures)), offset(recording.ended)
    blind = [(offset(since), offset(until)) for since, until in recording.blind]
    known: _Changes = []
    for (since, stack), (until, _) in pairwise(changes):
        if since >= end:
            break
        known.append((since, stack))
        first, last = bisect.bisect(failures, since), bisect.bisect(failures, until)
        cuts = [max(since, a) for a, b in blind if a < until and b > since + 1e6]
        if last - first >= max(3, (until - since) / 1e6 * recording.rate / 2):
            cuts.append(failures[first])
        if cuts:
            known.append((min(cuts), UNKNOWN))
    return [*known, (max(min(end, changes[-1][0]), known[-1][0] if known else 0), UNKNOWN)]


def _stands_still(changes: _Changes) -> bool:
    totals: dict[int, int] = {}
    for (since, stack), (until, _) in pairwise(changes):
        totals[stack] = totals.get(stack, 0) + until - since
    return max(totals.values(), default=0) >= _WAITING_SHARE * sum(totals.values())


def _frame(function: str, place: _Place, home: str) -> Frame:
    """The user's files are named from the folder of the main script."""
    file, library = place.filename, _library_name(place.filename)
    if home and file.startswith(f"{home}/"):
        file = file.removeprefix(f"{home}/")
    elif file.startswith("/"):
        file = "/".join(file.split("/")[-2:])
    name = (library or file)[-_LONGEST_NAME:]
    return Frame(function[:_LONGEST_NAME], name, place.line, own=library is None)


def _library_name(file: str) -> str | None:
    """Its short name, or None if the file is the user's own."""
    if match := _LIBRARY.fullmatch(file) or _LAUNCHER.fullmatch(file):
        return match[1]
    is_generated = file.startswith(("<frozen ", "<eval_with_key>")) or "/torchinductor_" in file
    return posixpath.basename(file) if is_generated else None
