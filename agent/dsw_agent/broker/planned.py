"""What fits before a planned hold. Nothing here changes the state.

Every slot and every pause is over when the hold begins. A pause is asked for so briefly that it
expires in time, even if the daemon dies.
"""

import math

from dsw_agent.broker.state import State


def clear_by(state: State, paused: bool = True) -> float:
    """When slots must be gone. With a pause, one call to AMPerf must still fit after that."""
    if not (plan := state.planned_hold):
        return math.inf
    return plan.starts_at - (state.rules.call_timeout_seconds if paused else 0)


def last_start_at(state: State, needed_seconds: float) -> float:
    """For a slot of this length and its margin, in the whole seconds that AMPerf takes."""
    seconds = math.ceil(needed_seconds + state.rules.margin_seconds)
    return clear_by(state, state.need != "no_pause") - seconds


def has_room(state: State, needed_seconds: float, now: float) -> bool:
    window = state.window
    in_call = window and (window.phase == "pausing" or now == window.confirmed_at)
    if window and in_call and now < clear_by(state) - state.rules.margin_seconds:
        now = window.opened_at  # as in `turns.fits`, the call's time does not count
    return now < last_start_at(state, needed_seconds)
