"""The step function: take one event, then apply every rule that has come due."""

import math

from dsw_agent.broker import answers, controls, events, queue, restart, slots, turns, windows
from dsw_agent.broker.effects import Effect, Effects
from dsw_agent.broker.state import MAX_TRIES, State


def step(state: State, event: events.Event, now: float) -> list[Effect]:
    plan = state.planned_hold
    return [
        *controls.begin_or_end_hold(state, now),
        *_take(state, event, now),
        *controls.stop_late_holders(state, plan, now),
        *_settle(state, now),
    ]


def wake_at(state: State, now: float) -> float | None:
    """When the next rule comes due, if nothing else happens."""
    instants = (
        *slots.deadlines(state, now),
        *windows.deadlines(state, now),
        *queue.deadlines(state),
        state.hold.until if state.hold else None,
        state.planned_hold.starts_at if state.planned_hold else None,
    )
    return min((at for at in instants if at is not None and now < at < math.inf), default=None)


def may_exit(state: State) -> bool:
    """What is left unfinished is in the memory, for the next daemon."""
    window_done = not state.window or state.window.failed_resumes >= MAX_TRIES
    return state.shutting_down and window_done and all(h.overran for h in state.holders.values())


def _take(state: State, event: events.Event, now: float) -> Effects:  # noqa: C901 (a plain table)
    match event:
        case events.Started():
            yield from restart.recover(state, now)
        case events.Detected(need):
            state.need = need
            yield from queue.refuse_the_hopeless(state)
        case events.Asked(request):
            yield from queue.add(state, request, now)
        case events.Left(id_) if id_ in state.queue:
            yield from queue.leave(state, state.queue[id_])
        case events.Left(id_, linger) if id_ in state.holders:
            yield from slots.release(state, state.holders[id_], linger, now)
        case events.Reclaimed(id_):
            yield from restart.reclaim(state, id_)
        case events.Cancelled(id_, order):
            yield from controls.cancel(state, id_, order, now)
        case events.Held(seconds, order, stops_all):
            yield from controls.hold(state, seconds, order, stops_all, now)
        case events.HoldPlanned(starts_in_seconds, seconds, order):
            yield from controls.plan_hold(state, now + starts_in_seconds, seconds, order, now)
        case events.Reloaded(rules):
            yield from controls.reload(state, rules)
        case events.Answered():
            yield from answers.take(state, event, now)
        case events.PollDue():
            yield from windows.poll(state, now)
        case events.ShuttingDown():
            state.shutting_down = True
            yield from queue.refuse_the_hopeless(state)
            for holder in state.holders.values():
                yield from slots.stop(holder, "shutdown", now, "the daemon is shutting down")


def _settle(state: State, now: float) -> Effects:
    if state.holders:
        yield from restart.drop_unreclaimed(state, now)
        for holder in list(state.holders.values()):
            yield from slots.watch(state, holder, now)
    if state.queue:
        yield from queue.grant_those_due(state, now)
    if state.give_up_at:
        # Nobody is timed out while the pause that will serve them is being made.
        line = turns.line(state, now) if windows.is_pausing(state, now) else ()
        yield from queue.time_out(state, now, {r.id for r in turns.with_free_gpus(state, line)})
        yield from queue.grant_those_due(state, now)
    yield from windows.drive(state, now)
    yield from slots.count_overrun(state, now)
    if not state.queue:
        state.failed_tries = 0
