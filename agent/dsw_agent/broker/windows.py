"""When to pause AMPerf, and when to resume it."""

import math

from dsw_agent.broker import gaps, planned, turns
from dsw_agent.broker.effects import CallAmperf, Effects, GapServed, Log
from dsw_agent.broker.state import Action, Call, ExternalPause, Request, State, Window
from dsw_agent.units import format_duration


def call(state: State, action: Action, now: float, seconds: int = 0) -> CallAmperf:
    """Only a status call is ever superseded, so that a hung poll cannot delay a resume."""
    assert state.call is None or state.call.action == "status"
    state.last_serial += 1
    state.call = Call(state.last_serial, action, now)
    return CallAmperf(state.last_serial, action, seconds)


def poll(state: State, now: float) -> Effects:
    if not state.call and (not state.window or state.open_window):
        yield call(state, "status", now)


def affordable_at(state: State, request: Request, now: float) -> float:
    rules = state.rules
    seconds = math.ceil(turns.needed_seconds(rules, request) + rules.margin_seconds)
    return gaps.affordable_at(state, min(seconds, rules.longest_pause_seconds), now)


def pause_due_at(state: State, now: float) -> float | None:
    """A new window opens only after the last holder has left."""
    request = turns.first_in_line(state, now)
    if not request or state.holders or state.hold or state.need != "pause":
        return None
    return max(state.cooldown_until, state.retry_at, affordable_at(state, request, now))


def pause_is_due(state: State, now: float) -> bool:
    return (due_at := pause_due_at(state, now)) is not None and now >= due_at


def is_pausing(state: State, now: float) -> bool:
    """Whether nothing but our own calls to AMPerf keeps the first in line waiting."""
    if state.window:
        return state.window.phase in ("pausing", "doubtful")
    return not state.external and pause_is_due(state, now)


def pause(state: State, now: float) -> Effects:
    """A pause cannot be extended, so ask for all that is allowed. The clock starts now."""
    request = turns.first_in_line(state, now)
    assert request
    seconds = int(min(gaps.affordable_pause_seconds(state, now), planned.clear_by(state) - now))
    state.window = Window(request, now, seconds, now + seconds, state.reading)
    yield from ask_to_pause(state, state.window, now, f"request {request.id} needs a window")


def ask_to_pause(state: State, window: Window, now: float, why: str) -> Effects:
    window.phase = "pausing"
    window.expires_by = now + state.rules.call_timeout_seconds + window.seconds
    yield Log(f"Pausing AMPerf for {format_duration(window.seconds)}: {why}.")
    yield call(state, "pause", now, window.seconds)


def own_gap(state: State, window: Window) -> Effects:
    """From here on the window counts as a gap, since it has or may have paused AMPerf."""
    yield from gaps.begin(state, "agent", window.opened_at)
    state.external = None
    assert state.gap
    yield GapServed(state.gap, window.opened_for)


def close(state: State, window: Window, why: str) -> Effects:
    """A window whose resume has begun is never reused."""
    window.phase, state.retry_at = "closing", 0
    if state.call and state.call.action == "status":
        state.call = None
    yield Log(f"Resuming AMPerf: {why}.")


def start_cooldown(state: State, at: float) -> None:
    state.cooldown_until = max(state.cooldown_until, at + state.rules.cooldown_seconds)


def note_external(state: State, now: float, in_status: bool) -> Effects:
    """A pause that we did not open is not ours to end."""
    if not state.external:
        yield Log("Waiting for AMPerf: someone else has paused it.", True)
        yield from gaps.begin(state, "external", now)
    state.external = ExternalPause(now + state.rules.max_pause_seconds, in_status)
    state.retry_at = now + 2 * state.rules.retry_seconds


def end_external(state: State, now: float, why: str) -> Effects:
    if state.external:
        yield Log(f"Someone else's pause is over: {why}.")
        yield from gaps.end(state, now)
        state.external = None


def drive(state: State, now: float) -> Effects:
    """Make whichever call to AMPerf is due."""
    if (window := state.window) and (why := _why_resume(state, window, now)):
        yield from close(state, window, why)
    if state.call:
        return
    if window := state.window:
        yield from _follow_up(state, window, now)
        return
    if state.external and now >= state.external.expires_by:
        start_cooldown(state, state.external.expires_by)
        state.reading = "unknown"
        yield from end_external(state, now, "no pause lasts longer")
    if pause_is_due(state, now):
        yield call(state, "status", now)  # its answer leads on to the pause


def deadlines(state: State, now: float) -> list[float | None]:
    instants = [state.retry_at, state.external.expires_by if state.external else None]
    if not (window := state.window):
        return [*instants, pause_due_at(state, now)]
    if window.phase == "orphaned":
        instants.append(window.began_by)
    if request := turns.first_in_line(state, now):
        instants.append(turns.fits_until(state.rules, window, request))
    return [
        *instants,
        planned.clear_by(state),
        window.linger_until,
        window.ends_at,
        window.expires_by,
    ]


def _follow_up(state: State, window: Window, now: float) -> Effects:
    if window.phase == "closing" and window.resumed_at is None and now >= window.expires_by:
        # A resume now could only end someone else's pause.
        yield Log("Not calling amperfd: the pause has expired by itself.", True)
        window.resumed_at = window.back_at = min(window.expires_by, window.back_at or math.inf)
        start_cooldown(state, window.expires_by)
        state.retry_at = now
    if window.phase != "open" and now >= state.retry_at:
        unresumed = window.phase == "closing" and window.resumed_at is None
        yield call(state, "resume" if unresumed else "status", now)


def _why_resume(state: State, window: Window, now: float) -> str | None:
    if window.phase == "orphaned" and (state.reading == "paused" or now >= window.began_by):
        return "the last daemon died while it asked for a pause"
    return _why_unneeded(state, window, now) if window.phase == "open" else None


def _why_unneeded(state: State, window: Window, now: float) -> str | None:
    holders, request = state.holders_in_window, turns.first_in_line(state, now)
    if now >= window.ends_at:
        return "the window has run out"
    if any(not holder.overran for holder in holders):
        return None
    if state.hold:
        return "there is a hold"
    if now >= planned.clear_by(state):
        return "a planned hold is near"
    if holders:
        if request and now < turns.fits_until(state.rules, window, request):
            return None
        return f"slot {holders[0].request.id} has overrun, and nobody waiting would fit after it"
    if state.shutting_down:
        return "the daemon is shutting down"
    if state.need == "no_pause":
        return "no pause is needed any more"
    if request:
        needed = format_duration(turns.needed_seconds(state.rules, request))
        left = format_duration(turns.usable_until(state.rules, window) - now)
        return f"request {request.id} needs {needed}, and {left} are left"
    return None if now < window.linger_until else "nobody holds a slot or waits for one"
