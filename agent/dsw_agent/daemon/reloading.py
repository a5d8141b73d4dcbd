"""The config of the running daemon, and reading it again."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from dsw_agent import protocol
from dsw_agent.daemon import config
from dsw_agent.daemon.config import Config, Loaded
from dsw_agent.errors import AgentError, UsageError

_log = logging.getLogger(__name__)

# The daemon holds the first four open. A pause must be resumed by the amperfd that made it.
_NEED_RESTART = ("socket", "socket_group", "state_dir", "metrics.listen", "amperf.path")


class LiveConfig:
    def __init__(self, loaded: Loaded, current: Config) -> None:
        """`current` differs from what was loaded only in the port, where that was 0."""
        self.current = current
        self.on_change: Callable[[Config], None] = lambda _: None
        self._first = self._last = loaded
        self._one_at_a_time = asyncio.Lock()

    def describe(self) -> protocol.LoadedConfig:
        differing = config.differences(self._first.config, self._last.config)
        return {
            "path": str(self._last.path) if self._last.path else None,
            "sha256": self._last.sha256,
            "needs_restart": [key for key in differing if key in _NEED_RESTART],
        }

    async def reload(self) -> protocol.Reloaded:
        async with self._one_at_a_time:
            try:  # in a thread, since the file may be on a network disk that hangs
                self._last = await asyncio.to_thread(self._read)
            except UsageError as error:
                _log.error("Keeping the old config: %s", error)
                raise AgentError(
                    f"{error}\nThe daemon keeps its old config.", "bad_config"
                ) from None
        old, new = self.current, self._last.config
        moved = new.amperf.path != old.amperf.path
        amperf = replace(new.amperf, path=old.amperf.path) if moved else new.amperf
        self.current = replace(old, retention=new.retention, amperf=amperf, slots=new.slots)
        changed, loaded = config.differences(old, self.current), self.describe()
        source = loaded["path"] or "the defaults"
        _log.info("Reloaded %s. Changed: %s.", source, ", ".join(changed) or "nothing")
        if keys := loaded["needs_restart"]:
            _log.warning("Keeping the old %s: a change there needs a restart.", ", ".join(keys))
        self.on_change(self.current)
        return {
            "event": "reloaded",
            "path": loaded["path"],
            "changed": changed,
            "needs_restart": keys,
        }

    def _read(self) -> Loaded:
        path = self._last.path or config.find(None)
        if path and path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file, so it cannot be read again.")
        return config.load_with_source(path)
