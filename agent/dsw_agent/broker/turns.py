"""Whose turn it is. Nothing here changes the state.

A request's turn has come when it fits the window, shares no GPU with a holder or with anyone
ahead of it, and nobody ahead of it waits for a new window. So nobody starves: a later request
never takes an earlier one's GPU, and delays it by the rest of one window at most.

A request that does not fit before a planned hold keeps its place, but is out of the line until
that hold begins. Those who pass it take nothing from it, since they are gone by then.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from dsw_agent.broker import planned
from dsw_agent.broker.state import Holder, Request, Rules, State, Window


def needed_seconds(rules: Rules, request: Request) -> float:
    """How much usable time a window must have left for the request to fit."""
    full = rules.full_window_seconds
    time = full if request.time == "max" else request.time
    needed = min(full / 10, time or math.inf) if request.yields else time or full / 2
    return min(needed, rules.max_time_seconds or math.inf)


def misses_planned_hold(state: State, request: Request, now: float) -> bool:
    if not state.planned_hold:
        return False
    return not planned.has_room(state, needed_seconds(state.rules, request), now)


def line(state: State, now: float) -> Iterator[Request]:
    return (r for r in state.queue.values() if not misses_planned_hold(state, r, now))


def first_in_line(state: State, now: float) -> Request | None:
    return next(line(state, now), None)


def usable_until(rules: Rules, window: Window) -> float:
    return window.ends_at - rules.margin_seconds


def fits_until(rules: Rules, window: Window, request: Request) -> float:
    return usable_until(rules, window) - needed_seconds(rules, request)


def fits(state: State, request: Request, now: float) -> bool:
    if state.need == "no_pause":
        return True
    rules, window = state.rules, state.open_window
    if window and now == window.confirmed_at:
        # The time that the call took shortens the first slots, and does not count against them.
        whole = window.seconds - rules.margin_seconds
        return request is window.opened_for or needed_seconds(rules, request) <= whole
    return window is not None and now < fits_until(rules, window, request)


def share_a_gpu(one: Request, other: Request) -> bool:
    return one.gpus is None or other.gpus is None or not set(one.gpus).isdisjoint(other.gpus)


def with_free_gpus(state: State, line: Iterable[Request]) -> Iterator[Request]:
    """Those in the line who share no GPU with a holder, or with anyone ahead of them."""
    taken: set[str] = set()
    for request in itertools.chain((holder.request for holder in state.holders.values()), line):
        free = not taken if request.gpus is None else taken.isdisjoint(request.gpus)
        if free and request.id not in state.holders:
            yield request
        if request.gpus is None:
            return
        taken.update(request.gpus)


def due(state: State, line: Iterable[Request], now: float) -> list[Request]:
    """Those in the line whose turn has come."""
    if state.hold or state.recovering:
        return []
    in_this_window = itertools.takewhile(lambda request: fits(state, request, now), line)
    return list(with_free_gpus(state, in_this_window))


def keeps_someone_waiting(state: State, holder: Holder, now: float) -> bool:
    """Whether anyone waits for one of the holder's GPUs, or for a new window."""
    return any(
        share_a_gpu(holder.request, request)
        or (state.need == "pause" and not fits(state, request, now))
        for request in line(state, now)
    )
