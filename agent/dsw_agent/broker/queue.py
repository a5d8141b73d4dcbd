"""A request, from its arrival until it is granted or dismissed."""

from collections.abc import Container, Iterator

from dsw_agent.broker import planned, slots, turns
from dsw_agent.broker.effects import Dismiss, Effects, Log, Outcome, RequestEnded
from dsw_agent.broker.state import Order, Request, State
from dsw_agent.units import format_duration


def add(state: State, request: Request, now: float) -> Effects:
    state.last_request_id = request.id
    state.queue[request.id] = request
    if request.wait is not None:
        state.give_up_at[request.id] = now + request.wait
    yield Log(f"Queued request {request.id} as number {len(state.queue)}: {request.who} asked.")
    yield from _refuse_if_hopeless(state, request)


def refuse_the_hopeless(state: State) -> Effects:
    for request in list(state.queue.values()):
        yield from _refuse_if_hopeless(state, request)


def _refuse_if_hopeless(state: State, request: Request) -> Effects:
    if state.shutting_down:
        yield from dismiss(state, request, "shutdown", "the daemon is shutting down.")
    elif state.need == "impossible":
        message = "AMPerf must be paused, but there is no amperfd at the config's `amperf.path`."
        yield from dismiss(state, request, "no_amperf", message)
    elif problem := _too_long(state, request):
        yield from dismiss(state, request, "too_long", problem)


def _too_long(state: State, request: Request) -> str | None:
    """Only a time that the holder must have in full is refused. Any other is cut."""
    rules = state.rules
    if request.yields or request.time is None or request.time == "max":
        return None
    limits = [(rules.max_time_seconds, "slots.max_time")] if rules.max_time_seconds else []
    if state.need == "pause":
        budgeted = rules.longest_pause_seconds < rules.max_pause_seconds
        name = "the gap budget" if budgeted else "one AMPerf pause"
        limits.append((rules.full_window_seconds, name))
    most, name = min(limits, default=(request.time, ""))
    if request.time <= most:
        return None
    return (
        f"{format_duration(request.time)} is longer than {name} allows ({format_duration(most)})."
    )


def grant_those_due(state: State, now: float) -> Effects:
    for request in turns.due(state, turns.line(state, now), now):
        _remove(state, request)
        yield from slots.grant(state, request, now)


def time_out(state: State, now: float, spared: Container[int]) -> Effects:
    for id_, give_up_at in list(state.give_up_at.items()):
        if now >= give_up_at and id_ not in spared:
            request = state.queue[id_]
            cause = f", because of a hold {state.hold.order}" if state.hold else ""
            if (plan := state.planned_hold) and turns.misses_planned_hold(state, request, now):
                cause = cause or f", because it does not fit before a hold {plan.hold.order}"
            message = f"no slot was granted within {format_duration(request.wait or 0)}{cause}."
            yield from dismiss(state, request, "timeout", message)


def deadlines(state: State) -> Iterator[float]:
    yield from state.give_up_at.values()
    if state.planned_hold:  # when each one leaves the line, and those behind it move up
        for request in state.queue.values():
            yield planned.last_start_at(state, turns.needed_seconds(state.rules, request))


def leave(state: State, request: Request) -> Effects:
    _remove(state, request)
    yield Log(f"Dropped request {request.id}: its client left the queue.")
    yield RequestEnded(request, "abandoned")


def dismiss(
    state: State, request: Request, code: str, message: str, order: Order | None = None
) -> Effects:
    outcomes: dict[str, Outcome] = {"timeout": "timeout", "cancelled": "cancelled"}
    _remove(state, request)
    yield Log(f"Ended request {request.id}: {message}")
    yield RequestEnded(request, outcomes.get(code, "refused"))
    yield Dismiss(request.id, code, message, order)


def dismiss_all(state: State, code: str, message: str) -> Effects:
    for request in list(state.queue.values()):
        yield from dismiss(state, request, code, message)


def _remove(state: State, request: Request) -> None:
    del state.queue[request.id]
    state.give_up_at.pop(request.id, None)
