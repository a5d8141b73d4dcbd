"""Tells the broker whether a pause is needed, as GPUs and amperfd are found or lost."""

import asyncio
import logging
from collections.abc import Sequence

from dsw_agent.broker import events
from dsw_agent.broker.state import Need
from dsw_agent.daemon.config import Amperf
from dsw_agent.daemon.engine import Engine
from dsw_agent.errors import AgentError
from dsw_agent.host import gpus

_log = logging.getLogger(__name__)

_VERDICTS = {
    "pause": "Slots need AMPerf paused",
    "no_pause": "Slots need no pause",
    "impossible": "Refusing all slots",
}


class Detection:
    def __init__(self, engine: Engine, config: Amperf) -> None:
        self.inventory: gpus.Inventory | None = None
        self.amperf_present = engine.amperf.is_present()
        self.reason = ""
        self.config = config
        self._engine = engine
        self._detected = asyncio.Event()

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.inventory.gpus if gpu.uuid] if self.inventory else []

    async def claim(self, named: Sequence[str]) -> tuple[str, ...] | None:
        """The GPUs that a request gets for those it names: all, if they cannot be told apart."""
        await self._detected.wait()
        known = self.uuids
        if not (unknown := [uuid for uuid in named if uuid not in known]):
            return tuple(uuid for uuid in known if uuid in named)
        if self.inventory and len(self.inventory.gpus) == len(known) > 0:
            message = (
                f"the daemon knows no GPU {unknown[0]}.\n`dsw-agent status --json` lists its GPUs."
            )
            raise AgentError(message, "unknown_gpu")
        return None

    async def detect_gpus(self) -> None:
        found = await gpus.detect()
        known = self.inventory
        # GPUs do not change under a running instance, so a failure does not replace a success.
        if found != known and not (found.problem and known and known.gpus):
            self.inventory, self._engine.sampler.gpus = found, found.gpus
            names = [f"{gpu.name or 'a GPU'} ({gpu.architecture})" for gpu in found.gpus]
            _log.info(
                "Found %s.", ", ".join(names) or f"no GPU: {found.problem or 'NVML lists none'}"
            )
        self._detected.set()
        self.refresh()

    def refresh(self) -> None:
        self.amperf_present = self._engine.amperf.is_present()
        need, reason = decide(self.config, self.amperf_present, self.inventory)
        if reason != self.reason:
            self.reason = reason
            if verdict := _VERDICTS.get(need):
                _log.info("%s: %s (amperf.path is %s).", verdict, reason, self._engine.amperf.path)
        if need != self._engine.state.need:
            self._engine.handle(events.Detected(need))

    async def poll(self) -> None:
        self.refresh()
        # Without an amperfd there is nobody to ask, but a step lets a bad ledger catch up.
        self._engine.handle(events.PollDue() if self.amperf_present else events.Woke())


def decide(
    config: Amperf, amperf_present: bool, inventory: gpus.Inventory | None
) -> tuple[Need, str]:
    mode = config.pause
    if mode == "never":
        return "no_pause", "the config says never"
    if mode == "always" and amperf_present:
        return "pause", "the config says always"
    if mode == "always":
        return "impossible", "the config says always, but there is no amperfd"
    if not (amperf_present or config.path_is_set):
        return "no_pause", "there is no amperfd"
    if inventory is None:
        return "undecided", "the GPUs are being detected"
    why = inventory.why_pause()
    if why and not amperf_present:
        return "impossible", f"{why}, but there is no amperfd at the config's `amperf.path`"
    return ("pause", why) if why else ("no_pause", "every GPU is Hopper")
