"""One GPU over the whole segment, start-up included: its time, its ranges and its metrics."""

import numpy as np

from dsw_agent.report.model import DRAM_METRICS
from dsw_agent.report.read.events import Events
from dsw_agent.report.read.work import COPY, UNKNOWN, Work
from dsw_agent.report.summary import mixture
from dsw_agent.report.summary.arrays import Integers, Mask, Numbering, sums_by
from dsw_agent.report.summary.dram import Traffic
from dsw_agent.report.summary.intervals import Union
from dsw_agent.report.summary.samples import SAMPLED, Samples
from dsw_agent.report.summary.segment import Device, Gpu

IDLE_KEYS = ("idle_before", "idle_during", "idle_after")  # as BEFORE, DURING and AFTER


def of_work(events: Events, work: Work) -> Gpu:
    samples = events.samples[work.gpu]() if work.gpu in events.samples else None
    gpu = _described(events, work.gpu, _parts(events, work.first, work.last), samples)
    gpu.pid = work.pids[0]
    for pid in events.tree.threads.keys() & work.pids:
        _attribute_launches(gpu, events, work, pid, samples)
    if samples is not None and not events.samples_joined:
        gpu.traffic = _traffic(events, work, samples)
    return gpu


def of_samples(events: Events, number: int, samples: Samples) -> Gpu:
    """For a recording with no kernels and no copies."""
    first = int(samples.times[0])
    return _described(events, number, _parts(events, first, first), samples)


def charge_idle_time(gpu: Gpu, events: Events, work: Work, busy: Union) -> None:
    """To the main threads of the processes that have most of their work on this GPU."""
    main_gpu = {pid: number for (number, pid), _ in reversed(events.work.most_common())}
    parts = _parts(events, work.first, work.last)
    for pid in work.pids:
        if main_gpu[pid] == work.gpu and (calls := events.tree.threads.get(pid, {}).get(pid)):
            for key, since, until in zip(IDLE_KEYS, parts, parts[1:], strict=False):
                idle = busy.uncovered(
                    calls.starts.clip(since, until), calls.ends.clip(since, until)
                )
                _add(gpu.ranges, {key: sums_by(calls.paths, idle, len(events.tree.paths))})


def _described(events: Events, number: int, parts: Integers, samples: Samples | None) -> Gpu:
    gpu = Gpu(events.devices.get(number, Device()), np.diff(parts))
    if samples is not None:
        sums = samples.sums(parts[:-1], parts[1:])
        gpu.metrics = {m: np.stack([sums[m], sums[SAMPLED]]) for m in samples.values}
    return gpu


def _parts(events: Events, first: int, last: int) -> Integers:
    """The segment's start, the GPU's first and last activity, and the segment's end."""
    since, until = events.recorded or (first, last)
    return np.array([min(since, first), first, last, max(until, last)])


def _attribute_launches(
    gpu: Gpu, events: Events, work: Work, pid: int, samples: Samples | None
) -> None:
    pieces = work.pieces("kind", "pid", "launched")
    rows = np.concatenate(
        [(work.uses[kinds] != COPY) & (pids == pid) & (at != UNKNOWN) for kinds, pids, at in pieces]
    )
    starts, ends = work.load("start", rows), work.load("end", rows)
    values = {"kernel_ns": ends - starts, "launches": np.ones_like(starts)}
    if samples is not None:
        values |= samples.sums(starts, ends)
    times, tids = work.load("launched", rows), work.load("tid", rows)
    _add(gpu.ranges, events.tree.launched_in(pid, times, tids, values))


def _traffic(events: Events, work: Work, samples: Samples) -> Traffic | None:
    is_copy: Mask = (work.uses == COPY)[work.load("kind")]
    if is_copy.all() or not set(DRAM_METRICS) <= samples.values.keys():
        return None
    names = Numbering[str]()
    numbers = names.of(kind.name for kind in work.kinds).astype(np.int32)
    launches, copies = (
        mixture.Activity(
            work.load("start", rows), work.load("end", rows), numbers[work.load("kind", rows)]
        )
        for rows in (~is_copy, is_copy)
    )
    traffic = Traffic(list(names), gpu_guessed=events.gpus_guessed)
    traffic.measure(samples, launches, copies)
    return traffic


def _add(totals: dict[str, Integers], more: dict[str, Integers]) -> None:
    for key, values in more.items():
        totals[key] = totals.get(key, 0) + values
