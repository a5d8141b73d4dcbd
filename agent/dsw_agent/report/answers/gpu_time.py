"""Was the GPU busy? Its time by use, and the calls that were in progress while it was idle."""

from collections import Counter, defaultdict

import numpy as np

from dsw_agent.report.answers.recording import GpuId, Part
from dsw_agent.report.answers.steady_state import SteadyState
from dsw_agent.report.model import METRICS, Gpu, GpuTime, IdleCall
from dsw_agent.report.summary.arrays import Integers
from dsw_agent.report.summary.segment import AFTER, BEFORE, DURING, USES

NO_CALL = "[outside any traced call]"
MIN_SAMPLED = 0.9  # of a GPU's span; with less, the means of its metrics describe something else

Spans = dict[tuple[int, int], list[int]]


def spans(parts: list[Part]) -> Spans:
    """By `id` of a part and by GPU: which of BEFORE, DURING and AFTER lie in the GPU's span.

    The span is the recorded time between the GPU's first and last activity in the run.
    """
    found: Spans = {}
    for gpu, own in _parts_by_gpu(parts).items():
        number = gpu.gpu or 0
        active = [part for part in own if _is_active(part, number)]
        for part in own:
            inside = [DURING]
            if active and not part.summary.kernels_lost:
                inside += [BEFORE] * active[0].is_before(part)
                inside += [AFTER] * part.is_before(active[-1])
            found[id(part), number] = inside if active else [BEFORE, DURING, AFTER]
    return found


def gpus(parts: list[Part], inside: Spans, steady: SteadyState) -> tuple[list[Gpu], list[str]]:
    """With warnings."""
    every = _parts_by_gpu(parts)
    active = [gpu for gpu, own in every.items() if any(_is_active(p, gpu.gpu or 0) for p in own)]
    rows, warnings = [], []
    for gpu in sorted(active or every, key=GpuId.order):
        row, sampled = _gpu(gpu, every[gpu], inside, steady)
        if row.metrics and sampled < MIN_SAMPLED:
            warnings.append(
                f"The metrics of GPU {row.gpu} cover only {sampled:.0%} of its recorded time, "
                "so their means describe only that part."
            )
        rows.append(row)
    return rows, warnings


def idle_calls(steady: SteadyState) -> list[IdleCall]:
    idle: Counter[str] = Counter()
    for track in steady.gpus:
        idle.update({name: int(row["total"].sum()) for name, row in track.idle_calls.items()})
    if idle:
        idle[NO_CALL] = steady.time("idle") - idle.total()
    return [IdleCall(name, ns) for name, ns in idle.most_common() if ns > 0]


def mean_metrics(sums: dict[str, Integers]) -> dict[str, float]:
    """From each metric's sum of value * time, and its time."""
    return {
        m: round(float(sums[m][0] / sums[m][1]), 2) for m in METRICS if m in sums and sums[m][1]
    }


def _parts_by_gpu(parts: list[Part]) -> dict[GpuId, list[Part]]:
    """All segments of the GPU's host and rank, also those in which it did nothing."""
    of_rank: dict[GpuId, list[Part]] = defaultdict(list)
    for part in parts:
        of_rank[part.id_of(None)].append(part)
    return {p.id_of(number): of_rank[p.id_of(None)] for p in parts for number in p.summary.gpus}


def _is_active(part: Part, number: int) -> bool:
    return number in part.summary.gpus and part.summary.gpus[number].pid is not None


def _gpu(key: GpuId, parts: list[Part], inside: Spans, steady: SteadyState) -> tuple[Gpu, float]:
    """With the share of its time that has samples."""
    number, name, span, busy = key.gpu or 0, "", 0, np.zeros(len(USES) - 1, np.int64)
    active = [part for part in parts if _is_active(part, number)]
    metrics: dict[str, Integers] = {}
    recorded = 0
    for part in parts:
        counted = inside[id(part), number]
        throughout = len(counted) == 3
        if _is_active(part, number):
            span += int(part.summary.gpus[number].parts_ns[counted].sum())
        elif throughout and active and not any(map(part.is_beside, active)):
            span += round((part.summary.seconds or 0) * 1e9)
        if (gpu := part.summary.gpus.get(number)) and (gpu.pid is not None or throughout):
            name = name or gpu.device.name
            busy += gpu.busy_ns
            recorded += int(gpu.parts_ns[counted].sum())
            for metric, sums in gpu.metrics.items():
                metrics[metric] = metrics.get(metric, 0) + sums[:, counted].sum(axis=1)
    tracks = [track for track in steady.gpus if track.id == key]
    uses = [sum(int(track.time(use).sum()) for track in tracks) for use in USES]
    compute, communication, copy = busy.tolist()
    times = span, compute, communication, copy, span - compute - communication - copy
    means, in_steady_state = mean_metrics(metrics), GpuTime(sum(uses), *uses)
    sampled = min((int(sums[1]) for sums in metrics.values()), default=0) / max(recorded, 1)
    return Gpu(number, name, *times, means, in_steady_state, key.host, key.rank), sampled
