"""Puts the daemon together, runs it, and takes it down."""

import asyncio
import contextlib
import logging
import signal
import socket
import time

import msgspec

from dsw_agent.broker import events
from dsw_agent.daemon import claims
from dsw_agent.daemon.api.operations import Operations
from dsw_agent.daemon.api.server import Server
from dsw_agent.daemon.config import Address, Config, Loaded, Metrics
from dsw_agent.daemon.detection import Detection
from dsw_agent.daemon.engine import Engine
from dsw_agent.daemon.ledger.writing import Ledger
from dsw_agent.daemon.metrics import exporter
from dsw_agent.daemon.metrics.collector import AgentCollector
from dsw_agent.daemon.recurring import Recurring
from dsw_agent.daemon.reloading import LiveConfig
from dsw_agent.daemon.supervisor import Notifier, logging_to_stderr
from dsw_agent.errors import AgentError
from dsw_agent.host.amperf import Amperf
from dsw_agent.version import __version__

_log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 1


def serve(loaded: Loaded) -> None:
    config = loaded.config
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to_stderr())
        stack.enter_context(claims.state_folder(config.state_dir))
        listener = stack.enter_context(claims.listening_socket(config.socket, config.socket_group))
        ledger = stack.enter_context(contextlib.closing(Ledger(config.state_dir)))
        scrapers = None
        if address := config.metrics.listen:
            scrapers = exporter.listen(address)
            bound = Address(address.host, scrapers.getsockname()[1])  # port 0 means any
            config = msgspec.structs.replace(config, metrics=Metrics(bound))
        _log.info("Starting dsw-agent %s with %s.", __version__, loaded.path or "no config file")
        asyncio.run(_run(LiveConfig(loaded, config), ledger, listener, scrapers))
        _log.info("Stopped.")


async def _run(
    live: LiveConfig, ledger: Ledger, listener: socket.socket, scrapers: socket.socket | None
) -> None:
    config, notifier, loop = live.current, Notifier(), asyncio.get_running_loop()
    engine = Engine(config.rules, ledger, Amperf(config.amperf.path, config.amperf.call_timeout))
    detection = Detection(engine, config.amperf)
    server = Server(Operations(live, engine, detection))

    def shut_down() -> None:
        notifier.notify("STOPPING=1")
        _log.info("Shutting down: first the holders stop, and AMPerf is resumed.")
        engine.handle(events.ShuttingDown())

    def configure(new: Config) -> None:
        engine.amperf.timeout_seconds, detection.config = new.amperf.call_timeout, new.amperf
        recurring.configure(new)
        engine.handle(events.Reloaded(new.rules))
        detection.refresh()

    hangup = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    loop.add_signal_handler(signal.SIGTERM, shut_down)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGINT, shut_down)

    first_detection = loop.create_task(detection.detect_gpus())
    engine.handle(events.Started())
    await detection.poll()
    await _first_look(engine, first_detection)
    if scrapers:
        exporter.serve(scrapers, AgentCollector(engine, detection))
    accepting = await server.start(listener)
    recurring = Recurring(config, ledger, detection, notifier)
    live.on_change = configure
    reloading = loop.create_task(_reload_on(hangup, live))
    metrics = f"http://{config.metrics.listen}/metrics" if scrapers else "off"
    _log.info("Listening at %s. Ledger: %s. Metrics: %s.", config.socket, ledger.path, metrics)
    notifier.notify("READY=1")

    await engine.finished
    reloading.cancel()
    recurring.stop()
    accepting.close()
    await engine.sampler.close()
    for _ in range(10):  # asyncio.run can hang if it cancels a child process that is just starting
        await asyncio.sleep(0)
    if engine.state.window:
        raise AgentError("AMPerf could not be resumed. The pause will expire by itself.")


async def _reload_on(hangup: asyncio.Event, live: LiveConfig) -> None:
    while await hangup.wait():
        hangup.clear()
        with contextlib.suppress(AgentError):  # it is in the log
            await live.reload()


async def _first_look(engine: Engine, gpus: asyncio.Task[None]) -> None:
    """Wait a moment, so that the first status is complete, unless a holder may be waiting."""
    until = time.monotonic() + (0 if engine.state.holders else _FIRST_LOOK_SECONDS)
    while (engine.state.call or not gpus.done()) and time.monotonic() < until:
        await asyncio.sleep(0.01)
