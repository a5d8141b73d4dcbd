"""Everything that the broker knows. Instants end in `_at`, `_by` or `_until`, and are monotonic."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

Action = Literal["pause", "resume", "status"]
Cause = Literal["agent", "overrun", "external"]
Reading = Literal["collecting", "paused", "unknown"]
# "impossible": a pause is needed, and there is no amperfd to ask.
Need = Literal["pause", "no_pause", "undecided", "impossible"]

MAX_TRIES = 3


@dataclass(frozen=True)
class Rules:
    max_pause_seconds: int = 600
    cooldown_seconds: float = 60
    call_timeout_seconds: float = 10
    margin_seconds: float = 10
    fair_share_seconds: float = 120
    evict_after_seconds: float = 60
    gap_budget_seconds: float | None = None  # in any hour
    max_time_seconds: float | None = None  # of one slot

    @property
    def longest_pause_seconds(self) -> int:
        return math.floor(min(self.max_pause_seconds, self.gap_budget_seconds or math.inf))

    @property
    def full_window_seconds(self) -> float:
        return self.longest_pause_seconds - self.margin_seconds

    @property
    def retry_seconds(self) -> float:
        return self.margin_seconds / 10


@dataclass(frozen=True)
class Request:
    id: int
    asked_at: float
    time: float | Literal["max"] | None = None
    wait: float | None = None
    linger: float = 0
    yields: bool = False
    uid: int = 0
    user: str = ""
    program: str = ""
    note: str = ""
    token: str = ""
    gpus: tuple[str, ...] | None = None  # None for all of them

    @property
    def who(self) -> str:
        details = [f"uid {self.uid}", self.program, self.note and repr(self.note)]
        return f"{self.user} ({', '.join(filter(None, details))})"


@dataclass(frozen=True)
class Order:
    """Who cancels or holds, and the reason that they give."""

    user: str
    uid: int = 0
    reason: str = ""

    def __str__(self) -> str:
        reason = f": {self.reason!r}" if self.reason else ""
        return f"by {self.user} (uid {self.uid}){reason}"


@dataclass(frozen=True)
class Hold:
    until: float
    order: Order


@dataclass(frozen=True)
class PlannedHold:
    starts_at: float
    hold: Hold


@dataclass
class Holder:
    request: Request
    granted_at: float
    stop_at: float | None
    in_window: bool
    # As the holder was told at its grant. A new config does not change them.
    margin_seconds: float = 0
    evict_after_seconds: float = 0
    told_at: float | None = None
    told_why: str | None = None
    told_by: Order | None = None
    overran: bool = False
    reclaim_by: float | None = None  # set from a restart until the holder is back

    @property
    def overruns_at(self) -> float:
        return math.inf if self.told_at is None else self.told_at + self.margin_seconds

    @property
    def evicted_at(self) -> float:
        return math.inf if self.told_at is None else self.told_at + self.evict_after_seconds


@dataclass
class Window:
    """One pause of ours, from the intent to ask for it until monitoring is back.

    pausing    the call is under way. Confirmed: open. Refused: gone. Timed out: closing.
    doubtful   the call failed. If the status has changed: closing. Else pausing again, or gone.
    orphaned   the daemon died in the call. Closing, as soon as a resume cannot overtake it.
    open       slots are granted in it, until nobody needs it: closing.
    closing    resumed, again if need be, until monitoring is back: gone.
    """

    opened_for: Request
    opened_at: float
    seconds: int
    expires_by: float  # the latest moment at which AMPerf ends the pause by itself
    reading_before: Reading
    phase: Literal["pausing", "doubtful", "orphaned", "open", "closing"] = "pausing"
    retried: bool = False  # an earlier try failed, and no status says that it did not pause
    confirmed_at: float | None = None
    linger_until: float = 0
    lingers_for: Request | None = None
    last_slot_id: int | None = None  # of the last one that ended
    resumed_at: float | None = None
    back_at: float | None = None  # when monitoring came back, unless AMPerf says otherwise
    disputed: bool = False  # the status has said "paused" since the last resume
    failed_resumes: int = 0

    @property
    def ends_at(self) -> float:
        """The earliest moment at which AMPerf ends the pause by itself."""
        return self.opened_at + self.seconds

    @property
    def began_by(self) -> float:
        """The latest moment at which the call to pause takes effect."""
        return self.expires_by - self.seconds


@dataclass
class ExternalPause:
    expires_by: float
    in_status: bool  # else only a refusal told of it


@dataclass
class Gap:
    id: int
    cause: Cause
    started_at: float
    held_seconds: float = 0  # with at least one holder, up to `counted_until`
    counted_until: float = 0


@dataclass
class Memory:
    """The part that is on disk before any effect is carried out, and that a restart gets back."""

    last_request_id: int = 0
    last_gap_id: int = 0
    holders: dict[int, Holder] = field(default_factory=dict)  # by request id
    hold: Hold | None = None
    planned_hold: PlannedHold | None = None
    window: Window | None = None
    external: ExternalPause | None = None
    cooldown_until: float = 0
    gap: Gap | None = None
    recent_gaps: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Call:
    serial: int
    action: Action
    started_at: float


@dataclass
class State(Memory):
    rules: Rules = field(default_factory=Rules)
    need: Need = "undecided"
    queue: OrderedDict[int, Request] = field(default_factory=OrderedDict)
    give_up_at: dict[int, float] = field(default_factory=dict)
    reading: Reading = "unknown"
    call: Call | None = None  # the one whose answer counts
    last_serial: int = 0
    retry_at: float = 0
    failed_tries: int = 0
    shutting_down: bool = False

    @property
    def open_window(self) -> Window | None:
        return self.window if self.window and self.window.phase == "open" else None

    @property
    def holders_in_window(self) -> list[Holder]:
        return [holder for holder in self.holders.values() if holder.in_window]

    @property
    def overrunning(self) -> list[Holder]:
        """Those who keep AMPerf from collecting, past their margin."""
        return [holder for holder in self.holders.values() if holder.in_window and holder.overran]

    @property
    def recovering(self) -> bool:
        """Whether a holder from before a restart may still come back."""
        return any(holder.reclaim_by is not None for holder in self.holders.values())
