"""The Prometheus metrics, built from memory at each scrape. No label holds a user's text."""

import itertools
import typing
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from dsw_agent.broker import gaps, turns
from dsw_agent.broker.effects import Outcome
from dsw_agent.broker.state import Cause, State
from dsw_agent.daemon import status
from dsw_agent.daemon.detection import Detection
from dsw_agent.daemon.engine import Engine
from dsw_agent.daemon.metrics.sampler import Sampler
from dsw_agent.daemon.totals import Histogram, Totals
from dsw_agent.version import __version__

# Every series starts at 0, since `increase` cannot see the first step of one that appears late.
_CALL_RESULTS = {
    "pause": ("ok", "cooldown", "paused", "failed", "timeout"),
    "resume": ("ok", "not_paused", "failed", "timeout"),
    "status": ("collecting", "paused", "unknown", "timeout"),
}

Series = Mapping[tuple[str, ...], float]


class AgentCollector(Collector):
    def __init__(self, engine: Engine, detection: Detection) -> None:
        self._engine, self._detection = engine, detection

    def collect(self) -> Iterable[Metric]:
        engine = self._engine
        with engine.lock:
            now = engine.clock.now()
            return [
                *_gaps(engine.state, engine.totals, now),
                *_slots(engine.state, engine.totals, now),
                *_holds(engine.state, now),
                *self._host(engine.state, now),
                *_gpus(engine.sampler),
            ]

    def _host(self, state: State, now: float) -> Iterator[Metric]:
        current = status.monitor_state(state, self._detection.amperf_present)
        states: Series = {(name,): name == current for name in status.MONITOR_STATES}
        yield _gauge("monitor_state", "1 for AMPerf's current state.", states, "state")
        cooldown = status.cooldown_seconds(state, now)
        yield _gauge("cooldown_remaining_seconds", "Time until AMPerf may be paused.", cooldown)
        calls: Series = {
            (action, result): self._engine.calls[action, result]
            for action, results in _CALL_RESULTS.items()
            for result in results
        }
        yield _counter("amperf_calls", "Calls to amperfd.", calls, "action", "result")
        failing = bool(state.window and state.window.failed_resumes)
        yield _gauge("resume_failing", "1 while a resume has not brought monitoring back.", failing)
        writable = not self._engine.ledger.problem
        yield _gauge("ledger_writable", "0 while the ledger cannot be written.", writable)
        found = self._detection.inventory.gpus if self._detection.inventory else ()
        gpus: Series = {(str(gpu.index), gpu.uuid, gpu.name, gpu.architecture): 1 for gpu in found}
        yield _gauge("gpu_info", "The GPUs found.", gpus, "gpu", "uuid", "name", "architecture")
        yield _gauge("pause_required", "1 if slots need AMPerf paused.", state.need != "no_pause")
        yield _gauge("build_info", "The agent's version.", {(__version__,): 1}, "version")


def _gaps(state: State, totals: Totals, now: float) -> Iterator[Metric]:
    age = gaps.open_seconds(state, now)
    open_cause = state.gap.cause if state.gap else None
    # Rounded, since a counter that fell by a float's last bit would read as a reset.
    by_cause: Series = {
        (cause,): round(totals.gap_seconds.get(cause, 0) + (age if cause == open_cause else 0), 3)
        for cause in typing.get_args(Cause)
    }
    idle = round(totals.idle_seconds + gaps.idle_seconds(state, now), 3)
    yield _counter("monitoring_gap_seconds", "Time with no GPU monitoring.", by_cause, "cause")
    yield _counter("window_idle_seconds", "Time in the agent's gaps with no holder.", idle)
    yield _histogram("monitoring_gap_duration_seconds", "Finished gaps.", totals.gap_lengths)
    yield _gauge("monitoring_gap_current_seconds", "Age of the open gap, else 0.", age)
    left = gaps.budget_left_seconds(state, now)
    yield _gauge("gap_budget_remaining_seconds", "The gap budget that is left.", left)


def _slots(state: State, totals: Totals, now: float) -> Iterator[Metric]:
    oldest = now - first.asked_at if (first := turns.first_in_line(state, now)) else 0
    outcomes: Series = {(name,): totals.slots.get(name, 0) for name in typing.get_args(Outcome)}
    yield _gauge("slots_active", "Slots held.", len(state.holders))
    yield _gauge("queue_length", "Requests waiting.", len(state.queue))
    yield _gauge("queue_oldest_wait_seconds", "How long the first in line has waited.", oldest)
    yield _counter("slots", "Requests that have ended.", outcomes, "outcome")
    yield _histogram("slot_wait_seconds", "Time from request to grant.", totals.waits)


def _holds(state: State, now: float) -> Iterator[Metric]:
    left, plan = max(0, state.hold.until - now) if state.hold else 0, state.planned_hold
    wait = max(0, plan.starts_at - now) if plan else 0
    length = round(plan.hold.until - plan.starts_at, 3) if plan else 0
    yield _gauge("hold_remaining_seconds", "Time until the owner's hold ends, else 0.", left)
    yield _gauge("planned_hold_starts_in_seconds", "Time until a planned hold, else 0.", wait)
    yield _gauge("planned_hold_duration_seconds", "The planned hold's length, else 0.", length)


def _gpus(sampler: Sampler) -> Iterator[Metric]:
    sample = sampler.latest
    for name, meaning, by_uuid in (
        ("gpu_utilization_ratio", "Share of time in which a kernel ran", sample.utilization_ratio),
        ("gpu_memory_used_bytes", "GPU memory in use", sample.memory_used_bytes),
        ("gpu_power_watts", "The GPU's power draw", sample.power_watts),
    ):
        values: Series = {
            (str(gpu.index), gpu.uuid): by_uuid[gpu.uuid]
            for gpu in sampler.gpus
            if gpu.uuid in by_uuid
        }
        yield _gauge(name, f"{meaning}. From NVML, only during a gap.", values, "gpu", "uuid")


def _gauge(name: str, meaning: str, value: float | Series, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"dsw_agent_{name}", meaning, labels=labels), value)


def _counter(name: str, meaning: str, value: float | Series, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"dsw_agent_{name}", meaning, labels=labels), value)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, value: float | Series) -> Metric:
    for labels, number in (value if isinstance(value, Mapping) else {(): value}).items():
        family.add_metric(labels, float(number))
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    counts = itertools.accumulate(histogram.counts.get(index, 0) for index in range(len(bounds)))
    buckets = list(zip(bounds, counts, strict=True))
    return HistogramMetricFamily(f"dsw_agent_{name}", meaning, buckets, histogram.total)
