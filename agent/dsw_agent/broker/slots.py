"""A slot, from its grant until it ends. Each holder is stopped and evicted on its own."""

import math
from collections.abc import Iterator

from dsw_agent.broker import gaps, planned, turns
from dsw_agent.broker.effects import (
    Dismiss,
    Effects,
    GapServed,
    Grant,
    Log,
    Outcome,
    RequestEnded,
    Stop,
)
from dsw_agent.broker.state import Holder, Order, Request, State, Window
from dsw_agent.units import format_duration


def grant(state: State, request: Request, now: float) -> Effects:
    rules = state.rules
    window = None if state.need == "no_pause" else state.open_window
    lengths = (None if request.time == "max" else request.time, rules.max_time_seconds)
    limits = [now + seconds for seconds in lengths if seconds]
    if window:
        limits.append(turns.usable_until(rules, window))
    if state.planned_hold:
        limits.append(planned.clear_by(state, window is not None) - rules.margin_seconds)
    holder = state.holders[request.id] = Holder(
        request,
        granted_at=now,
        stop_at=min(limits, default=None),
        in_window=window is not None,
        margin_seconds=rules.margin_seconds,
        evict_after_seconds=rules.evict_after_seconds,
    )
    length = f"for {format_duration(min(limits) - now)}" if limits else "with no deadline"
    turn = f"its GPUs are free ({', '.join(request.gpus)})" if request.gpus else "it is first"
    why = f"{turn}, and {'it fits the window' if window else 'no pause is needed'}"
    yield Log(f"Granted slot {request.id} to {request.who} {length}: {why}.")
    if window and state.gap:
        yield GapServed(state.gap, request)
    yield Grant(holder)


def stop(holder: Holder, reason: str, now: float, why: str, order: Order | None = None) -> Effects:
    if holder.told_at is None:
        # The client keeps its deadline itself, so the margin runs from it even if we are late.
        holder.told_at = min(now, holder.stop_at or now)
    elif reason != "cancelled" or holder.told_why == "cancelled":
        return  # only a cancel adds anything to an earlier stop: the holder must not come back
    holder.told_why, holder.told_by = reason, order
    yield Log(f"Told slot {holder.request.id} to stop: {why}.")
    yield Stop(holder.request.id, reason, order)


def watch(state: State, holder: Holder, now: float) -> Effects:
    id_ = holder.request.id
    if holder.stop_at is not None and now >= holder.stop_at:
        yield from stop(holder, "deadline", now, "its time is up")
    if (plan := state.planned_hold) and now >= makes_way_at(state, holder):
        yield from stop(holder, "hold", now, "a planned hold is near", plan.hold.order)
    if now >= _share_ends_at(state, holder) and turns.keeps_someone_waiting(state, holder, now):
        yield from stop(holder, "fair_share", now, "it had its fair share, and others wait")
    if not holder.overran and now >= holder.overruns_at:
        holder.overran = True
        yield Log(f"Slot {id_} has overrun: it is still held a margin after its stop.", True)
        if state.gap and state.gap.cause == "overrun" and holder.in_window:
            yield GapServed(state.gap, holder.request)
    if now >= holder.evicted_at and holder.reclaim_by is None:
        why = f"it was still held {format_duration(holder.evict_after_seconds)} after its stop"
        yield from end(state, holder, "evicted", now, why)
        yield Dismiss(id_, "evicted", f"slot {id_} was evicted: {why}.")


def deadlines(state: State, now: float) -> Iterator[float | None]:
    for holder in state.holders.values():
        yield holder.reclaim_by
        if holder.told_at is None:
            yield from (holder.stop_at, _share_ends_at(state, holder), makes_way_at(state, holder))
        else:
            yield from (holder.overruns_at, holder.evicted_at)
    segments = (h.request.yields and h.request.gpus for h in state.holders.values())
    if (window := state.open_window) and state.queue and any(segments):
        # From then on, someone on other GPUs waits for a new window.
        ends = (turns.fits_until(state.rules, window, r) for r in turns.line(state, now))
        yield min(ends, default=None)


def makes_way_at(state: State, holder: Holder) -> float:
    """For a planned hold. It is before the holder's deadline only if the plan came later."""
    return planned.clear_by(state, holder.in_window) - holder.margin_seconds


def _share_ends_at(state: State, holder: Holder) -> float:
    return holder.granted_at + state.rules.fair_share_seconds if holder.request.yields else math.inf


def release(state: State, holder: Holder, linger: float | None, now: float) -> Effects:
    outcome = _outcome(holder)
    if (window := state.open_window) and outcome in ("completed", "stopped"):
        seconds = holder.request.linger if linger is None else linger
        _linger(state, window, holder.request, seconds, now)
    yield from end(state, holder, outcome, now, "its holder released it")


def _linger(state: State, window: Window, request: Request, seconds: float, now: float) -> None:
    rules = state.rules
    useful_until = turns.usable_until(rules, window) - rules.full_window_seconds / 10
    until = min(now + min(seconds, rules.max_time_seconds or math.inf), useful_until)
    if until > max(now, window.linger_until):
        window.linger_until, window.lingers_for = until, request


def _outcome(holder: Holder) -> Outcome:
    if holder.overran:
        return "overran"
    if holder.told_why == "cancelled":
        return "cancelled"
    return "stopped" if holder.told_why else "completed"


def end(state: State, holder: Holder, outcome: Outcome, now: float, why: str) -> Effects:
    id_ = holder.request.id
    gaps.count_held_time(state, now)
    if state.gap and state.gap.cause == "overrun" and holder in state.overrunning:
        yield from gaps.end(state, now)  # any others that overrun get a new one
    del state.holders[id_]
    if state.window:
        state.window.last_slot_id = id_
    held = format_duration(now - holder.granted_at)
    yield Log(f"Ended slot {id_} after {held}: {why}.", outcome in ("lost", "evicted"))
    yield RequestEnded(holder.request, outcome)


def count_overrun(state: State, now: float) -> Effects:
    """AMPerf cannot collect while an overrun holder is on the counters, resumed or not."""
    if not state.gap and any(holder.reclaim_by is None for holder in state.overrunning):
        yield from gaps.begin(state, "overrun", now)
        assert state.gap
        yield from (GapServed(state.gap, holder.request) for holder in state.overrunning)
