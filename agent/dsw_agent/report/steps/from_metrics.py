"""Finds the steps in a GPU's metrics alone, where no kernel and no range is known.

Steps differ in how long the GPU waits, but not in what it computes. So the metrics are laid out
along the work done (the running sum of SM activity) instead of along time. There each step has the
same length and the same shape, whatever the CPU did meanwhile.

A layer repeats too, but not all the way through. So a period counts only if its typical turn
matches the whole recording, turn after turn. If none does, there are no steps.

The constants were tuned on the real metrics of three training jobs on an H100, and on metrics that
were computed from the kernels of 32 other real recordings.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, signal

from dsw_agent.report.summary.arrays import Floats, Integers

_ENOUGH_POINTS = 1 << 19  # along the work, unless the steps are too short for so few
_POINTS_PER_STEP = 24
_SHORTEST_STEP_SAMPLES = 10
_FEWEST_STEPS = 3
_DETAILS_PER_STEP = 40  # anything finer is smoothed away
_FAINTEST_SHAPE = 0.05  # a metric that varies by fewer than five points is mostly noise
_WAIT_WEIGHT = 0.5  # waits vary, so they decide only where the metrics have no shape
_ALIKE = 0.7  # the correlation of a turn with the typical one
_ALIKE_SHARE = 0.9  # of the turns
_DRIFT = 0.08  # how much one step's work may differ
_TRIES_PER_SCALE = 6
_PAUSE_PERCENT = 10
_LONGEST_PASS_NS = 2e9


def step_starts(times: Integers, sm: NDArray[Any], others: Sequence[NDArray[Any]]) -> Integers:
    """When each step began, and last when the last one ended. Empty if no loop is certain.

    The metrics are in percent, each for the period that begins at its time.
    """
    points = 2 * int(np.count_nonzero(sm[:-1]))
    if points < 2 * _FEWEST_STEPS * _SHORTEST_STEP_SAMPLES:
        return times[:0]
    if points <= _ENOUGH_POINTS:
        return _starts(times, sm, others, points)
    # With too few points, several steps look like one. A part, seen in full, tells the need.
    part = slice(len(times) // 2 - _ENOUGH_POINTS // 4, len(times) // 2 + _ENOUGH_POINTS // 4)
    if len(near := step_starts(times[part], sm[part], [each[part] for each in others])):
        needed = int(_POINTS_PER_STEP * (times[-1] - times[0]) / np.diff(near).mean())
        return _starts(times, sm, others, min(points, max(needed, _ENOUGH_POINTS)))
    starts = _starts(times, sm, others, _ENOUGH_POINTS)
    missed_in_part = 2 * _FEWEST_STEPS * np.diff(starts).max(initial=0) < np.ptp(times[part])
    return times[:0] if missed_in_part else starts


def _starts(
    times: Integers, sm: NDArray[Any], others: Sequence[NDArray[Any]], points: int
) -> Integers:
    lengths = np.diff(times).astype(float)
    work = _running(sm[:-1] * lengths)
    marks = np.linspace(0, work[-1], points + 1)

    def along_work(values: Floats) -> Floats:
        totals: Floats = np.interp(marks, work, _running(values * lengths)) / marks[1]
        return np.diff(totals)

    waits = 1 - 1 / np.maximum(1, 100 * along_work(np.ones(len(lengths))))
    metrics = [along_work(sm[:-1] * (metric[:-1] / 100)) for metric in (sm, *others)]
    shape = np.array([*map(_scaled, metrics), _WAIT_WEIGHT * _scaled(waits)])
    for period in _periods(shape):
        if len(places := _turns(_smoothed(shape, period), waits, period)):
            starts: Integers = np.interp(marks[places], work, times - times[0]).astype(np.int64)
            starts = _without_odd_ends(starts + times[0])
            return starts if _can_be_steps(starts, times, sm) else times[:0]
    return times[:0]


def _without_odd_ends(starts: Integers) -> Integers:
    """A first or last turn that is far longer than all others holds the job's start or end."""
    lengths = np.diff(starts)
    first, last = lengths[[0, -1]] > 2 * lengths[1:-1].max(initial=0)
    return starts[int(first) : len(starts) - int(last)] if len(lengths) > _FEWEST_STEPS else starts


def _can_be_steps(starts: Integers, times: Integers, sm: NDArray[Any]) -> bool:
    """A short stretch in which the GPU never pauses may lie inside one pass through a model."""
    if np.median(np.diff(starts)) < _SHORTEST_STEP_SAMPLES * np.median(np.diff(times)):
        return False
    pauses = np.minimum.reduceat(sm, np.searchsorted(times, starts))[:-1] < _PAUSE_PERCENT
    return bool(pauses.mean() >= 0.5 or starts[-1] - starts[0] >= _LONGEST_PASS_NS)


def _periods(shape: Floats) -> Iterator[int]:
    """The distances at which the shape repeats about as well as at any other, shortest first."""
    longest, low = shape.shape[1] // _FEWEST_STEPS, 4
    while low < longest:
        likeness = _likeness(_smoothed(shape, 2 * low))[: longest + 1]
        peaks, _ = signal.find_peaks(likeness, height=0.4, prominence=0.3, wlen=8 * low)
        least = 1 - 1.5 * (1 - likeness[peaks].max(initial=0)) - 0.05
        found = peaks[(peaks >= low) & (peaks < 4 * low) & (likeness[peaks] >= least)]
        for period in found[:_TRIES_PER_SCALE].tolist():
            if not _is_multiple(likeness, period):
                yield period
        low *= 4


def _is_multiple(likeness: Floats, period: int) -> bool:
    """Whether it is several turns of a shorter loop, which was too uneven to be followed."""
    nearby = ndimage.maximum_filter1d(likeness[: period + 1], 3)
    for turns in range(2, min(period // 4, 2 * _DETAILS_PER_STEP) + 1):
        if nearby[np.arange(1, turns) * period // turns].min() >= _ALIKE * likeness[period]:
            return True
    return False


def _likeness(shape: Floats) -> Floats:
    """Its correlation with itself, at each distance."""
    count = shape.shape[1]
    size = fft.next_fast_len(2 * count)
    products = fft.irfft((np.abs(fft.rfft(shape, size)) ** 2).sum(axis=0), size)[:count]
    energy = _running((shape**2).sum(axis=0))
    return _ratio(products, energy[:0:-1] * (energy[-1] - energy[:-1]))


def _turns(shape: Floats, waits: Floats, period: int) -> Integers:
    """The places where turns begin and end, or none if the turns are not alike."""
    count = shape.shape[1]
    # A turn begins where the GPU waits least. At a gap, a tiny error would move it between steps.
    around = slice((first := count // 2 - period), first + period)
    first += int(np.argmin(ndimage.uniform_filter1d(waits, period // 10 + 1)[around]))
    typical = shape[:, first : first + period]
    for _ in range(2):  # the turn in the middle may be an odd one
        matches = _matches(shape, typical)
        places = _follow(matches, first, period)
        typical = np.median([shape[:, place : place + period] for place in places], axis=0)
    alike = matches[places] >= _ALIKE
    if len(places) < _FEWEST_STEPS or alike.mean() < _ALIKE_SHARE:
        return places[:0]
    first_alike, last_alike = np.flatnonzero(alike)[[0, -1]]
    return np.append(places[first_alike : last_alike + 1], places[last_alike] + period)


def _matches(shape: Floats, turn: Floats) -> Floats:
    """The correlation of the turn with the stretch that begins at each place."""
    period = turn.shape[1]
    turn = turn - turn.mean(axis=1, keepdims=True)
    products = signal.fftconvolve(shape, turn[:, ::-1], "valid", axes=1).sum(axis=0)
    energy = _running((shape**2).sum(axis=0))
    return _ratio(products, (energy[period:] - energy[:-period]) * (turn**2).sum())


def _follow(matches: Floats, first: int, period: int) -> Integers:
    """From one turn to the next, in both directions, each time to the best match nearby."""
    slack, places = max(1, round(_DRIFT * period)), [first]
    for stride in (period, -period):
        place = first
        while 0 <= place + stride < len(matches):
            low = max(0, place + stride - slack)
            places.append(place := low + int(np.argmax(matches[low : place + stride + slack + 1])))
    return np.sort(places)


def _scaled(values: Floats) -> Floats:
    spread = float(values.std())
    scale = 1 / max(spread, _FAINTEST_SHAPE) if spread > _FAINTEST_SHAPE / 2 else 0.0
    return (values - float(values.mean())) * scale


def _smoothed(shape: Floats, period: int) -> Floats:
    smooth: Floats = ndimage.uniform_filter1d(shape, max(3, period // _DETAILS_PER_STEP), axis=1)
    return smooth


def _running(values: Floats) -> Floats:
    return np.concatenate([[0], np.cumsum(values)])


def _ratio(products: Floats, energies: Floats) -> Floats:
    return products / np.sqrt(np.maximum(energies, 1e-9))
