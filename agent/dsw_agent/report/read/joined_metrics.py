"""Joins GPU metrics that a second nsys recorded to the trace of the same time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from dsw_agent.report.inputs import Inputs, Unreadable
from dsw_agent.report.read.events import Events
from dsw_agent.report.summary.samples import Samples


class JoinedMetrics:
    def __init__(
        self, inputs: Inputs, read: Callable[[Path], AbstractContextManager[Events]]
    ) -> None:
        self._sources, self._read = inputs.sources, read
        self._joined = {path: inputs.sources[path] for path in inputs.joined}
        self._samples = lru_cache(2)(self._load)  # many short traces share one

    def beside(self, report: Path) -> list[Path]:
        """The reports of metrics alone that may cover this one's time."""
        own = self._sources[report]
        return [
            path
            for path, other in self._joined.items()
            if other.run == own.run
            and (other.segment.started or 0) <= (own.segment.ended or np.inf)
            and (own.segment.started or 0) <= (other.segment.ended or np.inf)
        ]

    def join(self, trace: Path, into: Events) -> None:
        if into.samples or into.summary.started is None or into.recorded is None:
            return
        found: dict[int, list[Samples]] = {}
        reports = self.beside(trace)
        for report in reports:
            try:
                loaded = self._samples(report)
            except (Unreadable, OSError) as error:
                into.summary.warnings.append(f"The metrics in {report.name} are left out: {error}")
                continue
            for gpu, samples in loaded.items():
                times = samples.times - _zero(into)
                rows = slice(*np.searchsorted(times, into.recorded))
                if len(times[rows]) > 1:
                    values = {metric: column[rows] for metric, column in samples.values.items()}
                    found.setdefault(gpu, []).append(Samples(times[rows], values))
        into.samples = {gpu: partial(_in_a_row, parts) for gpu, parts in found.items()}
        into.samples_joined = bool(reports)

    def _load(self, report: Path) -> dict[int, Samples]:
        """With times since 1970."""
        with self._read(report) as events:
            if events.summary.started is None:
                raise Unreadable("it has no start time")
            loaded = {gpu: load() for gpu, load in events.samples.items()}
            return {
                gpu: Samples(each.times + _zero(events), each.values)
                for gpu, each in loaded.items()
                if each is not None
            }


def _zero(events: Events) -> int:
    return round((events.summary.started or 0) * 1e9) - events.summary.origin_ns


def _in_a_row(parts: list[Samples]) -> Samples:
    times, rows = np.unique(np.concatenate([each.times for each in parts]), return_index=True)
    shared = [metric for metric in parts[0].values if all(metric in each.values for each in parts)]
    return Samples(times, {m: np.concatenate([e.values[m] for e in parts])[rows] for m in shared})
