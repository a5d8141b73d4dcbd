"""The loop of a run: wait until a segment is due and has space, get a slot, record, repeat."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Literal

from dsw_agent.client.messages import GPUS_UNKNOWN, hold_in_words, reason_in_words, stop_in_words
from dsw_agent.errors import AgentError
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.recording.captures import Captures
from dsw_agent.profiling.recording.collector import Collector, Outcome
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.limits import REACTION_SECONDS, Limits
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.recording.schedule import Decision, Facts, Schedule
from dsw_agent.profiling.recording.slots import Slots
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Granted, Message, Queued, to_message
from dsw_agent.units import format_duration

_TICK_SECONDS = 0.2
_BUSY_SECONDS = 5  # AMPerf or the last holder may take a moment to let go of the counters
_STOP_PATIENCE_SECONDS = 60  # without a slot, whose eviction otherwise sets the limit
_WRITE_PATIENCE_SECONDS = 120  # beyond twenty times the estimate

Phase = Literal["starting", "idle", "waiting", "recording", "writing", "no_room", "stopped"]


class Loop:
    """Other threads may read its attributes, add to its `captures`, and call `stop`."""

    def __init__(
        self,
        collector: Collector,
        schedule: Schedule,
        slots: Slots,
        limits: Limits,
        folder: RunFolder,
        messenger: Messenger,
    ) -> None:
        self.phase: Phase = "starting"
        self.begun = threading.Event()  # it no longer waits for its first slot
        self.ending: Ending | None = None  # of the whole recording
        self.obstacle: str | None = None  # what last kept it from recording
        self.captures = Captures()
        self._collector, self._schedule, self._slots = collector, schedule, slots
        self._limits, self._folder, self._messenger = limits, folder, messenger
        self._in_slot = False
        self._collected_bytes = 0
        self._wait_reason: str | None = None  # as the user last heard it

    def run(self) -> Ending:
        """Raises AgentError if there is no use in trying again."""
        try:
            while not (ending := self._final_ending(collecting=False)):
                self._step()
            self.ending = ending
            return ending
        finally:
            self.phase = "stopped"
            with contextlib.suppress(AgentError):  # a cancel changes nothing now
                self._slots.give_back()
            self.captures.close()
            self.begun.set()
            self._collector.close()

    def stop(self, ending: Ending = Ending.STOP) -> None:
        self.ending = self.ending or ending
        self.captures.wake()

    def _step(self) -> None:
        slots, wait, now = self._slots, self._schedule.wait, time.monotonic()
        is_due = self._schedule.seconds_due(self._facts(False), now) is not None
        if shortage := is_due and self._limits.shortage():
            if self.phase != "no_room":
                self._messenger.say(f"recording waits: {shortage}")
            self.obstacle = shortage
            self.captures.refuse(shortage)
        self.phase = "no_room" if shortage else "waiting" if is_due else "idle"
        if self._decide(self._facts(False)._replace(has_room=not shortage)).start:
            self._record()
            return
        is_late = slots.is_delayed and wait is not None and now >= slots.asked_at + wait
        if not self.ending and (self.begun.is_set() or is_late or slots.asked_at == math.inf):
            if is_late and not self.begun.is_set():
                self._messenger.say("there is no slot yet, so the run begins without one.")
            self._collector.idle()
            if not self.begun.is_set():
                self._begin()
                return
        self._wait(_TICK_SECONDS)

    def _begin(self) -> None:
        self._schedule = self._schedule.begun(time.monotonic())
        self.begun.set()

    def _facts(self, collecting: bool) -> Facts:
        stop = self._slots.stop
        return Facts(
            collecting=collecting,
            needs_slot=self._collector.needs_slot,
            holds_slot=self._slots.is_held,
            in_slot=self._in_slot,
            slot_ending=Ending.of_slot(stop.reason) if stop else None,
            capture_seconds=self.captures.seconds(),
        )

    def _decide(self, facts: Facts) -> Decision:
        decision = self._schedule.decide(facts, time.monotonic())
        if not self._in_slot:
            with self._failures_noted():
                self._slots.ask_for(decision.slot_seconds, self.captures.note())
        return decision

    def _final_ending(self, collecting: bool) -> Ending | None:
        ending = self.ending or self._collector.final_ending()
        return ending or self._schedule.final_ending(time.monotonic(), collecting)

    # One segment.

    def _record(self) -> None:
        segment = Segment(index=self._folder.reserve_index(), started=time.time())
        if self._start(segment):
            ending = Ending.ERROR
            try:
                ending = self._watch(segment)
            finally:
                self._end(segment, ending)

    def _start(self, segment: Segment) -> bool:
        slots, grant = self._slots, self._slots.grant if self._slots.is_held else None
        margin, seconds = (grant.margin, grant.seconds or math.inf) if grant else (0, 0)
        try:
            self._collector.start(segment, slots.deadline if grant else None, margin)
        except AgentError as error:
            self._folder.drop(segment)
            is_early = grant and time.monotonic() < slots.granted_at + min(
                _BUSY_SECONDS, seconds / 2
            )
            if error.code == "again" or (error.code == "busy" and is_early):
                self._wait(0.25)
                return False
            if self._collector.may_retry():
                self._folder.update(segment, status="failed", ended=time.time(), problem=str(error))
                self._folder.add(segment)
            with self._failures_noted():
                slots.give_back()
                raise
            return False
        segment.started, self._in_slot, self._collected_bytes = time.time(), bool(grant), 0
        self._folder.add(segment)
        # An ending that can be put off comes early, so that the segment still fits its slot.
        lead = min(margin, seconds / 4) if self._schedule.between_slots else -math.inf
        self._schedule = self._schedule.started(
            time.monotonic(), bool(grant), slots.deadline - lead
        )
        self.phase = "recording"
        self._begin()
        return True

    def _watch(self, segment: Segment) -> Ending:
        collector, slots = self._collector, self._slots
        while True:
            self._collected_bytes = max(self._collected_bytes, collector.collected_bytes())
            ending = self._final_ending(collecting=True) or collector.watch()
            if ending := ending or self._limits.reason_to_end(self._collected_bytes):
                return ending
            if ending := self._decide(self._facts(True)).stop:
                grace = slots.grant.margin / 2 if slots.grant else 0
                is_overdue = self._in_slot and time.monotonic() > slots.stopped_at + grace
                if is_overdue or not collector.should_go_on():
                    return ending
            elif self.captures.are_waiting and (self._in_slot or not collector.needs_slot):
                collector.await_readiness()
                self._folder.update(segment, note=self.captures.note())
                self.captures.begin(segment.index, self._folder.report(segment.index))
            self._wait(_TICK_SECONDS)

    def _end(self, segment: Segment, ending: Ending) -> None:
        stop, grant = self._slots.stop, self._slots.grant if self._in_slot else None
        why = stop_in_words(stop) if stop and stop.reason == ending.ended_by else ending.words
        served = self.captures.end(ending.ended_by, why)
        self._stop_collecting(grant)
        ended = time.time()
        if ending.is_final:
            self.stop(ending)
        if grant:
            lingers = [capture.asked.linger for capture in served]
            if ending is not Ending.CANCELLED and self._next_follows_within(grant.margin):
                lingers.append(grant.margin)  # the next segment then shares this pause
            self._in_slot = False
            with self._failures_noted():
                self._slots.give_back(max(lingers, default=0))
        self._folder.update(segment, status="writing", ended=ended, ended_by=ending.ended_by)
        self.phase = "writing"
        write_seconds = self._await_writing()

        def tell(message: Message) -> None:
            for capture in served:
                capture.end({"event": "written", **message})

        findings = any(capture.asked.findings for capture in served)
        damage = self._limits.full_temp()
        size = self._collector.finish(
            Outcome(segment, ending, why, bool(grant), damage, findings, tell)
        )
        self._limits.learn(self._collected_bytes, size, write_seconds)

    def _next_follows_within(self, seconds: float) -> bool:
        is_due = self._schedule.seconds_due(self._facts(False), time.monotonic()) is not None
        is_quick = self._limits.write_seconds(self._collected_bytes) < seconds
        return is_due and is_quick and not self._final_ending(collecting=False)

    def _stop_collecting(self, grant: Granted | None) -> None:
        patience = max(grant.margin, 0.9 * grant.evict_after) if grant else _STOP_PATIENCE_SECONDS
        give_up_at = time.monotonic() + patience
        while not self._collector.stop():
            if self._limits.temp_is_critical():
                give_up_at = min(give_up_at, time.monotonic() + REACTION_SECONDS)
            if time.monotonic() >= give_up_at:
                self._collector.kill(self._limits.full_temp() or "nsys did not stop collecting")
            self._wait(0.01)

    def _await_writing(self) -> float:
        """Returns how long it took."""
        began, estimate = time.monotonic(), self._limits.write_seconds(self._collected_bytes)
        if estimate > 5 and self.ending is Ending.JOB_EXIT:
            self._messenger.say("the job has ended, and its last report is being written.")
        while not self._collector.is_written():
            full = self._limits.full_temp()  # it can then wait forever for data that is lost
            if time.monotonic() >= began + (0 if full else _WRITE_PATIENCE_SECONDS) + 20 * estimate:
                self._collector.kill(full or "nsys did not finish a report")
            self.captures.expire()
            self._wait(0.03)
        return time.monotonic() - began

    # Waiting, and what is heard meanwhile.

    def _wait(self, seconds: float) -> None:
        seconds = min(seconds, self._schedule.seconds_to_next_change(time.monotonic()))
        with self._failures_noted():
            event = self._slots.wait(seconds, self.captures.descriptors)
            if isinstance(event, Queued):
                self._on_queued(event)
            elif isinstance(event, Granted):
                self._wait_reason = self.obstacle = None
                self._messenger.send("dequeued")
                if event.gpus_unknown:
                    self._messenger.say_once(GPUS_UNKNOWN)
        self.captures.refresh()
        if self._slots.is_delayed:
            self.captures.expire()

    def _on_queued(self, queued: Queued) -> None:
        why = hold_in_words(queued.hold) if queued.hold else reason_in_words(queued.reason)
        self.obstacle = f"no slot was granted in time: {why}"
        self.captures.tell(to_message(queued))
        if not self.begun.is_set():
            self._messenger.send("queued", **queued._asdict())
        elif self._slots.is_delayed and not self._schedule.on_demand:
            if queued.reason != self._wait_reason:  # a countdown would hide the job's output
                self._messenger.say(_wait_in_words(queued, why))
            self._wait_reason = queued.reason

    @contextlib.contextmanager
    def _failures_noted(self) -> Iterator[None]:
        """In an on-demand run, a failure or a cancel ends only the captures that are waiting."""
        try:
            yield
        except AgentError as error:
            text, on_demand = str(error), self._schedule.on_demand
            self.captures.refuse(text, error.code)
            if error.code == "cancelled" and not on_demand:
                self.stop(Ending.CANCELLED)
            elif error.code == "permission" or not self._collector.may_retry():
                raise
            elif on_demand:
                text = f"a capture failed: {text}"
            else:
                text += "\nThe job continues, and recording will be tried again."
            if error.code != "no_daemon" or str(error) != self.obstacle:
                self._messenger.say(text)
            self.obstacle = str(error)
            self._schedule = self._schedule.failed(time.monotonic(), error.code == "no_daemon")


def _wait_in_words(queued: Queued, why: str) -> str:
    if queued.reason == "reconnecting":
        return "the daemon has stopped. The job continues. Recording resumes when it is back."
    when = "" if queued.eta is None else f" in about {format_duration(queued.eta)}"
    return f"the next slot is due{when}: {why}."
