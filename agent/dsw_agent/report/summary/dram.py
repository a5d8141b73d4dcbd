"""The activity of each kernel on one GPU: sampled, fitted, and whether the fit can be trusted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from dsw_agent.report.model import DRAM_METRICS, READ, SM, TENSOR, WRITE, Bandwidth
from dsw_agent.report.summary.arrays import Integers, Numbering, running_total, slices
from dsw_agent.report.summary.mixture import Activity, Estimate, Mixture, Rate
from dsw_agent.report.summary.samples import Samples

MIN_PERIODS = 50
# Two standard errors must be within the greater of these.
TOLERANCE_POINTS = 1.0
TOLERANCE_SHARE = 0.05
# The model's error and two standard errors together must be within these points.
MAX_ERROR = {READ: 5, WRITE: 12, SM: 12, TENSOR: 12}
LIMITING_PERCENT = 60


class _Sums(NamedTuple):
    """Over the launches of one name."""

    launches: int
    total_ns: int
    concurrent_ns: int
    launches_sampled: int
    samples: int
    reads: int
    writes: int


class Traffic(Struct):
    names: list[str] = []
    gpu_guessed: bool = False
    sums: dict[str, Integers] = {}  # as `_Sums`
    mixture: Mixture = field(default_factory=Mixture)

    def measure(self, samples: Samples, launches: Activity, transfers: Activity) -> None:
        """Take in one segment, whose events refer to `self.names`."""
        self.mixture.add(samples, (launches, transfers), len(self.names))
        shared_by = _shared_time(launches)
        reads, writes = (running_total(samples.values[metric]) for metric in DRAM_METRICS)
        table = np.zeros((len(_Sums._fields), len(self.names)), np.int64)
        for part in slices(len(launches.names)):
            starts, ends, names = (column[part] for column in launches)
            # NVIDIA's way: a sample belongs to every launch that its timestamp falls in.
            first = np.searchsorted(samples.times, starts)
            after = np.searchsorted(samples.times, ends, side="right")
            columns = (
                np.ones_like(starts),
                ends - starts,
                shared_by(ends) - shared_by(starts),
                np.minimum(after - first, 1),
                after - first,
                reads[after] - reads[first],
                writes[after] - writes[first],
            )
            for sums, values in zip(table, columns, strict=True):
                np.add.at(sums, names, values)
        rows = zip(self.names, table.T, strict=True)
        self.sums = {name: sums for name, sums in rows if sums[0]}  # transfers get no row

    def merge(self, other: "Traffic") -> None:
        numbering = Numbering[str]()
        renumbered = numbering.of([*self.names, *other.names])[len(self.names) :]
        self.names = list(numbering)
        self.mixture.merge(other.mixture, renumbered, len(self.names))
        self.gpu_guessed |= other.gpu_guessed
        for name, sums in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + sums

    def bandwidths(self, gpu: int, peak: int) -> list[Bandwidth]:
        rates = self.mixture.solve(len(self.names))
        return [
            self._bandwidth(name, gpu, peak, rates.get(number))
            for number, name in enumerate(self.names)
            if name in self.sums
        ]

    def _bandwidth(self, name: str, gpu: int, peak: int, rate: Rate | None) -> Bandwidth:
        sums = _Sums(*self.sums[name].tolist())
        problem = self._problem(rate)
        estimates = rate.estimates if rate else {}
        read, write = (estimates[metric].value if rate else None for metric in DRAM_METRICS)
        trusted = {
            metric: round(min(estimate.value, 100), 3)
            for metric, estimate in estimates.items()
            if problem is None and _error(estimate) <= MAX_ERROR[metric]
        }
        return Bandwidth(
            name=name,
            gpu=gpu,
            count=sums.launches,
            total_ns=sums.total_ns,
            launches_sampled=sums.launches_sampled,
            concurrent_share=round(sums.concurrent_ns / max(sums.total_ns, 1), 6),
            sampled_read_percent=round(sums.reads / sums.samples, 6) if sums.samples else None,
            sampled_write_percent=round(sums.writes / sums.samples, 6) if sums.samples else None,
            fitted_read_percent=read and round(read, 3),
            fitted_write_percent=write and round(write, 3),
            fitted_read_bytes_per_second=_bytes(read, peak),
            fitted_write_bytes_per_second=_bytes(write, peak),
            fit_reliable=problem is None,
            fit_problem=problem,
            peak_bytes_per_second=peak or None,
            fitted_sm_percent=trusted.get(SM),
            fitted_tensor_percent=trusted.get(TENSOR),
            limited_by=_limit(trusted, TENSOR in estimates) if problem is None else None,
        )

    def _problem(self, rate: Rate | None) -> str | None:
        if self.gpu_guessed:
            return "gpu_unknown"
        if rate is None or rate.periods < MIN_PERIODS:
            return "too_brief"
        estimates = {metric: rate.estimates[metric] for metric in DRAM_METRICS}
        for value, standard_error, _ in estimates.values():
            if 2 * standard_error > max(TOLERANCE_POINTS, TOLERANCE_SHARE * value):
                return "uncertain"
            if value > 100 * (1 + TOLERANCE_SHARE):
                return "above_peak"
        if any(_error(estimate) > MAX_ERROR[metric] for metric, estimate in estimates.items()):
            return "model_error"
        return None


def _error(estimate: Estimate) -> float:
    return estimate.model_error + 2 * estimate.standard_error


def _limit(trusted: dict[str, float], tensor_recorded: bool) -> str | None:
    memory, tensor = trusted[READ] + trusted[WRITE], trusted.get(TENSOR, 0)
    if max(memory, tensor) >= LIMITING_PERCENT:
        return "memory" if memory >= tensor else "tensor"
    return None if tensor_recorded and TENSOR not in trusted else "neither"


def _bytes(percent: float | None, peak: int) -> int | None:
    return round(percent / 100 * peak) if peak and percent is not None else None


def _shared_time(launches: Activity) -> Callable[[Integers], Integers]:
    """A function that says for how long, up to each moment, several launches had run at once."""
    starts, ends = launches.starts, launches.ends
    # Two or more run from a launch's start until it, or all that began before it, has ended.
    shared_until = np.minimum(ends, _greatest_before(ends, starts[0]))
    shared_from = np.maximum(starts, _greatest_before(shared_until, starts[0]))
    lengths = np.maximum(shared_until - shared_from, 0)
    del shared_until
    # Those stretches are now in order and apart, so the time shared up to any moment is a sum.
    totals = np.cumsum(lengths)

    def shared_by(moments: Integers) -> Integers:
        last = np.searchsorted(shared_from, moments, side="right") - 1
        unreached = np.maximum(shared_from[last] + lengths[last] - moments, 0)
        shared: Integers = totals[last] - unreached
        return shared

    return shared_by


def _greatest_before(values: Integers, initial: int) -> Integers:
    return np.maximum.accumulate(np.concatenate([[initial], values[:-1]]))
