"""How busy was each GPU over the whole run?"""

from collections.abc import Mapping, Sequence

import numpy as np

from dsw_agent.report.answers.recording import Part
from dsw_agent.report.model import Activity, Utilization
from dsw_agent.report.read.attach import LONGEST_READING_SECONDS, Watched
from dsw_agent.report.summary.arrays import Floats
from dsw_agent.report.summary.busy import Busy

_POINTS = 500


def number_as_nvml_does(parts: list[Part], watched: Watched) -> None:
    """nsys has its own numbers for the GPUs. Their bus ids tell which is which."""
    numbers = {gpu.bus_id[-12:].lower(): number for number, gpu in watched.gpus.items()}
    numbers.pop("", None)
    for summary in (part.summary for part in parts):
        new = {
            old: numbers.get(gpu.device.bus_id[-12:].lower()) for old, gpu in summary.gpus.items()
        }
        if len(new) == len(watched.gpus) == 1:
            new = dict(zip(new, watched.gpus, strict=True))
        known = {old: number for old, number in new.items() if number is not None}
        if known:  # nsys may have recorded other people's GPUs too
            summary.gpus = {number: summary.gpus[old] for old, number in known.items()}
            summary.timelines = [each for each in summary.timelines if each.gpu in known]
            for timeline in summary.timelines:
                timeline.gpu = known[timeline.gpu or 0]


def busy_by_gpu(parts: list[Part]) -> dict[int, list[Busy]]:
    found: dict[int, list[Busy]] = {}
    for part in parts:
        for number, gpu in part.summary.gpus.items():
            if gpu.busy:
                found.setdefault(number, []).append(gpu.busy)
    return found


def utilization(watched: Watched) -> list[Utilization]:
    def of(values: Floats, summed_up: str, scale: float = 1) -> float | None:
        known = values[np.isfinite(values)]
        return round(float(getattr(known, summed_up)()) * scale, 1) if len(known) else None

    return [
        Utilization(
            gpu=number,
            name=gpu.name,
            mean_percent=of(gpu.utilization_percent, "mean"),
            peak_memory_bytes=of(gpu.memory_mib, "max", 2**20),
            mean_power_watts=of(gpu.power_watts, "mean"),
        )
        for number, gpu in watched.gpus.items()
    ]


def over_time(watched: Watched, busy: Mapping[int, Sequence[Busy]]) -> Activity | None:
    """From the metrics where there are any, and from NVML in between."""
    segments = [segment for each in busy.values() for segment in each]
    moments = [time for segment in segments for time in (segment.started, segment.ended)]
    moments += [watched.started, watched.ended] * bool(watched.started)
    if not moments or max(moments) <= min(moments):
        return None
    edges = np.linspace(min(moments), max(moments), _POINTS + 1)
    activity = Activity(min(moments), max(moments), {})
    for gpu in sorted({*watched.gpus, *busy}):
        busy_seconds, known_seconds = np.zeros(_POINTS), np.zeros(_POINTS)
        for segment in busy.get(gpu, ()):
            sums = _sums(segment.edges, segment.sampled_percent, edges)
            busy_seconds, known_seconds = busy_seconds + sums[0], known_seconds + sums[1]
        if readings := watched.gpus.get(gpu):
            sums = _sums(readings.times, readings.utilization_percent[1:], edges)
            use = known_seconds < 0.9 * sums[1]
            busy_seconds[use], known_seconds[use] = sums[0][use], sums[1][use]
        pairs = zip(busy_seconds.tolist(), known_seconds.tolist(), strict=True)
        activity.percent[gpu] = [round(b / known) if known > 1e-6 else None for b, known in pairs]
    return activity


def _sums(times: Floats, percent: Floats, edges: Floats) -> tuple[Floats, Floats]:
    """Between each two edges: the sum of percent * time, and the time that has a value."""
    seconds = np.diff(times)
    seconds = seconds * (np.isfinite(percent) & (seconds <= LONGEST_READING_SECONDS))
    totals = (np.append(0, np.cumsum(each)) for each in (np.nan_to_num(percent) * seconds, seconds))
    weighted, known = (np.diff(np.interp(edges, times, each)) for each in totals)
    return weighted, known
