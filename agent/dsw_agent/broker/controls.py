"""The owner's controls: hold, cancel and reload."""

from dsw_agent.broker import queue, slots
from dsw_agent.broker.effects import Effects, Log
from dsw_agent.broker.state import Hold, Order, PlannedHold, Request, Rules, State
from dsw_agent.units import format_duration


def hold(state: State, seconds: float, order: Order, stops_all: bool, now: float) -> Effects:
    """A hold replaces the one before it. Segments stop at once, since their jobs continue."""
    if not seconds:
        if state.hold:
            yield Log(f"Granting slots again: the hold was ended {order}.")
        if state.planned_hold:
            yield Log(f"Dropped the planned hold: it was ended {order}.")
        state.hold = state.planned_hold = None
        return
    state.hold = Hold(now + seconds, order)
    yield Log(f"Granting no slots for {format_duration(seconds)}: there is a hold {order}.")
    for holder in state.holders.values():
        if stops_all or holder.request.yields:
            yield from slots.stop(holder, "hold", now, "a hold has begun", order)


def plan_hold(state: State, starts_at: float, seconds: float, order: Order, now: float) -> Effects:
    """A plan replaces the plan before it, and leaves a hold that has begun."""
    state.planned_hold = PlannedHold(starts_at, Hold(starts_at + seconds, order))
    length, wait = format_duration(seconds), format_duration(starts_at - now)
    yield Log(f"Granting only slots that end within {wait}: a hold of {length} is planned {order}.")


def begin_or_end_hold(state: State, now: float) -> Effects:
    if (plan := state.planned_hold) and now >= plan.starts_at:
        state.planned_hold = None
        if plan.hold.until > max(now, state.hold.until if state.hold else 0):
            state.hold = plan.hold
            yield Log(f"Granting no slots: the hold that was planned {plan.hold.order} has begun.")
    if state.hold and now >= state.hold.until:
        state.hold = None
        yield Log("Granting slots again: the hold is over.")


def stop_late_holders(state: State, plan: PlannedHold | None, now: float) -> Effects:
    """A holder is still untold when the hold begins only if the daemon was down or frozen."""
    if plan and plan.starts_at <= now < plan.hold.until:
        for holder in state.holders.values():
            yield from slots.stop(holder, "hold", now, "a hold has begun", plan.hold.order)


def lingering(state: State, now: float) -> Request | None:
    """The slot that has ended, and still keeps the window open."""
    window = state.open_window
    return window.lingers_for if window and now < window.linger_until else None


def to_cancel(state: State, id_: int, now: float) -> Request | None:
    """Whose request the id stands for. A lingering window also has the id of its last slot."""
    if holder := state.holders.get(id_):
        return holder.request
    request = lingering(state, now)
    if request and state.window and id_ in (request.id, state.window.last_slot_id):
        return request
    return state.queue.get(id_)


def cancel(state: State, id_: int, order: Order, now: float) -> Effects:
    if request := state.queue.get(id_):
        message = f"request {id_} was cancelled {order}."
        yield from queue.dismiss(state, request, "cancelled", message, order)
    elif holder := state.holders.get(id_):
        yield from slots.stop(holder, "cancelled", now, f"it was cancelled {order}", order)
    elif state.window and (request := to_cancel(state, id_, now)):
        state.window.linger_until = 0
        yield Log(f"Slot {request.id} no longer lingers: it was cancelled {order}.")


def reload(state: State, rules: Rules) -> Effects:
    """The holders, the queue's order, the window and the cooldown stay as they are."""
    state.rules = rules
    yield from queue.refuse_the_hopeless(state)
