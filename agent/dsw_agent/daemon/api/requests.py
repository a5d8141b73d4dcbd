"""Checks what clients send."""

import re
from typing import Annotated, Literal

import msgspec

from dsw_agent import protocol
from dsw_agent.errors import AgentError
from dsw_agent.units import MAX_DURATION_SECONDS, parse_duration

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_DURATION_SECONDS)]
SomeSeconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_DURATION_SECONDS)]
Name = Annotated[str, msgspec.Meta(max_length=protocol.MAX_NAME_CHARACTERS)]
Note = Annotated[str, msgspec.Meta(max_length=protocol.MAX_NOTE_CHARACTERS)]
Gpus = Annotated[tuple[Name, ...], msgspec.Meta(min_length=1, max_length=protocol.MAX_GPUS)]


class _Request(msgspec.Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    pass


class Acquire(_Request):
    time: SomeSeconds | Literal["max"] | None = None
    wait: Seconds | None = None
    linger: Seconds | None = None
    yields: bool = False
    note: Note | None = None
    program: Name | None = None
    user: Name | None = None
    join: int | None = None
    gpus: Gpus | None = None


class Release(_Request):
    linger: Seconds | None = None


class Reclaim(_Request):
    id: int
    token: str


class Cancel(_Request):
    id: int
    user: Name | None = None
    reason: Note | None = None


class Hold(_Request):
    seconds: Seconds
    starts_in: SomeSeconds | None = None
    now: bool = False
    user: Name | None = None
    reason: Note | None = None


class Reload(_Request):
    pass


class Status(_Request):
    calls: bool = False


class Gaps(_Request):
    since: Seconds = parse_duration(protocol.DEFAULT_GAPS_SINCE)


Request = Acquire | Release | Reclaim | Cancel | Hold | Reload | Status | Gaps
_decoder = msgspec.json.Decoder(Request)


def parse(line: bytes) -> Request:
    if _nesting(line) > protocol.MAX_NESTING:
        raise AgentError(f"the message nests deeper than {protocol.MAX_NESTING}.", "bad_request")
    try:
        request: Request = _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeError) as error:
        hint = (
            " The operations are acquire, release, reclaim, cancel, hold, reload, status and gaps."
        )
        problem = f"{str(error)[:200]}.{hint if 'op`' in str(error) else ''}"
        raise AgentError(f"bad message: {problem}", "bad_request") from None
    return request


def _nesting(line: bytes) -> int:
    depth = deepest = 0
    # The closing quote is optional so that an unclosed string is scanned only once.
    for token in re.findall(rb'"(?:[^"\\]|\\.)*"?|[][{}]', line):
        depth += (token in (b"[", b"{")) - (token in (b"]", b"}"))
        deepest = max(deepest, depth)
    return deepest
