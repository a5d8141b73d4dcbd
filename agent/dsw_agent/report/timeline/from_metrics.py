"""A GPU's timeline where only its metrics were recorded. Each sample's time gets a few labels."""

import numpy as np

from dsw_agent.report.model import BUSY, PCIE, READ, SM, TENSOR, WRITE
from dsw_agent.report.summary.arrays import Floats, Integers, Mask
from dsw_agent.report.summary.busy import (
    IDLE_PERCENT,
    NOT_SAMPLED,
    STALL_SECONDS,
    WORKING_SHARE,
    Busy,
)
from dsw_agent.report.summary.dram import LIMITING_PERCENT
from dsw_agent.report.summary.samples import SAMPLED, Samples
from dsw_agent.report.summary.segment import MAX_BLOCKS, USES, Gpu, Role, Summary, Timeline
from dsw_agent.report.timeline.idle import LONG_NS

_COPYING_PERCENT = 10  # of the bus's peak; launches alone show 1
_TENSOR_PERCENT = 10  # these two are of the time in which a kernel runs
_FEW_SMS_PERCENT = 50
_BIN_NS, _MOST_BINS = 1_000_000, 1 << 17


def add(summary: Summary, number: int, gpu: Gpu, samples: Samples) -> None:
    """Fill in `gpu` and give it a timeline. All sampled time counts, since no start-up shows."""
    from dsw_agent.report.steps.from_metrics import step_starts  # its part of scipy loads slowly

    if SM not in samples.values:
        return
    others = [samples.values[name] for name in (TENSOR, READ, WRITE) if name in samples.values]
    starts = step_starts(samples.times, samples.values[SM], others)
    timeline = _cells(number, samples, starts)
    shares = _shares(samples)
    for label, share in shares.items():
        timeline.time[label] = np.diff(_until(samples, share, timeline.edges)).round().astype(int)
        if (use := USES.index(label.partition("/")[0])) < len(gpu.busy_ns):
            gpu.busy_ns[use] += timeline.time[label].sum()
    gpu.pid, gpu.parts_ns = 0, np.array([0, samples.periods.sum(), 0])
    sums = samples.sums(samples.times[[0, 0, -1]], samples.times[[0, -1, -1]])
    gpu.metrics = {name: np.stack([sums[name], sums[SAMPLED]]) for name in samples.values}
    if gpu.busy_ns.sum() < WORKING_SHARE * gpu.parts_ns.sum():  # findings pass over such a GPU
        timeline.time = {name: ns for name, ns in timeline.time.items() if name.startswith("idle")}
    if summary.started is not None:
        idle = sum(share for label, share in shares.items() if label.startswith("idle"))
        gpu.busy = _busy(samples, 1 - np.asarray(idle), summary.started - summary.origin_ns / 1e9)
    summary.timelines.append(timeline)


def _cells(number: int, samples: Samples, starts: Integers) -> Timeline:
    first, last = samples.times[[0, -1]].tolist()
    if len(starts):
        longest = int(np.diff(starts).max())  # the recording has cut a step at each end
        before, after = max(first, starts[0] - longest), min(last, starts[-1] + longest)
        edges = np.concatenate([[first, before], starts, [after, last]])
        roles = np.full(len(edges) - 1, Role.STEP)
        roles[[0, 1, -2, -1]] = Role.NO_LOOP, Role.FRINGE, Role.FRINGE, Role.NO_LOOP
        size = min(MAX_BLOCKS, count := len(starts) - 1)
        blocks = np.concatenate([[0, 1], 2 + np.arange(size + 1) * count // size, [count + 3]])
    else:
        edges = np.linspace(first, last, MAX_BLOCKS + 1).astype(np.int64)
        roles, blocks = np.full(MAX_BLOCKS, Role.NO_LOOP), np.arange(MAX_BLOCKS)
    return Timeline(
        gpu=number,
        pid=0,
        step="step" if len(starts) else None,
        source="metrics",
        edges=edges,
        roles=roles.astype(np.int8),
        numbers=np.full(len(roles), -1),
        blocks=blocks,
    )


def _shares(samples: Samples) -> dict[str, Floats]:
    """By label, its share of each sample's period. Kernels come before copies, as in a trace."""
    percent = {name: values[:-1].clip(0, 100) for name, values in samples.values.items()}
    none = np.zeros(len(samples.periods), np.int16)
    busy = np.maximum(percent.get(BUSY, none), percent[SM]).astype(np.float32)
    kinds = {
        "memory": percent.get(READ, none) + percent.get(WRITE, none)
        >= LIMITING_PERCENT / 100 * busy,
        "tensor": percent.get(TENSOR, none) >= _TENSOR_PERCENT / 100 * busy,
        "few_sms": percent[SM] < _FEW_SMS_PERCENT / 100 * busy,
        "unknown": np.ones(len(busy), bool),
    }
    copies = np.maximum(*(percent.get(name, none) for name in PCIE)) >= _COPYING_PERCENT
    gaps = _gap_lengths(samples, (busy <= IDLE_PERCENT) & ~copies)
    waits = {
        "copy/pcie": copies,
        "idle/stall": gaps >= STALL_SECONDS * 1e9,
        "idle/long": gaps >= LONG_NS,
        "idle/short": np.ones(len(busy), bool),
    }
    shares = {}
    for share, labels in (
        (busy / 100, {f"compute/{kind}": where for kind, where in kinds.items()}),
        (1 - busy / 100, waits),
    ):
        for label, where in labels.items():  # the first that fits takes the time
            shares[label], share = share * where, share * ~where
    return shares


def _gap_lengths(samples: Samples, idle: Mask) -> Integers:
    """For each idle sample, the length of the gap that it lies in."""
    bounds = np.flatnonzero(np.diff(idle, prepend=~idle[0], append=~idle[-1]))
    sampled = np.append(0, np.cumsum(samples.periods))
    lengths: Integers = np.repeat(np.diff(sampled[bounds]), np.diff(bounds)) * idle
    return lengths


def _until(samples: Samples, share: Floats, moments: Integers) -> Floats:
    """The time with this share before each moment."""
    totals = np.append(0, np.cumsum(share * samples.periods))
    until: Floats = np.interp(moments - samples.times[0], samples.times - samples.times[0], totals)
    return until


def _busy(samples: Samples, share: Floats, zero: float) -> Busy:
    first, last = samples.times[[0, -1]].tolist()
    bin_ns = max(_BIN_NS, (last - first) // _MOST_BINS)
    edges = np.arange(first, last + bin_ns, bin_ns)
    busy, sampled = (np.diff(_until(samples, each, edges)) for each in (share, share * 0 + 1))
    percent = np.where(sampled > 0, np.round(100 * busy / np.maximum(sampled, 1)), NOT_SAMPLED)
    return Busy(zero + first / 1e9, bin_ns / 1e9, percent.astype(np.uint8))
