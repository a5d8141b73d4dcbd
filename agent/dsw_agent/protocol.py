"""The socket's messages, addresses and limits: all that the daemon and its clients share.

Each message is one JSON object on one line. Standard library only, since `run` imports this.
Durations are seconds. A GPU is named by its UUID, and `gpus` is None for all of them.
The daemon refuses fields that it does not know, so send an optional field only when it is used.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

Message = dict[str, Any]

SYSTEM_SOCKET = "/run/dsw-agent/agent.sock"

DEFAULT_GAPS_SINCE = "1d"

MAX_LINE_BYTES = 64 * 1024
MAX_NESTING = 16
MAX_NOTE_CHARACTERS = 1000  # also of a reason
MAX_NAME_CHARACTERS = 255
MAX_GPUS = 64
MAX_CONNECTIONS_PER_USER = 2048
MAX_CONNECTIONS = 8192
MAX_IDLE_SECONDS = 60  # for a connection that neither waits nor holds


# One slot: the request, and the events that follow it.


class Request(NamedTuple):
    """The fields of `acquire`."""

    time: float | Literal["max"] | None = None
    wait: float | None = None
    linger: float = 0.0
    yields: bool = False
    note: str = ""
    program: str = ""  # its name alone, since command lines can hold secrets
    user: str | None = None
    join: int | None = None  # the slot that the client was started under
    gpus: Sequence[str] | None = None


class _Hold(TypedDict):
    seconds: float  # until it ends
    user: str
    reason: str


class Hold(_Hold, total=False):
    starts_in: float  # only while it is planned


class Queued(NamedTuple):
    id: int
    position: int
    eta: float | None
    reason: str
    fits: float | None = None  # a shorter `time` that would not have to wait for that reason
    hold: Hold | None = None  # with the reason `hold`
    could_share: bool = False  # it waits only because it named no GPUs


class Granted(NamedTuple):
    id: int
    seconds: float | None
    margin: float
    evict_after: float
    joined: bool = False
    gpus: Sequence[str] | None = None
    gpus_unknown: bool = False  # it named GPUs, but has all: the daemon cannot tell them apart


class Stop(NamedTuple):
    id: int
    reason: str
    by: str | None = None  # with the reasons `cancelled` and `hold`: who did it
    why: str = ""  # and the reason that they gave
    hold: Hold | None = None  # with the reason `hold`, while it lasts


Event = Queued | Granted | Stop
_EVENTS: dict[str, type[Event]] = {"queued": Queued, "granted": Granted, "stop": Stop}


class Released(TypedDict):
    event: Literal["released"]
    id: int


class _Error(TypedDict):
    event: Literal["error"]
    code: str
    message: str


class Error(_Error, total=False):
    id: int  # of the request that it ends
    by: str  # with the code `cancelled`, as in Stop
    why: str


# The other operations. Besides `op`, `cancel` needs its `id` and `hold` its `seconds`.


class ReleaseOp(TypedDict, total=False):
    op: Literal["release"]
    linger: float | None


class ReclaimOp(TypedDict):
    op: Literal["reclaim"]
    id: int
    token: str  # from the message `granted`


class CancelOp(TypedDict, total=False):
    op: Literal["cancel"]
    id: int
    user: str | None
    reason: str


class HoldOp(TypedDict, total=False):
    op: Literal["hold"]
    seconds: float  # 0 ends the hold, and any planned one
    starts_in: float  # plans it; `seconds` then counts from its start
    reason: str
    now: bool
    user: str | None


class ReloadOp(TypedDict):
    op: Literal["reload"]


class StatusOp(TypedDict, total=False):
    op: Literal["status"]
    calls: bool


class GapsOp(TypedDict, total=False):
    op: Literal["gaps"]
    since: float


# Their answers.


class Cancelled(TypedDict):
    event: Literal["cancelled"]
    id: int
    held: bool
    lingered: bool


class _Planned(TypedDict, total=False):
    planned_hold: Hold


class Held(_Planned):
    """With `starts_in`, `hold` and `previous` are plans. Else any plan is `planned_hold`."""

    event: Literal["held"]
    hold: Hold | None
    previous: Hold | None  # the hold that this one replaced or ended
    holders: "list[Holder]"


class Reloaded(TypedDict):
    event: Literal["reloaded"]
    path: str | None
    changed: list[str]  # keys such as `slots.margin`, which now have their new values
    needs_restart: list[str]  # keys that keep their old values until a restart


class Slot(TypedDict):
    id: int
    uid: int
    user: str
    program: str
    note: str
    gpus: Sequence[str] | None


class Holder(Slot):
    yields: bool
    state: Literal["running", "stopping", "overrun", "unclaimed"]
    held: float
    seconds: float | None


class Waiter(Slot):
    yields: bool
    position: int
    time: float | Literal["max"] | None
    waited: float
    eta: float | None
    reason: str


class Lingering(Slot):
    """A slot that has ended, and keeps the window open."""

    seconds: float


class Monitor(_Planned):
    state: str
    cooldown: float
    window: float | None
    budget: float | None
    path: str
    hold: Hold | None


class Gpu(TypedDict):
    index: int
    uuid: str
    name: str
    architecture: str
    gpm: bool | None
    problem: str | None


class Limits(TypedDict):
    max_pause: int
    full_window: float
    cooldown: float
    max_gap_per_hour: float | None
    margin: float
    fair_share: float
    evict_after: float
    max_time: float | None


class LoadedConfig(TypedDict):
    path: str | None
    sha256: str | None  # of the file as it was loaded
    needs_restart: list[str]


class Call(TypedDict):
    command: Sequence[str]
    started: float
    seconds: float
    exit_code: int | None
    output: str


class _Status(TypedDict):
    event: Literal["status"]
    version: str
    monitor: Monitor
    pause_required: bool
    pause_reason: str
    gpus: list[Gpu]
    holders: list[Holder]
    queue: list[Waiter]
    lingering: Lingering | None
    limits: Limits
    config: LoadedConfig
    metrics: str | None
    problems: list[str]


class Status(_Status, total=False):
    calls: list[Call]


class UserTotal(TypedDict):
    user: str
    seconds: float
    gaps: int


class Gap(TypedDict):
    started: float
    ended: float | None
    seconds: float
    cause: str
    gpu_utilization: float | None  # the mean ratio over all GPUs
    slots: list[Slot]


class _Gaps(TypedDict):
    event: Literal["gaps"]
    since: float
    until: float
    retention: float
    problem: str | None
    gaps: list[Gap]
    users: list[UserTotal]  # the largest first


class Gaps(_Gaps, total=False):
    pruned_until: float  # the end of the last gap that `retention` has deleted, if it has


ANSWERS: dict[str, Any] = {
    "cancelled": Cancelled,
    "held": Held,
    "reloaded": Reloaded,
    "status": Status,
    "gaps": Gaps,
}


def acquire(request: Request) -> Message:
    message = {"op": "acquire", **request._asdict()}
    if request.gpus is None:
        del message["gpus"]
    return message


def to_message(event: Event) -> Message:
    return {"event": type(event).__name__.lower(), **event._asdict()}


def to_event(message: Message) -> Event | None:
    """Unknown events and fields are ignored, so that an old client suits a new daemon."""
    kind = _EVENTS.get(message.get("event", ""))
    return kind(**{key: message[key] for key in kind._fields if key in message}) if kind else None


def error(code: str, message: str) -> Message:
    return {**Error(event="error", code=code, message=message)}


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, allow_nan=False).encode() + b"\n"


def user_state_dir() -> str:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(base, "dsw-agent")


def user_sockets() -> list[str]:
    """A user's own daemon listens at the first. One from a startup script has no runtime folder."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    folders = [os.path.join(runtime, "dsw-agent")] if runtime else []
    return [os.path.join(folder, "agent.sock") for folder in (*folders, user_state_dir())]
