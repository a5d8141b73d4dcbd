"""What AMPerf's answers mean. Little of its behaviour is documented, so none is relied on."""

import math

from dsw_agent.broker import gaps, planned, queue, slots, turns, windows
from dsw_agent.broker.effects import Effects, Log
from dsw_agent.broker.events import Answered
from dsw_agent.broker.state import MAX_TRIES, Call, State, Window
from dsw_agent.units import format_duration


def take(state: State, answer: Answered, now: float) -> Effects:
    call, window = state.call, state.window
    if not call or call.serial != answer.serial:
        return
    state.call = None
    if call.action == "status":
        yield from _status(state, call, answer, now)
    elif window and call.action == "pause":
        yield from _pause(state, window, answer, now)
    elif window:
        yield from _resume(state, window, answer, now)


def _pause(state: State, window: Window, answer: Answered, now: float) -> Effects:
    window.expires_by = now + window.seconds
    if answer.result == "ok":
        yield from _open(state, window, now)
    elif answer.result == "unrecorded":
        state.window = None
        message = f"AMPerf was not paused, because the pause cannot be recorded: {answer.words}."
        yield from queue.dismiss_all(state, "ledger", message)
    elif answer.result == "cooldown":
        state.window = None
        state.cooldown_until = now + max(answer.retry_after_seconds, state.rules.retry_seconds)
        yield from windows.end_external(state, now, "AMPerf reports a cooldown")
        wait = format_duration(state.cooldown_until - now)
        yield Log(f"Waiting {wait}: AMPerf reports a cooldown.")
    elif answer.result == "paused" and window.retried:
        yield from _undo(state, window, "the pause that failed just before has taken effect")
    elif answer.result == "paused":
        state.window = None
        yield from windows.note_external(state, now, in_status=False)
    else:
        yield from _count_failure(state, "pause", answer.words)
        state.retry_at = now + state.rules.retry_seconds
        if state.external:
            state.window = None  # a resume could end their pause
        elif answer.result == "timeout":
            yield from _undo(state, window, "the call to pause timed out, and may have paused")
        else:
            window.phase = "doubtful"


def _open(state: State, window: Window, now: float) -> Effects:
    if now >= turns.usable_until(state.rules, window):
        yield from _count_failure(state, "pause", "the call took as long as the pause lasts")
        yield from _undo(state, window, "nothing usable is left of the window")
        return
    window.phase, window.confirmed_at, state.failed_tries = "open", now, 0
    yield from windows.own_gap(state, window)


def _undo(state: State, window: Window, why: str) -> Effects:
    yield from windows.own_gap(state, window)
    yield from windows.close(state, window, why)


def _count_failure(state: State, action: str, words: str) -> Effects:
    state.failed_tries += 1
    yield Log(f"Could not {action} AMPerf, try {state.failed_tries}: {words}", True)
    if state.failed_tries >= MAX_TRIES:
        state.failed_tries = 0
        message = f"AMPerf did not pause, after {MAX_TRIES} tries: {words}"
        yield from queue.dismiss_all(state, "amperf_failed", message)


def _resume(state: State, window: Window, answer: Answered, now: float) -> Effects:
    windows.start_cooldown(state, now)  # even a call that failed may have resumed
    window.disputed = False
    if answer.result in ("ok", "not_paused"):
        window.resumed_at, window.back_at = now, window.back_at or now
    elif window.confirmed_at is None:
        yield from _count_failure(state, "resume", answer.words)
    else:
        yield Log(f"Could not resume AMPerf: {answer.words}", True)
    yield windows.call(state, "status", now)


def _status(state: State, call: Call, answer: Answered, now: float) -> Effects:
    state.reading = answer.result if answer.result in ("collecting", "paused") else "unknown"
    window = state.window
    if not window:
        yield from _status_outside_window(state, now)
    elif window.phase == "doubtful":
        yield from _status_after_failed_pause(state, window, now)
    elif window.phase == "orphaned":
        state.retry_at = now + state.rules.retry_seconds
    elif window.phase == "closing":
        yield from _status_after_resume(state, window, now)
    # The status may trail a pause by a moment, as it does a resume.
    elif state.reading == "collecting" and call.started_at >= (
        (window.confirmed_at or math.inf) + 2 * state.rules.retry_seconds
    ):
        window.back_at = now
        for holder in state.holders_in_window:
            yield from slots.stop(holder, "resumed", now, "someone else has resumed AMPerf")
        yield from windows.close(
            state, window, "it seems to be collecting already, and this call makes sure"
        )


def _status_outside_window(state: State, now: float) -> Effects:
    external = state.external
    if state.reading == "paused":
        yield from windows.note_external(state, now, in_status=True)
    elif external and state.reading == "collecting":
        windows.start_cooldown(state, now)
        yield from windows.end_external(state, now, "AMPerf is collecting")
    elif external and external.in_status:
        state.retry_at = now + 2 * state.rules.retry_seconds
    elif windows.pause_is_due(state, now):
        yield from windows.pause(state, now)
    elif not state.queue:
        yield from windows.end_external(state, now, "no status shows that it continues")


def _status_after_failed_pause(state: State, window: Window, now: float) -> Effects:
    if state.reading not in ("collecting", window.reading_before):
        yield from _undo(state, window, "its status changed across a pause that failed")
    elif now >= turns.usable_until(state.rules, window):
        yield from _undo(state, window, "a pause that failed may have taken effect and expired")
    elif state.reading == "unknown" and windows.pause_is_due(state, now):
        if now + window.seconds > planned.clear_by(state):
            state.window = None  # the next one is shorter
            return
        # The window's clock runs on from the first try, since that one may have paused.
        window.retried = True
        yield from windows.ask_to_pause(state, window, now, "the last try failed")
    else:
        state.window = None
        yield from _status_outside_window(state, now)


def _status_after_resume(state: State, window: Window, now: float) -> Effects:
    rules, reading, resumed_at = state.rules, state.reading, window.resumed_at
    settling = resumed_at is not None and now < resumed_at + rules.margin_seconds
    window.disputed |= reading == "paused"
    believed = not (window.disputed or (settling and window.reading_before == "collecting"))
    # After a long restart the cooldown has passed unseen, and a pause may be someone else's.
    stale = window.back_at is not None and now >= state.cooldown_until
    if reading == "collecting" or (reading == "unknown" and resumed_at and believed):
        yield from _finish(state, window, now)
    elif settling:
        window.back_at, state.retry_at = None, now + rules.retry_seconds / 4
    elif reading == "paused" and (stale or now >= window.expires_by):
        window.back_at = window.back_at if stale else None  # our pause may have run to its end
        yield from _finish(state, window, now)
        yield from windows.note_external(state, now, in_status=True)
    else:
        delay = min(rules.retry_seconds * 2 ** min(window.failed_resumes, 4), rules.margin_seconds)
        window.resumed_at = window.back_at = None
        window.failed_resumes += 1
        state.retry_at = now + delay
        yield Log(f"Resuming again in {format_duration(delay)}: monitoring is not back.", True)


def _finish(state: State, window: Window, now: float) -> Effects:
    if window.resumed_at is None or now >= window.ends_at:  # it may have ended after the resume
        windows.start_cooldown(state, min(now, window.expires_by))
    length = format_duration(gaps.open_seconds(state, now))
    yield Log(f"Closed the window after {length}: AMPerf's status is {state.reading}.")
    yield from gaps.end(state, now)
    state.window, state.retry_at = None, 0
