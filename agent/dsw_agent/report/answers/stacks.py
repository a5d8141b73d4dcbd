"""Which lines of the user's Python take the time, and which run while the GPU is idle."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from dsw_agent.attach.pieces import ROOT, Frame, Process
from dsw_agent.report.model import Flame, Line
from dsw_agent.report.read.attach import Track, Watched
from dsw_agent.report.summary.arrays import Floats
from dsw_agent.report.summary.busy import Busy

_SMALLEST_SHARE = 0.005
_FEWEST_IDLE_SAMPLES = 20
_NARROWEST_FLAME = 0.002
_LOADER = re.compile(
    r"(?:^|/)(?:dataloader|data_loader|iterator_ops|iterable_dataset)\.py$"
    r"|^(?:torch/utils/data|nvidia/dali|webdataset|grain)/"
)


def lines(watched: Watched, busy: Mapping[int, Sequence[Busy]]) -> list[Line]:
    """`busy` has each GPU's segments. The ranks come first, each with its largest share first."""
    found: list[Line] = []
    tree, places = watched.tree, watched.tree.places()
    helpers = [process for process in watched.processes.values() if process.is_helper]
    for process in watched.ranks + helpers:
        if not (track := watched.tracks.get(process.pid)):
            continue
        seconds, idle = track.seconds, _idle_seconds(track, _segments(process, watched, busy))
        at = places[track.stacks] + 1
        shares = np.bincount(at, seconds) / seconds.sum()
        idle_shares = shares * 0 if idle is None else np.bincount(at, idle).clip(0)
        idle_shares /= idle_shares.sum() or 1
        for place in np.argsort(-shares, kind="stable"):
            if max(shares[place], idle_shares[place]) < _SMALLEST_SHARE:
                continue
            here = np.flatnonzero(at == place)
            usual = np.bincount(track.stacks[here], seconds[here]).argmax()
            frame, path = tree.frames[place - 1], tree.path(int(usual))
            line = Line(
                pid=process.pid,
                rank=process.rank,
                function=frame.function,
                file=frame.file,
                line=frame.line,
                share=round(float(shares[place]), 4),
                idle_share=None if idle is None else round(float(idle_shares[place]), 4),
                calls=library_call(path),
                own=frame.own,
                in_loader=any(_LOADER.search(frame.file) for frame in path),
                helper=process.is_helper,
            )
            found.append(line)
    return found


def flames(watched: Watched) -> list[Flame]:
    """One graph for the ranks together, and one for their helpers."""
    tree, found = watched.tree, []
    for title, are_helpers in (("The job", False), ("Its helpers, such as loader workers", True)):
        seconds = np.zeros(len(tree.callers) + 1)  # the last is ROOT's
        for pid, track in watched.tracks.items():
            if watched.processes[pid].is_helper == are_helpers:
                np.add.at(seconds, track.stacks, track.seconds)
        totals = seconds.tolist()
        for stack in reversed(range(len(tree.callers))):
            totals[tree.callers[stack]] += totals[stack]
        if not totals[ROOT]:
            continue
        boxes = {ROOT: Flame(title, 1.0, own=False)}
        is_wide = np.array(totals[:ROOT]) >= _NARROWEST_FLAME * totals[ROOT]
        for stack in np.flatnonzero(is_wide).tolist():
            frame = tree.frames[tree.innermost[stack]]
            boxes[stack] = Flame(in_words(frame), totals[stack] / totals[ROOT], frame.own)
            boxes[tree.callers[stack]].calls.append(boxes[stack])
        found.append(boxes[ROOT])
    return found


def in_words(frame: Frame) -> str:
    return f"{frame.file}:{frame.line} {frame.function}"


def library_call(path: Sequence[Frame]) -> str | None:
    """What the user's innermost line has called, if that is Python."""
    last_own = max((depth for depth, frame in enumerate(path) if frame.own), default=len(path))
    return next((f"{frame.file} {frame.function}" for frame in path[last_own + 1 :]), None)


def _segments(process: Process, watched: Watched, busy: Mapping[int, Sequence[Busy]]) -> list[Busy]:
    """Of the GPUs that it may use, those that worked. A helper is not what a GPU waits for."""
    if process.is_helper:
        return []
    mine = [busy[gpu] for gpu in process.gpus or busy if gpu in busy]
    working = [segments for segments in mine if any(segment.works for segment in segments)]
    return [segment for segments in working or mine for segment in segments]


def _idle_seconds(track: Track, segments: Sequence[Busy]) -> Floats | None:
    """The GPU's idle time that belongs to each stay. None if too few samples fell into it.

    A stay begins and ends late, at the first sample after the real change. With steps of a few
    samples, plain overlap would give much of the idle time to the next line. Samples come at
    random, 1/rate apart on average, so the last two terms below undo that delay on average.
    """
    idle, samples = np.zeros(len(track.stacks)), 0.0
    for segment in segments:
        part = track.during(segment.started, segment.ended)
        first = max(0, int(np.searchsorted(track.edges, segment.started, "right")) - 1)
        so_far, at_edges = segment.idle_at(part.edges)
        overlap, known = np.diff(so_far), part.seconds > 0
        idle[first : first + len(overlap)] += (overlap - np.diff(at_edges) / part.rates) * known
        samples += float((overlap * part.rates)[known].sum())
    return idle if samples >= _FEWEST_IDLE_SAMPLES else None
