"""Runs the broker in real time: each event is stepped, written down, and only then acted on."""

import asyncio
import collections
import logging
import threading
from collections.abc import Callable

from dsw_agent.broker import effects, events, machine
from dsw_agent.broker.state import Action, Rules, State
from dsw_agent.daemon.ledger.writing import Ledger
from dsw_agent.daemon.metrics.sampler import Sampler
from dsw_agent.host.amperf import Amperf, Answer

_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, rules: Rules, ledger: Ledger, amperf: Amperf) -> None:
        self.state = State(**vars(ledger.checkpoint.memory), rules=rules)
        self.totals = ledger.checkpoint.totals
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self.ledger, self.amperf, self.clock = ledger, amperf, ledger.clock
        self.sampler = Sampler(ledger.add_gpu_utilization)
        # A scrape reads the clock and the state under this lock, so no counter is seen to fall.
        # It is never held across I/O.
        self.lock = threading.Lock()
        self.on_effects: Callable[[list[effects.Effect]], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._alarm: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, event: events.Event) -> None:
        if self.finished.done():
            return
        try:
            self._handle(event)
        except Exception as error:
            # A restart from the ledger is safe. Going on from half a step is not.
            self.finished.set_exception(error)

    def _handle(self, event: events.Event) -> None:
        with self.lock:
            now = self.clock.now()
            happened = machine.step(self.state, event, now)
            for effect in happened:
                self.totals.count(effect)
        calls = [effect for effect in happened if isinstance(effect, effects.CallAmperf)]
        held = isinstance(event, events.Held | events.HoldPlanned)
        flush = held or any(call.action != "status" for call in calls)
        recorded = self.ledger.write(self.state, happened, flush)
        self.sampler.follow(gap_is_open=self.state.gap is not None)
        self.on_effects(happened)
        for call in calls:
            task = self._loop.create_task(self._call(call, recorded))
            self._tasks.add(task)
            task.add_done_callback(self._call_ended)
        for effect in happened:
            if isinstance(effect, effects.Log):
                _log.log(logging.WARNING if effect.warning else logging.INFO, "%s", effect.sentence)
        if self._alarm:
            self._alarm.cancel()
        if (wake_at := machine.wake_at(self.state, now)) is not None:
            delay = wake_at - self.clock.now()
            self._alarm = self._loop.call_later(delay, self.handle, events.Woke())
        if machine.may_exit(self.state):
            self.finished.set_result(None)

    async def _call(self, call: effects.CallAmperf, recorded: bool) -> None:
        if call.action == "pause" and not recorded:
            self.handle(events.Answered(call.serial, "unrecorded", self.ledger.problem or ""))
            return
        answer = await self._ask(call.action, call.seconds)
        with self.lock:
            self.calls[call.action, answer.result] += 1
        self.handle(events.Answered(call.serial, *answer))

    def _call_ended(self, task: asyncio.Task[None]) -> None:
        """The broker would wait for ever for the answer to a call that crashed."""
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.finished.done():
            self.finished.set_exception(error)

    async def _ask(self, action: Action, seconds: int) -> Answer:
        if action == "pause":
            return await self.amperf.pause(seconds)
        return await (self.amperf.resume() if action == "resume" else self.amperf.status())
