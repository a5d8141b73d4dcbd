"""The segments that were read, in order of time, with their largest tables added up."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsw_agent.report.inputs import Source
from dsw_agent.report.model import TITLES, Segment, Timing
from dsw_agent.report.summary.dram import Traffic
from dsw_agent.report.summary.segment import Summary
from dsw_agent.report.summary.tally import Tally


class GpuId(NamedTuple):
    """Ranks that were recorded one by one can each call their own GPU number 0."""

    host: str | None
    gpu: int | None
    rank: int | None

    def order(self) -> tuple[str, int, int]:
        return self.host or "", self.gpu or 0, self.rank or 0


@dataclass
class Part:
    """One segment. Its summary's tallies and traffic have moved to the `Recording`."""

    path: Path
    source: Source
    summary: Summary
    kernels: dict[str, Timing]
    has_events: bool

    @property
    def segment(self) -> Segment:
        return self.source.segment

    @property
    def host(self) -> str | None:
        return self.summary.host or self.source.host

    @property
    def rank(self) -> int | None:
        return self.source.rank if self.summary.rank is None else self.summary.rank

    def id_of(self, gpu: int | None) -> GpuId:
        """Where one nsys recorded several ranks, the rank is their launcher's, and not theirs."""
        users = {each.pid for each in self.summary.gpus.values()} - {None}
        return GpuId(self.host, gpu, self.rank if len(users) < 2 else None)

    def is_before(self, other: "Part") -> bool:
        """Reports that mostly overlap, such as one for each rank, have no before and after."""
        started, ended, later = self.segment.started, self.segment.ended, other.segment.started
        if started is None or ended is None or later is None:
            return False
        return later > started and later >= (started + ended) / 2

    def is_beside(self, other: "Part") -> bool:
        known = None not in (self.segment.ended, other.segment.ended)
        return known and not self.is_before(other) and not other.is_before(self)


class Recording:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.tallies = {name: Tally() for name in TITLES}
        self.bytes_moved: Counter[str] = Counter()
        # By GPU and its peak, which keeps apart the GPUs of reports from different machines.
        self.traffic: dict[tuple[int, int], Traffic] = {}

    def add(self, path: Path, source: Source, summary: Summary) -> None:
        kernels = {row.name: row for row in summary.tallies["kernels"].timings()}
        has_events = any(tally.names for tally in summary.tallies.values())
        while summary.tallies:
            table, tally = summary.tallies.popitem()
            self.tallies[table].merge(tally)
        self.bytes_moved.update(summary.bytes_moved)
        for number, gpu in summary.gpus.items():
            if gpu.traffic is not None:
                key = number, gpu.device.peak_bytes_per_second
                self.traffic.setdefault(key, Traffic()).merge(gpu.traffic)
                gpu.traffic = None
        self.parts.append(Part(path, source, summary, kernels, has_events))

    def sort(self) -> None:
        if all(part.segment.started is not None for part in self.parts):
            self.parts.sort(key=lambda part: part.segment.started or -math.inf)
