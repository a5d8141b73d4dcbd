"""The daemon's events in words, the same for `run`, `profile` and the Python API."""

import math
import time

from dsw_agent.protocol import Hold, Stop
from dsw_agent.text import printable
from dsw_agent.units import format_duration

GPUS_UNKNOWN = "the daemon cannot tell the GPUs apart, so everyone gets all of them in turn."

_WAIT_REASONS = {
    "busy": "another slot is in use",
    "cooldown": "AMPerf is in its cooldown",
    "pausing": "AMPerf is being paused",
    "resuming": "AMPerf is being resumed",
    "external": "someone else has paused AMPerf",
    "budget": "this hour's gap budget is used up",
    "recovering": "the daemon restarted, and the last holder may come back",
    "detecting": "the GPUs are being detected",
    "hold": "a hold keeps monitoring on",
}
_STOP_REASONS = {
    "deadline": "its time is up",
    "cancelled": "it was cancelled",
    "hold": "a hold was set",
    "resumed": "someone else resumed AMPerf",
    "shutdown": "the daemon is shutting down",
    "lost": "the daemon no longer knows it",
    "suspended": "dsw-agent was suspended when the slot began",
    "guard": "its guard process has died",
}


def reason_in_words(reason: str, hold: Hold | None = None) -> str:
    """Why a request waits."""
    if reason == "hold" and hold and "starts_in" in hold:
        return "the request does not fit before a planned hold"
    return _WAIT_REASONS.get(reason, printable(reason))


def hold_in_words(hold: Hold) -> str:
    """`ada has set a hold until 06:00 UTC (7h30m from now): "benchmark"`."""
    who, why = printable(hold["user"]), _quoted(hold["reason"])
    if "starts_in" not in hold:
        return f"{who} has set a hold until {_instant(hold['seconds'])}{why}"
    length = format_duration(hold["seconds"] - hold["starts_in"])
    return f"{who} has planned a hold of {length} from {_instant(hold['starts_in'])}{why}"


def _instant(seconds: float) -> str:
    at = time.localtime(round(time.time() + seconds))
    day = "" if at[:3] == time.localtime()[:3] else "%Y-%m-%d "
    clock = time.strftime(f"{day}%H:%M %Z", at)
    return f"{clock} ({format_duration(math.ceil(seconds))} from now)"


def stop_in_words(stop: Stop) -> str:
    """Why a slot ended, to follow "because": `it was cancelled by ada: "wrong GPU"`."""
    if stop.hold:
        return hold_in_words(stop.hold)
    by = f" by {printable(stop.by)}" if stop.by else ""
    return f"{_STOP_REASONS.get(stop.reason, printable(stop.reason))}{by}{_quoted(stop.why)}"


def _quoted(reason: str) -> str:
    return f': "{printable(reason)}"' if reason else ""
