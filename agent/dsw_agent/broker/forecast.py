"""Estimates for those who wait: the same machine, run forward on a copy of the state.

The forecast assumes that every holder uses all its time and that AMPerf answers at once, so a
slot often comes sooner than it says.
"""

import copy
import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator

from dsw_agent.broker import events, gaps, machine, planned, turns, windows
from dsw_agent.broker.effects import Grant
from dsw_agent.broker.state import Reading, Request, State

# A step can look at every request. The copy sees only this many at a time, so that the cost of a
# forecast grows with the queue's length and not with its square.
LOOKAHEAD_REQUESTS = 32


@dataclasses.dataclass(frozen=True)
class Estimate:
    id: int
    position: int
    eta_seconds: float | None  # None behind a holder that has no deadline
    reason: str
    fits_seconds: float | None
    could_share: bool  # it would have its slot now, if it had named a free GPU


def forecast(state: State, now: float, gpus: Collection[str] = ()) -> list[Estimate]:
    reason, first = _reason(state, now), turns.first_in_line(state, now)
    granted_at, fits = _run_forward(state, now)
    if reason == "budget" and first and now >= state.cooldown_until:
        fits[first.id] = gaps.affordable_pause_seconds(state, now) - state.rules.margin_seconds
    late = _after_planned_hold(state, granted_at, now)
    fits |= dict.fromkeys(late, _seconds_before_planned_hold(state, now))
    could_share = _could_share(state, gpus, now)
    return [
        Estimate(
            id_,
            position,
            granted_at[id_] - now if id_ in granted_at else None,
            "hold" if id_ in late else reason,
            fits[id_] if fits.get(id_, 0) > 0 else None,
            id_ == could_share,
        )
        for position, id_ in enumerate(state.queue, 1)
    ]


def _after_planned_hold(state: State, granted_at: dict[int, float], now: float) -> set[int]:
    """Those who do not fit before it, now or by the time that their turn comes."""
    if not (plan := state.planned_hold):
        return set()
    late = {id_ for id_, at in granted_at.items() if at >= plan.starts_at}
    return late | (state.queue.keys() - {request.id for request in turns.line(state, now)})


def _seconds_before_planned_hold(state: State, now: float) -> float:
    """The longest time that would be granted at once."""
    if state.hold or state.holders or turns.first_in_line(state, now):
        return 0
    until = planned.last_start_at(state, 0) - 1  # it rounds a slot up to whole seconds
    if window := state.open_window:
        return min(until, turns.usable_until(state.rules, window)) - now
    cooling = state.need != "no_pause" and (state.window or now < state.cooldown_until)
    return 0 if cooling else until - now


def _run_forward(state: State, now: float) -> tuple[dict[int, float], dict[int, float]]:
    """By request: when it is granted, and the time that is left for one that misses this window."""
    granted_at: dict[int, float] = {}
    fits: dict[int, float] = {}
    future = _copy(state)
    window = None if state.hold else future.open_window
    for event, at in _ideal_events(future, iter(state.queue.values()), now):
        for effect in machine.step(future, event, at):
            if isinstance(effect, Grant):
                granted_at[effect.holder.request.id] = at
        if window and (first := turns.first_in_line(future, at)) and not future.recovering:
            closed = window.phase != "open"
            if closed or any(turns.with_free_gpus(future, [first])):
                until = min(
                    turns.usable_until(state.rules, window), planned.last_start_at(state, 0)
                )
                fits.setdefault(first.id, until - at)
        window = window if window and window.phase == "open" else None
    return granted_at, fits


def _could_share(state: State, gpus: Collection[str], now: float) -> int | None:
    """Only the first request that names no GPUs can, since it blocks all behind it."""
    ahead: list[Request] = []
    for request in turns.line(state, now):
        if request.gpus is None:
            lines = ([*ahead, dataclasses.replace(request, gpus=(gpu,))] for gpu in gpus)
            return request.id if any(turns.due(state, line, now) for line in lines) else None
        ahead.append(request)
    return None


def _reason(state: State, now: float) -> str:
    request = turns.first_in_line(state, now)
    if state.hold:
        return "hold"
    if state.holders:
        return "recovering" if state.recovering else "busy"
    if state.need == "undecided":
        return "detecting"
    if state.external:
        return "external"
    if state.window and state.window.failed_resumes:
        return "resuming"
    if windows.is_pausing(state, now):
        return "pausing"
    if request and windows.affordable_at(state, request, now) > max(now, state.cooldown_until):
        return "budget"
    return "cooldown"


def _copy(state: State) -> State:
    """With an empty queue. Requests are frozen, so they are not copied."""
    fields = {f.name: getattr(state, f.name) for f in dataclasses.fields(state)}
    fields |= {"queue": OrderedDict(), "give_up_at": {}}
    future = State(**{name: copy.copy(value) for name, value in fields.items()})
    future.holders = {id_: copy.copy(holder) for id_, holder in state.holders.items()}
    if future.external and future.gap:
        # Someone else's pause is assumed to last as long as a pause can.
        future.external.expires_by = future.gap.started_at + state.rules.max_pause_seconds
        windows.start_cooldown(future, future.external.expires_by)
    return future


def _ideal_events(
    state: State, waiting: Iterator[Request], now: float
) -> Iterator[tuple[events.Event, float]]:
    def refill() -> bool:
        room = LOOKAHEAD_REQUESTS - len(state.queue)
        state.queue.update((request.id, request) for request in itertools.islice(waiting, room))
        return bool(state.queue)

    refill()
    yield events.Woke(), now
    while refill():
        if event := _immediate_event(state):
            yield event, now
        elif (wake_at := machine.wake_at(state, now)) is not None:
            now = wake_at
            yield events.Woke(), now
        else:
            return


def _immediate_event(state: State) -> events.Event | None:
    if call := state.call:
        status: Reading = "paused" if state.open_window else "collecting"
        return events.Answered(call.serial, status if call.action == "status" else "ok")
    for id_, holder in state.holders.items():
        if holder.reclaim_by is not None:
            return events.Reclaimed(id_)
        if holder.told_at is not None and not holder.overran:
            return events.Left(id_)
    return None
