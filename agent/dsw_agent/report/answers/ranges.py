"""Which part of a step owns the GPU's time? The ranges of all segments as one tree."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from dsw_agent.report.answers.gpu_time import Spans, mean_metrics
from dsw_agent.report.answers.recording import Part
from dsw_agent.report.model import METRICS, Range
from dsw_agent.report.range_names import SEPARATOR, name_of
from dsw_agent.report.summary.samples import SAMPLED
from dsw_agent.report.summary.tally import Tally
from dsw_agent.report.timeline.whole_span import IDLE_KEYS


def durations(parts: Iterable[Part]) -> Tally:
    """By path, over all processes."""
    total = Tally()
    for part in parts:
        total.merge(part.summary.range_durations)
    return total


def tree(parts: list[Part], inside: Spans) -> list[Range]:
    """Each range is followed by its children, the one with the most time first."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)  # by key, then by path
    for part in parts:
        for number, gpu in part.summary.gpus.items():
            columns = [(key, gpu.ranges.get(key)) for key in ("kernel_ns", "launches")]
            columns += [("idle_ns", gpu.ranges.get(IDLE_KEYS[n])) for n in inside[id(part), number]]
            for metric in gpu.ranges.keys() & METRICS:
                columns += [(metric, gpu.ranges[metric]), (metric + SAMPLED, gpu.ranges[SAMPLED])]
            for key, values in columns:
                if values is not None:
                    sums[key].update(dict(zip(part.summary.paths, values.tolist(), strict=True)))

    rows = {}
    for timing in durations(parts).timings():
        path = timing.name
        metrics = {
            m: np.array([sums[m][path], sums[m + SAMPLED][path]]) for m in METRICS if m in sums
        }
        rows[path] = Range(
            path=path.split(SEPARATOR),
            name=name_of(path),
            count=timing.count,
            total_ns=timing.total_ns,
            median_ns=timing.median_ns,
            kernel_ns=sums["kernel_ns"][path],
            launches=sums["launches"][path],
            idle_ns=sums["idle_ns"][path],
            metrics=mean_metrics(metrics),
        )
    ranks = {path: rank for rank, path in enumerate(rows)}

    def place(row: Range) -> list[int]:
        return [ranks[SEPARATOR.join(row.path[: depth + 1])] for depth in range(len(row.path))]

    return sorted(rows.values(), key=place)
