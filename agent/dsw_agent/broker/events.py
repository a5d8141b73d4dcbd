"""What can happen to the broker."""

from dataclasses import dataclass
from typing import Literal

from dsw_agent.broker.state import Need, Order, Reading, Request, Rules

# "unrecorded": the pause was not asked for, because the intent could not be put on disk.
Result = Reading | Literal["ok", "cooldown", "not_paused", "failed", "timeout", "unrecorded"]


@dataclass(frozen=True)
class Started:
    """The first event, with the state holding whatever the last daemon remembered."""


@dataclass(frozen=True)
class Detected:
    need: Need


@dataclass(frozen=True)
class Asked:
    request: Request


@dataclass(frozen=True)
class Left:
    """A client released its slot, left the queue, or lost its connection."""

    id: int
    linger: float | None = None


@dataclass(frozen=True)
class Reclaimed:
    id: int


@dataclass(frozen=True)
class Cancelled:
    id: int
    order: Order


@dataclass(frozen=True)
class Held:
    seconds: float  # 0 ends the hold, and any planned one
    order: Order
    stops_all: bool = False


@dataclass(frozen=True)
class HoldPlanned:
    starts_in_seconds: float
    seconds: float
    order: Order


@dataclass(frozen=True)
class Reloaded:
    rules: Rules


@dataclass(frozen=True)
class Answered:
    """A pause that is refused because AMPerf is paused already has the result "paused"."""

    serial: int
    result: Result
    words: str = ""
    retry_after_seconds: float = 0


@dataclass(frozen=True)
class PollDue:
    pass


@dataclass(frozen=True)
class Woke:
    """The instant that `machine.wake_at` named has come."""


@dataclass(frozen=True)
class ShuttingDown:
    pass


Event = (
    Started
    | Detected
    | Asked
    | Left
    | Reclaimed
    | Cancelled
    | Held
    | HoldPlanned
    | Reloaded
    | Answered
    | PollDue
    | Woke
    | ShuttingDown
)
