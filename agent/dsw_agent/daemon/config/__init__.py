"""The config: each key with its default and its reader, and the rules between keys."""

import grp
import hashlib
import operator
import os
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from dsw_agent import protocol
from dsw_agent.broker.gaps import HOUR_SECONDS
from dsw_agent.broker.state import Rules
from dsw_agent.daemon.config import reader
from dsw_agent.errors import UsageError
from dsw_agent.units import format_duration, parse_duration

SYSTEM_CONFIG = Path("/etc/dsw-agent/agent.yaml")
SYSTEM_STATE_DIR = Path("/var/lib/dsw-agent")
_DEFAULT_AMPERFD = Path("/run/amperf/bin/amperfd")
_AMPERF_MAX_PAUSE_SECONDS = 600
_DAY_SECONDS = 86400
_MAX_SOCKET_PATH_BYTES = 107


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not an address: give HOST:PORT, such as 127.0.0.1:9839")
    # As in Prometheus's own flags, `:9839` is every interface. A bare port stays private.
    return Address(
        match[1] or match[2] or ("0.0.0.0" if ":" in text else "127.0.0.1"), int(match[3])
    )


def group_id(name: str) -> int:
    try:
        return int(name) if re.fullmatch("[0-9]{1,9}", name) else grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"{name!r} is not a group here: give a group's name or number") from None


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _period(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.01:
        raise ValueError(f"{text!r} is too short: give 0.01s or more")
    return seconds


def _retention(text: str) -> float:
    """A wrong unit here deletes the ledger, so what may be meant as days or months is refused."""
    seconds = _period(text)
    if seconds < _DAY_SECONDS and not text[-1].isalpha():
        raise ValueError(f"{text!r} would be seconds: give a unit, such as {text}d for days")
    if re.fullmatch(r"[0-9]+ ?[mM]", text) and (minutes := int(seconds / 60)) <= 24:
        advice = f"give {minutes * 30}d for months, or {minutes * 60}s if you mean minutes"
        raise ValueError(f"{text!r} would be minutes: {advice}")
    return seconds


def _max_pause(text: str) -> int:
    seconds = parse_duration(text)
    if not 1 <= seconds <= _AMPERF_MAX_PAUSE_SECONDS or seconds != int(seconds):
        raise ValueError(f"{text!r} is not allowed: AMPerf takes whole seconds from 1s to 600s")
    return int(seconds)


def _budget(text: str) -> float:
    """Its lower limit depends on the margin, so `_conflict` checks that."""
    if (seconds := parse_duration(text)) > HOUR_SECONDS:
        raise ValueError(f"{text!r} is too long: give 1h at most, or null for no budget")
    return seconds


def _pause_mode(text: str) -> str:
    if text.lower() not in ("auto", "always", "never"):
        raise ValueError(f"{text!r} is not allowed: give auto, always or never")
    return text.lower()


def _default_socket() -> Path:
    usual = protocol.SYSTEM_SOCKET if os.geteuid() == 0 else protocol.user_sockets()[0]
    return Path(os.path.abspath(os.environ.get("DSW_AGENT_SOCKET") or usual))


def _default_state_dir() -> Path:
    return SYSTEM_STATE_DIR if os.geteuid() == 0 else Path(protocol.user_state_dir())


class Metrics(msgspec.Struct, frozen=True):
    listen: Annotated[Address | None, parse_address] = Address("127.0.0.1", 9839)


class Amperf(msgspec.Struct, frozen=True):
    path: Annotated[Path, _path] = _DEFAULT_AMPERFD
    pause: Annotated[str, _pause_mode] = "auto"
    max_pause: Annotated[int, _max_pause] = Rules.max_pause_seconds
    cooldown: Annotated[float, parse_duration] = Rules.cooldown_seconds
    call_timeout: Annotated[float, _period] = Rules.call_timeout_seconds
    poll: Annotated[float, _period] = 15
    max_gap_per_hour: Annotated[float | None, _budget] = None

    @property
    def path_is_set(self) -> bool:
        """Whether the config names an amperfd, even the usual one, and so says that it exists."""
        return self.path is not _DEFAULT_AMPERFD

    def path_problem(self) -> str | None:
        if self.path_is_set and not (os.path.isfile(self.path) and os.access(self.path, os.X_OK)):
            return (
                f"amperf.path: there is no program at {self.path}, so slots that need a pause "
                "are refused.\nCorrect it, or leave the key out if this instance has no AMPerf."
            )
        return None


class Slots(msgspec.Struct, frozen=True):
    margin: Annotated[float, _period] = Rules.margin_seconds
    fair_share: Annotated[float, _period] = Rules.fair_share_seconds
    evict_after: Annotated[float, _period] = Rules.evict_after_seconds
    max_time: Annotated[float | None, _period] = None


class Config(msgspec.Struct, frozen=True):
    socket: Annotated[Path, _path] = msgspec.field(default_factory=_default_socket)
    socket_group: Annotated[int | None, group_id] = None
    state_dir: Annotated[Path, _path] = msgspec.field(default_factory=_default_state_dir)
    retention: Annotated[float, _retention] = 90 * _DAY_SECONDS
    metrics: Metrics = Metrics()
    amperf: Amperf = Amperf()
    slots: Slots = Slots()

    @property
    def rules(self) -> Rules:
        return Rules(
            max_pause_seconds=self.amperf.max_pause,
            cooldown_seconds=self.amperf.cooldown,
            call_timeout_seconds=self.amperf.call_timeout,
            margin_seconds=self.slots.margin,
            fair_share_seconds=self.slots.fair_share,
            evict_after_seconds=self.slots.evict_after,
            gap_budget_seconds=self.amperf.max_gap_per_hour,
            max_time_seconds=self.slots.max_time,
        )


_GETTERS = {key: operator.attrgetter(key) for key in reader.keys(Config)}


class Loaded(NamedTuple):
    config: Config
    path: Path | None = None
    sha256: str | None = None


def default_path() -> Path:
    if os.geteuid() == 0:
        return SYSTEM_CONFIG
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base, "dsw-agent", "agent.yaml")


def find(given: str | None) -> Path | None:
    """The file to read, if any. One that was asked for by name must exist."""
    if named := given or os.environ.get("DSW_AGENT_CONFIG"):
        return Path(os.path.abspath(named))
    return default_path() if os.path.exists(default_path()) else None


def load(path: Path | None) -> Config:
    return load_with_source(path).config


def load_with_source(path: Path | None) -> Loaded:
    loaded = Loaded(Config())
    if path:
        data = reader.read(path)
        loaded = Loaded(reader.parse(path, data, Config), path, hashlib.sha256(data).hexdigest())
    if problem := _conflict(loaded.config):
        raise UsageError(f"{path}: {problem}" if path else problem)
    return loaded


def differences(one: Config, other: Config) -> list[str]:
    """The keys whose values differ, such as `slots.margin`."""
    return [
        key
        for key, value in _GETTERS.items()
        if value(one) != value(other) and not isinstance(value(one), msgspec.Struct)
    ]


def _conflict(config: Config) -> str | None:
    margin, budget = format_duration(config.slots.margin), config.amperf.max_gap_per_hour
    shortest_pause = int(config.slots.margin) + 1  # AMPerf takes whole seconds
    if config.amperf.max_pause < shortest_pause:
        longest = format_duration(config.amperf.max_pause)
        return f"amperf.max_pause ({longest}) must be longer than slots.margin ({margin})."
    if budget is not None and budget < shortest_pause:
        return (
            f"amperf.max_gap_per_hour ({format_duration(budget)}) must be longer than "
            f"slots.margin ({margin}): give {format_duration(shortest_pause)} to 1h, or null for "
            "no budget. To allow no pauses for a time, use `dsw-agent hold`."
        )
    if config.slots.evict_after < config.slots.margin:
        evict_after = format_duration(config.slots.evict_after)
        return f"slots.evict_after ({evict_after}) must be at least slots.margin ({margin})."
    if len(bytes(config.socket)) > _MAX_SOCKET_PATH_BYTES:
        return f"socket: {config.socket} is too long. Linux allows {_MAX_SOCKET_PATH_BYTES} bytes."
    return None
