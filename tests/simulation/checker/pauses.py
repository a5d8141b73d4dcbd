"""Paused first, inside the limits, and monitoring comes back."""

import math
from dataclasses import dataclass

from simulation.checker.verdict import SLACK, require

NEVER = math.inf


@dataclass
class Knowledge:
    """What the agent's own calls, and the answers to them, have shown it."""

    # none; asking; doubt (the call failed); open (confirmed, and fit for slots); ending
    stage: str = "none"
    tries: tuple = ()  # the calls to pause that are behind the stage
    over_by: float = 0  # none of them can last longer
    reading_before: str = "unknown"
    confirmed_at: float = 0
    linger_until: float = 0
    lingerer: int = 0
    last_slot: int = 0
    asked_for: object = None
    reloaded: bool = False  # since the first try
    resume: object = None  # the last call to resume, once it has answered
    resumed_at: float = 0
    disputed: bool = False  # a status has said "paused" within a cooldown of that answer
    cooldown_until: float = 0


def is_the_agents(pause):
    return bool(pause and pause.call and not pause.call.hidden)


class Pauses:
    def __init__(self, world, checker):
        self._world, self._checker, self._config = world, checker, world.scenario
        self.known = Knowledge()
        self.gap_ended_at = 0
        self._forgotten_resume = False

    def started(self):
        self.reading, self._read_at, self.failures = "unknown", None, 0
        self.sighted = self._giving_up = self._must_stop = False
        self._status = self._changing = None  # the calls whose answers are awaited
        self.last_heard_at = self._world.now
        if not self._checker.slots.held_in_window():
            self.spoil()

    def forget(self, on_disk):
        self._forgotten_resume |= on_disk.stage == "open" != self.known.stage
        self.known = on_disk

    def died(self):
        if self.known.stage in ("asking", "doubt"):
            self._may_have_paused()

    def spoil(self):
        """The window is of no more use to anyone."""
        if self.known.stage == "open":
            self.known.stage = "ending"

    def linger(self, id_, seconds):
        if self.known.stage == "open":
            worthwhile_until = self._usable_until() - self._config.full_window / 10
            until = min(self._world.now + seconds, worthwhile_until)
            if until > self.known.linger_until:
                self.known.linger_until, self.known.lingerer = until, id_

    def end_linger(self, id_):
        known = self.known
        lingering = known.stage == "open" and self._world.now < known.linger_until
        if lingering and id_ in (known.lingerer, known.last_slot):
            self._checker.seen["lingers cancelled"] += 1
            known.linger_until = 0

    def spare_seconds(self, client):
        """What is left of the window beyond the client's need, if its slot starts now."""
        known, now, needs = self.known, self._world.now, self._checker.slots.needs(client)
        if known.stage != "open":
            return -NEVER
        if now > known.confirmed_at:
            return self._usable_until() - now - needs
        # The call's time does not count, and nor does a reload during the call.
        spare = known.tries[0].seconds - self._config.margin - needs
        return max(0, spare) if client is known.asked_for and known.reloaded else spare

    def now_or_start_of_call(self):
        """The time that a call to pause takes does not count against a request."""
        known, now = self.known, self._world.now
        in_call = known.stage == "asking" or (known.stage == "open" and now == known.confirmed_at)
        return known.tries[0].started if in_call else now

    def fits_until(self, needs):
        return self._usable_until() - needs if self.known.stage == "open" else 0

    def may_be_pausing(self):
        slots = self._checker.slots
        free = not slots.held() and not slots.on_hold()
        cooled = self._world.now >= self.known.cooldown_until
        return self.known.stage in ("asking", "doubt") or (free and cooled)

    def just_read(self, reading):
        return self.reading == reading and self._read_at == self._world.now

    def monitoring_is_back(self):
        """A status says so, or none has contradicted a resume for a margin."""
        known = self.known
        resumed = known.resume and known.resume.meaning in ("ok", "idle")
        settled = resumed and self._world.now >= known.resumed_at + self._config.margin
        return known.stage == "none" or (
            settled and not known.disputed and self.just_read("unknown")
        )

    def unsettled(self):
        return self.known.stage in ("asking", "doubt", "open")

    def _usable_until(self):
        first = self.known.tries[0]
        return first.started + first.seconds - self._config.margin

    # What the agent does.

    def admit(self, client, deadline):
        """A slot is granted where a pause is needed. Returns the latest deadline it may have."""
        known, now, pauses = self.known, self._world.now, self._world.amperf.pauses
        require(known.stage == "open", "paused first: granted with no confirmed pause")
        self._checker.seen["slots in a shared window"] += now > known.confirmed_at
        fits = self.spare_seconds(client) >= -SLACK and deadline > now
        require(fits, "length: granted, but it does not fit")
        # Exempt: the "ok" was a lie, or was said of a pause that the agent did not know of.
        if own := next((p for p in reversed(pauses[-3:]) if p.call in known.tries), None):
            lasts = own.expires_at + SLACK >= deadline + self._config.margin
            require(lasts, "paused first: the pause will expire inside the slot's margin")
            # Exempt: someone else has resumed, and no status has shown it yet.
            on = own.ended == NEVER or own.ended_by == "outsider" or self._forgotten_resume
            require(on, "paused first: granted while AMPerf collects")
        return self._usable_until()

    def called(self, call):
        if call.action == "status":
            self._status = call
            return
        require(not self._changing, "limits: two calls that change AMPerf at once")
        self._checker.seen[f"calls to {call.action}"] += 1
        self._changing, self._status = call, None
        if call.action == "pause":
            self._asks_to_pause(call)
        else:
            self._asks_to_resume()

    def _asks_to_pause(self, call):
        known, now, config = self.known, self._world.now, self._config
        slots = self._checker.slots
        retry = known.stage == "doubt" and self.reading == "unknown"
        call.max_pause, call.budget = config.max_pause, config.budget
        if retry:  # a reload leaves a window as it is
            call.max_pause, call.budget = known.tries[0].max_pause, known.tries[0].budget
        require(1 <= call.seconds <= call.max_pause, "limits: a pause of the wrong length")
        require(not slots.on_hold(), "hold: a pause during a hold")
        in_time = now + call.seconds <= slots.clear_by() + SLACK
        require(in_time, "planned hold: a pause could last into it")
        self._checker.seen["pauses cut short by a planned hold"] += (
            slots.clear_by() < now + call.seconds + 1
        )
        require(now >= known.cooldown_until, "limits: a pause inside a known cooldown")
        require(slots.first_in_line() and slots.need == "pause", "limits: a needless pause")
        require(self._read_at == now, "others: a pause without asking for the status first")
        require(self.reading != "paused", "others: a pause on top of someone else's")
        if not retry:
            self._drop()
            known.reading_before, self._forgotten_resume = self.reading, False
            known.asked_for, known.reloaded = slots.first_in_line(), False
            self._check_last_pause()
        self._checker.record.afford(call)
        known.stage, known.tries = "asking", (*known.tries, call)
        known.over_by = now + config.call_timeout + call.seconds
        self._giving_up, known.linger_until = False, 0

    def _check_last_pause(self):
        pauses = self._world.amperf.pauses
        # Exempt: when someone else resumed, the agent cannot tell when the cooldown began.
        if pauses and is_the_agents(last := pauses[-1]) and last.ended_by != "outsider":
            cooled = self._world.now + SLACK >= last.ended + self._config.cooldown
            require(cooled, "limits: a pause during the agent's last one, or its cooldown")

    def _asks_to_resume(self):
        known, now, slots = self.known, self._world.now, self._checker.slots
        held = slots.held()
        first = None if slots.on_hold() else slots.first_in_line()
        ours = known.stage in ("open", "ending") and now <= known.over_by + SLACK
        require(ours, "others: a resume when no pause can be the agent's")
        if known.stage == "open" and self.reading != "collecting":
            require(now + SLACK >= self._holders_until(), "sharing: resumed under a holder")
            if first and slots.need == "pause" and not held:
                fits = now + slots.needs(first) + SLACK < self._usable_until()
                require(not fits, "sharing: resumed though the first in line fits")
        known.stage, known.resume = "ending", None

    def _holders_until(self):
        return max((slot.overruns_at for slot in self._checker.slots.held_in_window()), default=0)

    # What it is told.

    def answered(self, call):
        if call is self._status:
            self._status, self.reading, self._read_at = None, call.meaning, self._world.now
            self._told_status(call)
        elif call is self._changing:
            self._changing, self.last_heard_at = None, self._world.now
            self.failures += call.meaning in ("failed", "timeout")
            self._checker.seen[f"answers to {call.action}: {call.meaning}"] += 1
            if call.action == "pause":
                self._told_of_pause(call)
            else:
                self.known.resume, self.known.resumed_at = call, self._world.now
                self.known.cooldown_until = self._world.now + self._config.cooldown
                self.known.disputed = False

    def _told_of_pause(self, call):
        known, now = self.known, self._world.now
        known.over_by = now + call.seconds
        if call.meaning == "ok":
            late = now >= self._usable_until()
            known.stage, known.confirmed_at = "ending" if late else "open", now
            self.failures = self.failures + 1 if late else 0
            self.reading = "unknown"
        elif call.meaning == "timeout" or (call.meaning == "already" and len(known.tries) > 1):
            self._may_have_paused()
        elif call.meaning == "failed" and not self._checker.record.shows("external"):
            known.stage = "doubt"
        else:
            self._drop()
            self.sighted = call.meaning == "already"
            if call.meaning == "cooldown":
                known.cooldown_until = now + call.retry_after

    def _may_have_paused(self):
        if self._checker.record.shows("external"):
            self._drop()  # a resume could end the pause that someone else is known to have
        else:
            self.known.stage = "ending"

    def _drop(self):
        """Exempt: a call that paused without saying so, where nothing showed it to be ours."""
        known = self.known
        if known.stage in ("asking", "doubt"):
            self._hide()
        known.stage, known.tries, known.resume = "none", (), None

    def _hide(self):
        for call in self.known.tries:
            if not call.hidden and any(p.call is call for p in self._world.amperf.pauses[-3:]):
                self._checker.seen["pauses hidden from the agent"] += 1
            call.hidden = True

    def _told_status(self, call):
        known, now, reading = self.known, self._world.now, call.meaning
        if known.stage == "doubt":
            changed = reading not in ("collecting", known.reading_before)
            if changed or now >= self._usable_until():
                known.stage = "ending"
            else:
                self._giving_up = True  # unless it tries again in this very step
        elif known.stage == "open":
            # A status may trail a pause for a fifth of a margin.
            trusted = call.started >= known.confirmed_at + self._config.margin / 5
            self._must_stop = reading == "collecting" and trusted
        elif known.stage == "ending" and known.resume:
            self._told_after_resume(reading)
        elif known.stage == "none":
            self.sighted = reading == "paused"

    def _told_after_resume(self, reading):
        known = self.known
        if reading == "paused" and self._world.now < known.resumed_at + self._config.cooldown:
            known.disputed = True
        if reading == "collecting":
            self._believe_resume()
            self._drop()

    def _believe_resume(self):
        """Exempt: the resume lied, and no status showed it in time."""
        known = self.known
        if known.resume and known.resume.fault == "lie" and not known.disputed:
            self._hide()

    # What it owes.

    def stepped(self):
        if self._world.now >= self.known.over_by:
            self.spoil()
        if not self._checker.record.shows("agent"):
            self._believe_resume()
        if self._giving_up:
            self._giving_up = False
            self._drop()
        if self._must_stop:
            self._must_stop = False
            warned = all(slot.stopped_at < NEVER for slot in self._checker.slots.held_in_window())
            require(warned, "others: someone has resumed, and a holder was not told")
            self.spoil()

    def owed(self):
        known, config = self.known, self._config
        if self._changing:
            return NEVER, ""
        if known.stage in ("none", "ending") and not self._checker.record.known.open:
            return self._pause_due_at(), "answers: the first in line waits for nothing"
        if known.stage == "open":
            return self._needed_until(), "monitoring comes back: nobody needs the window"
        pause = self._world.amperf.pause
        if not is_the_agents(pause):
            return NEVER, ""
        if known.confirmed_at >= known.tries[0].started and not known.resume:
            at = 0
        else:  # a status may lag for a margin, a retry waits for one, and each status may hang
            at = self.last_heard_at + 2 * (config.margin + config.call_timeout)
        at = max(at, self._world.now)
        return at if at < pause.expires_at else NEVER, "monitoring comes back: no resume was tried"

    def _pause_due_at(self):
        slots, config = self._checker.slots, self._config
        wanted = slots.first_in_line() and slots.need == "pause" and not slots.held()
        if not wanted or self._status or config.budget:
            return NEVER
        latest_start = max(self.last_heard_at, self.gap_ended_at)
        return max(
            self.known.cooldown_until, latest_start + config.cooldown, slots.known.hold_until
        )

    def _needed_until(self):
        slots = self._checker.slots
        first, until = slots.first_in_line(), self._holders_until()
        if not until:
            unneeded = first or slots.shutting_down or slots.on_hold()
            return 0 if unneeded else min(self.known.linger_until, slots.clear_by())
        if first and not slots.on_hold():  # an overrun keeps it only for one who would still fit
            until = max(until, self.fits_until(slots.needs(first)))
        return min(until, max(slot.reclaim_by for slot in slots.held_in_window()))
