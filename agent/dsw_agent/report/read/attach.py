"""Reads the pieces of an `attach` run: Python stacks, and NVML's readings."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsw_agent.attach import pieces
from dsw_agent.attach.pieces import ROOT, UNKNOWN, Frame, Process
from dsw_agent.errors import UsageError
from dsw_agent.report.summary.arrays import Floats, Integers

LONGEST_READING_SECONDS = 2.5  # after a longer silence from NVML, the GPU's state is unknown
_RESTART_SECONDS = 1  # py-spy begins anew with each piece,
_RESTART_SAMPLES = 8  # and then waits for its first sample
_WAITS_FOR_A_THREAD = re.compile(r"join|_wait_for_tstate_lock|result|as_completed")
_STILL_SHARE = 0.95
_FEWEST_CHANGES = 10


class CallTree:
    """Every stack of the run, once. A stack is a number, and its caller has a smaller one."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.innermost: list[int] = []  # of each stack, its frame
        self.callers: list[int] = []
        self._places: list[int] = []
        self._frame_numbers: dict[Frame, int] = {}
        self._numbers: dict[int, int] = {}

    def add(self, piece: pieces.Piece) -> Integers:
        """The run's number for each of the piece's stacks, and last for UNKNOWN."""
        frames = [self._frame_number(frame) for frame in piece.frames]
        numbers: list[int] = []
        for frame, caller in zip(piece.innermost, piece.callers, strict=True):
            frame, caller = frames[frame], ROOT if caller == ROOT else numbers[caller]
            number = self._numbers.setdefault(caller << 32 | frame, len(self.callers))
            if number == len(self.callers):
                outer = ROOT if caller == ROOT else self._places[caller]
                inherits = outer != ROOT and self.frames[outer].own and not self.frames[frame].own
                self._places.append(outer if inherits else frame)
                self.innermost.append(frame)
                self.callers.append(caller)
            numbers.append(number)
        return np.array([*numbers, UNKNOWN], np.int64)

    def places(self) -> Integers:
        """Of each stack, the innermost frame of the user's own, or else the innermost of all."""
        return np.array([*self._places, UNKNOWN], np.int64)

    def place(self, stack: int) -> Frame:
        return self.frames[self._places[stack]]

    def path(self, stack: int) -> list[Frame]:
        """From the outside in."""
        found = []
        while stack != ROOT:
            found.append(self.frames[self.innermost[stack]])
            stack = self.callers[stack]
        return found[::-1]

    def _frame_number(self, frame: Frame) -> int:
        if frame not in self._frame_numbers:
            self._frame_numbers[frame] = len(self.frames)
            self.frames.append(frame)
        return self._frame_numbers[frame]


class Track(NamedTuple):
    """One thread. From `edges[i]` to the next it stayed in `stacks[i]`, which may be UNKNOWN."""

    edges: Floats
    stacks: Integers
    rates: Integers  # samples a second

    @property
    def seconds(self) -> Floats:
        """Of each stay, and 0 where the stack is unknown."""
        return np.where(self.stacks != UNKNOWN, np.diff(self.edges), 0.0)

    def by(self, keys: Integers) -> "Track":
        """With `keys` for its stacks, and equal neighbours joined."""
        first = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        edges = np.append(self.edges[first], self.edges[-1])
        return Track(edges, keys[first], np.minimum.reduceat(self.rates, first))

    def during(self, since: float, until: float) -> "Track":
        first = max(0, int(np.searchsorted(self.edges, since, "right")) - 1)
        last = max(first, min(len(self.stacks), int(np.searchsorted(self.edges, until))))
        edges = self.edges[first : last + 1].clip(since, until)
        return Track(edges, self.stacks[first:last], self.rates[first:last])


class Readings(NamedTuple):
    """Of one GPU. NaN where NVML gave none."""

    name: str
    uuid: str
    bus_id: str
    times: Floats
    utilization_percent: Floats
    memory_mib: Floats
    power_watts: Floats


@dataclass
class Watched:
    started: float = 0.0
    ended: float = 0.0
    processes: dict[int, Process] = field(default_factory=dict)
    tree: CallTree = field(default_factory=CallTree)
    tracks: dict[int, Track] = field(default_factory=dict)  # by pid, the thread that does the work
    gpus: dict[int, Readings] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def ranks(self) -> list[Process]:
        found = (process for process in self.processes.values() if not process.is_helper)
        return sorted(found, key=lambda process: (process.rank or 0, process.pid))


def read(folder: Path) -> Watched:
    """A damaged piece is left out, with a warning."""
    damaged = []

    def readable() -> Iterable[pieces.Piece]:
        for path in pieces.paths(folder):
            try:
                yield pieces.load(path)
            except UsageError as error:
                if error.code == "too_new":
                    raise
                damaged.append(str(error))

    watched = join(readable())
    if damaged:
        others = f" {len(damaged) - 1} more pieces are damaged too." if damaged[1:] else ""
        watched.warnings.append(f"{damaged[0]}. Its time is left out.{others}")
    return watched


def join(all_pieces: Iterable[pieces.Piece]) -> Watched:
    watched = Watched()
    threads: dict[int, dict[int, list[Track]]] = defaultdict(lambda: defaultdict(list))
    readings: dict[int, list[Floats]] = defaultdict(list)
    gpus: dict[int, pieces.Gpu] = {}
    for piece in all_pieces:
        watched.started, watched.ended = watched.started or piece.started, piece.ended
        for process in piece.processes:
            # A rank looks like a helper before it has reached its GPU, and after it has left it.
            if not (before := watched.processes.get(process.pid)) or not before.gpus:
                watched.processes[process.pid] = process
        numbers = watched.tree.add(piece)
        for thread in piece.threads:
            edges = thread.started + np.array(thread.times_us, float) / 1e6
            rates = np.full(len(edges), thread.rate)
            threads[thread.pid][thread.number].append(Track(edges, numbers[thread.stacks], rates))
        for gpu in piece.gpus:
            columns = [piece.reading_times, gpu.utilization_percent, gpu.memory_mib]
            readings[gpu.number].append(np.array([*columns, gpu.power_watts], float))
            gpus[gpu.number] = gpu
    for pid, by_number in threads.items():
        tracks = {number: _joined(parts) for number, parts in by_number.items()}
        if (track := _working_thread(tracks, watched.tree)) and track.seconds.sum():
            watched.tracks[pid] = track
    for number, gpu in sorted(gpus.items()):
        table = np.concatenate(readings[number], axis=1)
        table = table[:, np.argsort(table[0], kind="stable")]
        if np.isfinite(table[1:]).any():
            watched.gpus[number] = Readings(gpu.name, gpu.uuid, gpu.bus_id, *table)
    return watched


def _joined(parts: list[Track]) -> Track:
    """Each part ends with an unknown stay. Where that is only py-spy's restart, it is closed."""
    edges, stacks, rates = (np.concatenate(column) for column in zip(*parts, strict=True))
    edges = np.maximum.accumulate(edges)  # the wall clock can be set back
    ends = np.cumsum([len(part.edges) for part in parts])[:-1] - 1
    longest = _RESTART_SECONDS + _RESTART_SAMPLES / rates[ends + 1]
    restarts = ends[(edges[ends + 1] - edges[ends] <= longest) & (ends > 0)]
    stacks[restarts] = stacks[restarts - 1]
    rates[restarts] = np.minimum(rates[restarts], rates[restarts + 1])
    whole = Track(np.append(edges, edges[-1]), stacks, rates)
    return whole.by(stacks)


def _working_thread(tracks: dict[int, Track], tree: CallTree) -> Track | None:
    """The main thread, unless that only waits for another."""
    main = tracks.pop(0, None)
    if not main or not tracks or not main.seconds.sum():
        return main
    totals = np.bincount(main.stacks + 1, main.seconds)
    if totals.max() < _STILL_SHARE * totals.sum():
        return main
    busiest = max(tracks.values(), key=lambda track: len(track.stacks))
    last_frames = tree.path(int(totals.argmax()) - 1)[-2:]
    joins = any(
        not frame.own and _WAITS_FOR_A_THREAD.fullmatch(frame.function.rpartition(".")[2])
        for frame in last_frames
    )
    moves = len(busiest.stacks) >= _FEWEST_CHANGES * len(np.flatnonzero(totals))
    return busiest if joins or moves else main
