"""When to ask for a slot, to start and to stop. It has no I/O and no clock."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dsw_agent.profiling.recording.ending import Ending

_MAX_RETRY_SECONDS = 600
_DAEMON_AWAY_SECONDS = 0.5  # asking a daemon that is away costs nothing


class Facts(NamedTuple):
    """How things stand."""

    collecting: bool = False
    needs_slot: bool = True
    holds_slot: bool = False
    in_slot: bool = False  # the open segment began in one
    slot_ending: Ending | None = None  # why that slot is over
    has_room: bool = True
    capture_seconds: float | None = None  # what the captures ask for; None if there is none


class Decision(NamedTuple):
    slot_seconds: float | None = None  # ask for such a slot, or keep it; infinite for the longest
    start: bool = False
    stop: Ending | None = None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What was asked for, and how far the run has come. Its methods return the next one."""

    segment: float | None = None
    every: float | None = None
    duration: float | None = None  # counted from the first segment
    max_segments: int | None = None
    wait: float | None = None  # for the first slot, before the run begins without it
    delay: float | None = None  # with one, even of 0, the run begins before its first segment
    on_demand: bool = False
    between_slots: bool = False  # collect without a slot too, while there is none

    count: int = 0
    failures: int = 0  # in a row
    begun_at: float = math.inf
    first_at: float = math.inf
    due_at: float = -math.inf
    segment_ends_at: float = math.inf

    @property
    def ends_at(self) -> float:
        return self.first_at + (self.duration or math.inf)

    def decide(self, facts: Facts, now: float) -> Decision:
        seconds = self.seconds_due(facts, now)
        slot_seconds = seconds if facts.needs_slot else None
        if facts.collecting:
            return Decision(slot_seconds, stop=self._ending(facts, now))
        may_start = seconds is not None and (facts.holds_slot or not facts.needs_slot)
        return Decision(slot_seconds, may_start or (self.between_slots and now >= self.begun_at))

    def seconds_due(self, facts: Facts, now: float) -> float | None:
        """The length of the segment that is due now, if there is one."""
        is_delayed = self.delay is not None and now < self.begun_at + self.delay
        is_unasked = self.on_demand and facts.capture_seconds is None
        if is_delayed or is_unasked or now < self.due_at or not facts.has_room:
            return None
        limits = (self.segment or self.every, self.duration, facts.capture_seconds)
        return max(0.0, min([self.ends_at - now, *filter(None, limits)]))

    def final_ending(self, now: float, collecting: bool) -> Ending | None:
        if now >= self.ends_at:
            return Ending.DURATION
        return Ending.MAX_SEGMENTS if self.count == self.max_segments and not collecting else None

    def seconds_to_next_change(self, now: float) -> float:
        delayed_to = self.begun_at + (self.delay or 0)
        moments = (delayed_to, self.due_at, self.segment_ends_at, self.ends_at)
        return min((moment - now for moment in moments if moment > now), default=math.inf)

    def begun(self, now: float) -> "Schedule":
        return replace(self, begun_at=min(self.begun_at, now))

    def started(self, now: float, in_slot: bool, leave_by: float = math.inf) -> "Schedule":
        if self.between_slots and not in_slot:
            return replace(self, segment_ends_at=math.inf)
        first_at = min(self.first_at, now)
        return replace(
            self,
            count=self.count + 1,
            failures=0,
            first_at=first_at,
            due_at=now + self.every - (now - first_at) % self.every if self.every else now,
            segment_ends_at=min(leave_by, now + (self.segment or self.every or math.inf)),
        )

    def failed(self, now: float, daemon_is_away: bool) -> "Schedule":
        """Trying again may cost a pause, so the wait doubles. A capture is tried at once."""
        failures = self.failures + (not daemon_is_away)
        seconds = _DAEMON_AWAY_SECONDS if daemon_is_away else min(2**failures, _MAX_RETRY_SECONDS)
        return self if self.on_demand else replace(self, failures=failures, due_at=now + seconds)

    def _ending(self, facts: Facts, now: float) -> Ending | None:
        if facts.needs_slot and not facts.in_slot:
            return Ending.SLOT if facts.holds_slot else None
        if facts.in_slot and facts.slot_ending:
            return facts.slot_ending
        if now >= self.segment_ends_at:
            return Ending.DEADLINE
        is_served = facts.in_slot or not self.between_slots
        is_unasked = self.on_demand and facts.capture_seconds is None
        return Ending.CAPTURE if is_served and is_unasked else None
