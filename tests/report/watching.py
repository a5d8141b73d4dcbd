"""Writes `attach` runs whose right answers are known, for the tests and the benchmark.

A thread is given as what it really did. It is then sampled at random moments, as py-spy does.
"""

import numpy as np

from dsw_agent.attach import pieces
from dsw_agent.profiling.manifest import Manifest, Segment
from report.exports import EPOCH, Export

PIECE_SECONDS = 45
LOADER = "~torch/utils/data/dataloader.py:700 __next__"
LOAD = ("train.py:10 main", "train.py:40 load")
FORWARD = ("train.py:11 main", "model.py:5 forward", "~torch/nn/linear.py:90 forward")
BACKWARD = ("train.py:12 main", "~torch/autograd.py:20 backward")
SAVE = ("train.py:14 main", "train.py:60 save", "~torch/serialization.py:9 save")
STEP = ((LOAD, 0.012), (FORWARD, 0.008), (BACKWARD, 0.015))


def loop(seconds, step=STEP):
    """Pairs of a stack and its seconds. In a stack, `~` marks a library's frame."""
    return list(step) * round(seconds / sum(length for _, length in step))


class Run:
    def __init__(self, folder, seed=0):
        folder.mkdir()
        self.folder, self._random = folder, np.random.default_rng(seed)
        self.manifest = Manifest(profiler="attach", started=EPOCH, state="finished")
        self._processes, self._threads, self._gpus = {}, [], {}

    def thread(self, doings, pid=100, number=0, rate=100, **process):
        self._processes[pid] = pieces.Process(pid, **process)
        ends = np.cumsum([seconds for _, seconds in doings])
        times = np.cumsum(self._random.exponential(1 / rate, int(ends[-1] * rate * 1.2) + 50))
        times = times[times < ends[-1]]
        seen = [doings[index][0] for index in np.searchsorted(ends, times)]
        self._threads.append((pid, number, rate, times, seen, ends[-1]))
        return self

    def nvml(self, gpu=0, percent=90, idle=(), bus_id=""):
        """`idle` are spans of seconds."""
        self._gpus[gpu] = percent, idle, bus_id
        return self

    def metrics(self, doings, working, gpu=0, since=0, bus_id="", **percents):
        """A segment in which the GPU runs kernels while the thread is in a `working` stack."""
        ends = np.cumsum([seconds for _, seconds in doings])
        times = np.arange(0, ends[-1] - 1e-3, 1e-4)
        levels = np.array([working.get(stack, 0) for stack, _ in doings])
        level = levels[np.searchsorted(ends, times)]
        series = {"GR Active": 100 * (level > 0), "SMs Active": level}
        percents = {"Tensor Active": 40, "DRAM Read Bandwidth": 20} | percents
        series |= {name: level * percent // 100 for name, percent in percents.items()}
        name = f"segment-{len(self.manifest.segments) + 1:03}.sqlite"
        with Export(self.folder / name, started=EPOCH + since, seconds=ends[-1]) as export:
            export.add("TARGET_INFO_GPU", id=gpu, name="A100", busLocation=bus_id)
            export.metrics(gpu, (times * 1e9).astype(int), series)
        span = {"started": EPOCH + since, "ended": EPOCH + since + float(ends[-1])}
        index = len(self.manifest.segments) + 1
        segment = Segment(index=index, report=name, status="ok", metrics_only=True, **span)
        self.manifest.segments.append(segment)
        return self

    def save(self):
        seconds = max(thread[-1] for thread in self._threads)
        for number, since in enumerate(np.arange(0, seconds, PIECE_SECONDS).tolist(), 1):
            piece = self._piece(since, float(min(seconds, since + PIECE_SECONDS)))
            pieces.save(self.folder, number, pieces.encode(piece))
        self.manifest.ended = EPOCH + float(seconds)
        self.manifest.save(self.folder)
        return self.folder

    def _piece(self, since, until):
        processes = list(self._processes.values())
        piece = pieces.Piece(started=EPOCH + since, ended=EPOCH + until, processes=processes)
        numbers = {(): pieces.ROOT}
        for pid, number, rate, times, seen, end in self._threads:
            thread = pieces.Thread(pid, number, rate, EPOCH + since, [], [])
            for index in range(*np.searchsorted(times, [since + 0.02, until])):
                if [stack := _number(piece, seen[index], numbers)] != thread.stacks[-1:]:
                    thread.times_us.append(round((times[index] - since) * 1e6))
                    thread.stacks.append(stack)
            if thread.stacks:
                thread.times_us.append(round((min(until, end) - since) * 1e6))
                thread.stacks.append(pieces.UNKNOWN)
                piece.threads.append(thread)
        moments = np.arange(since, until, 0.5).tolist() if self._gpus else []
        piece.reading_times = [EPOCH + moment for moment in moments]
        for gpu, (percent, idle, bus_id) in self._gpus.items():
            values = [percent * all(not a < t <= b for a, b in idle) for t in moments]
            others = [1024] * len(moments), [250] * len(moments)
            piece.gpus.append(pieces.Gpu(gpu, "", bus_id, "A100", values, *others))
        return piece


def _number(piece, stack, numbers):
    if stack not in numbers:
        caller = _number(piece, stack[:-1], numbers)
        place, _, function = stack[-1].partition(" ")
        file, _, line = place.rpartition(":")
        piece.frames.append(pieces.Frame(function, file.lstrip("~"), int(line), file[0] != "~"))
        numbers[stack] = len(piece.callers)
        piece.callers.append(caller)
        piece.innermost.append(len(piece.frames) - 1)
    return numbers[stack]
