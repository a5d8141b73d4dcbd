"""What a waiting user sees: a live line on a terminal, plain lines in a log."""

import contextlib
import math
import os
import time

from dsw_agent.client import messages
from dsw_agent.protocol import Hold, Queued
from dsw_agent.text import say
from dsw_agent.units import format_duration

_LOG_EVERY_SECONDS = 60
_SAME_END_SECONDS = 5


class WaitingDisplay:
    """Call `update` with each Queued, `tick` about once a second, and `close` at the end."""

    def __init__(self, time_flag: str | None = None, gpus_flag: str = "--gpus") -> None:
        self._time_flag = time_flag  # set to be told when a shorter time would fit
        self._gpus_flag: str | None = gpus_flag
        self._live = os.isatty(2) and os.environ.get("TERM") != "dumb"
        self._queued: Queued | None = None
        self._heard_at = self._logged_at = 0.0
        self._drawn = False

    def update(self, queued: Queued) -> None:
        if queued.reason == "pausing" and queued.position == 1:
            return  # the grant is moments away
        before, heard_at = self._queued, self._heard_at
        self._queued, self._heard_at = queued, time.monotonic()
        if not before or (before.position, before.reason) != (queued.position, queued.reason):
            self._logged_at = -math.inf
        if queued.hold and _is_new(queued.hold, before, self._heard_at - heard_at):
            self._note(f"{messages.hold_in_words(queued.hold)}.")
        self.tick()
        if self._gpus_flag and queued.could_share:
            self._note(
                "some GPUs are free, but this request is for all of them. "
                f"Name the GPUs that you need with {self._gpus_flag} to start sooner. "
                "`dsw-agent status` shows which are free."
            )
            self._gpus_flag = None
        if self._time_flag and queued.fits and queued.fits >= 1:
            shorter = f"{self._time_flag} {format_duration(math.floor(queued.fits))}"
            awaited = "the hold" if queued.hold else "another pause"
            self._note(f"{shorter} or less would fit now, without waiting for {awaited}.")
            self._time_flag = None

    def tick(self) -> None:
        if not self._queued:
            return
        now = time.monotonic()
        if self._live:
            self._draw(f"dsw-agent: {self._line(self._queued, now)}")
        elif now - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = now
            say(self._line(self._queued, now))

    def close(self) -> None:
        self._erase()
        self._queued = None

    def _line(self, queued: Queued, now: float) -> str:
        if queued.reason == "reconnecting":
            return "lost the connection to the daemon. Waiting for it to come back."
        when = "no estimate"
        if queued.eta is not None:
            left = math.ceil(max(0.0, queued.eta - (now - self._heard_at)))
            when = f"about {format_duration(left)}"
        reason = messages.reason_in_words(queued.reason, queued.hold)
        return f"request {queued.id} is number {queued.position} in line, {when}: {reason}."

    def _note(self, text: str) -> None:
        self._erase()
        say(text)

    def _draw(self, line: str) -> None:
        with contextlib.suppress(OSError):
            # A line that wrapped could not be drawn over.
            line = line[: (os.get_terminal_size(2).columns or 80) - 1]
            os.write(2, f"\r\x1b[K{line}".encode())
        self._drawn = bool(line)

    def _erase(self) -> None:
        if self._drawn:
            self._draw("")


def _is_new(hold: Hold, earlier: Queued | None, seconds_ago: float) -> bool:
    before = earlier.hold if earlier else None
    if not before or (hold["user"], hold["reason"]) != (before["user"], before["reason"]):
        return True
    return abs(before["seconds"] - seconds_ago - hold["seconds"]) > _SAME_END_SECONDS
