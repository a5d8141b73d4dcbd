"""One holder for each GPU, the order of the queue, holds, and how long a slot lasts."""

import copy
import math
from dataclasses import dataclass, field

from simulation.checker.verdict import SLACK, require

NEVER = math.inf


@dataclass
class Slot:
    client: object
    id: int
    granted_at: float
    deadline: float
    in_window: bool
    margin: float  # as the client was told, and so is the next
    evict_after: float
    stopped_at: float = NEVER
    reclaim_by: float = NEVER
    heard_cancel: bool = False
    overran: bool = False

    @property
    def overruns_at(self):
        return min(self.stopped_at, self.deadline) + self.margin


@dataclass
class Waiter:
    client: object
    asked_at: float
    passed_in: dict = field(default_factory=dict)  # windows, while it was first in line


@dataclass(frozen=True, eq=False)
class Plan:
    starts_at: float = NEVER
    until: float = 0
    order: object = None


@dataclass
class Knowledge:
    """The slots that the agent must count as held, the hold and the planned one."""

    slots: dict = field(default_factory=dict)
    hold_until: float = 0
    plan: Plan = field(default_factory=Plan)

    def __copy__(self):
        slots = {id_: copy.copy(slot) for id_, slot in self.slots.items()}
        return Knowledge(slots, self.hold_until, self.plan)


class Slots:
    def __init__(self, world, checker):
        self._world, self._checker, self._config = world, checker, world.scenario
        self.known = Knowledge()
        self._excused = set()  # clients that may be on the counters beside a holder

    def started(self):
        self.need, self.shutting_down = "undecided", False
        self._cancelled, self._stopped_by_hold = {}, {}  # id to who did it, and why
        self._queue, self._unchecked = {}, []
        for slot in self.known.slots.values():
            slot.reclaim_by = self._world.now + slot.margin

    def forget(self, on_disk):
        """A holder whose grant was never written down is unknown to the next daemon."""
        written = {slot.client for slot in on_disk.slots.values()}
        self._excused |= {slot.client for slot in self.known.slots.values()} - written
        self.known = on_disk

    def held(self):
        slots = self.known.slots
        for slot in [slot for slot in slots.values() if self._world.now >= slot.reclaim_by]:
            # Exempt: a holder that stays away for a margin after a restart looks like a dead one.
            self._checker.seen["slots not reclaimed"] += 1
            self._excused.add(self._end(slot.id).client)
            if not any(other.in_window for other in slots.values()):
                self._checker.pauses.spoil()
        return slots.values()

    def _end(self, id_):
        self._checker.pauses.known.last_slot = id_
        return self.known.slots.pop(id_)

    def held_in_window(self):
        return [slot for slot in self.held() if slot.in_window] if self.known.slots else []

    def on_hold(self):
        self._follow_plan()
        return self._world.now < self.known.hold_until

    def _follow_plan(self):
        known, plan = self.known, self.known.plan
        if self._world.now >= plan.starts_at:
            self._checker.seen["planned holds begun"] += 1
            known.hold_until, known.plan = max(known.hold_until, plan.until), Plan()
            if self._world.now < plan.until:
                self._stopped_by_hold |= dict.fromkeys(known.slots, plan.order)

    def clear_by(self, paused=True):
        """For the planned hold."""
        self._follow_plan()
        return self.known.plan.starts_at - self._config.call_timeout * paused

    def _leaves_line_at(self, client):
        seconds = math.ceil(self.needs(client) + self._config.margin)
        return self.clear_by(self.need != "no_pause") - seconds

    def _line(self):
        """The queue, without those who do not fit before the planned hold."""
        if (clear_by := self.clear_by()) == NEVER:
            return self._queue
        now = self._world.now
        if now < clear_by - self._config.margin:
            now = self._checker.pauses.now_or_start_of_call()
        return {id_: w for id_, w in self._queue.items() if now < self._leaves_line_at(w.client)}

    def first_in_line(self):
        return next((waiter.client for waiter in self._line().values()), None)

    def needs(self, client):
        full = self._config.full_window
        asked = full if client.time == "max" else client.time
        if client.yields:
            needed = full / 10 if asked is None else min(asked, full / 10)
        else:
            needed = full / 2 if asked is None else asked
        return min(needed, self._config.max_time or NEVER)

    def _too_long(self, client):
        most = self._config.full_window if self.need == "pause" else NEVER
        fixed = not client.yields and client.time not in (None, "max")
        return fixed and client.time > min(most, self._config.max_time or NEVER)

    def _spare_seconds(self, client):
        """Negative for someone who waits for a new window."""
        return NEVER if self.need == "no_pause" else self._checker.pauses.spare_seconds(client)

    def _unblocked(self):
        """The ids of those who share no GPU with a holder, or with anyone ahead."""
        taken = set().union(*(slot.client.claim for slot in self.held()))
        for id_, waiter in self._line().items():
            if not taken & waiter.client.claim:
                yield id_
            if waiter.client.gpus is None:
                return
            taken |= waiter.client.claim

    # What clients and the owner do.

    def asked(self, client):
        self._checker.seen["requests"] += 1
        self._queue[client.id] = Waiter(client, self._world.now)
        self._unchecked.append(client.id)

    def reclaimed(self, id_):
        self._checker.seen["slots reclaimed"] += 1
        self._checker.seen["slots reclaimed beside others"] += len(self.known.slots) > 1
        if slot := self.known.slots.get(id_):
            slot.reclaim_by = NEVER

    def left(self, id_):
        if not self._queue.pop(id_, None) and id_ in self.known.slots:
            slot = self._end(id_)
            linger = 0 if slot.heard_cancel or slot.overran else slot.client.linger
            self._checker.pauses.linger(id_, min(linger, self._config.max_time or NEVER))

    def cancelled(self, id_, order):
        if id_ in self._queue or id_ in self.known.slots:
            self._cancelled.setdefault(id_, order)
        self._checker.pauses.end_linger(id_)

    def hold_set(self, seconds, order, stops_all):
        self._follow_plan()
        if not seconds:
            self.known.plan = Plan()
        self._checker.seen["holds" if seconds else "holds ended early"] += bool(
            seconds or self.on_hold()
        )
        self.known.hold_until = self._world.now + seconds
        for slot in self.held():
            if seconds and (stops_all or slot.client.yields):
                self._stopped_by_hold.setdefault(slot.id, order)

    def hold_planned(self, starts_in, seconds, order):
        self._checker.seen["holds planned during a hold"] += self.on_hold()
        starts_at = self._world.now + starts_in
        self.known.plan = Plan(starts_at, starts_at + seconds, order)

    def rules_changed(self):
        self._unchecked = list(self._queue)

    # What the agent says.

    def granted(self, id_, deadline):
        now, config, seen = self._world.now, self._config, self._checker.seen
        client, held = self._queue[id_].client, self.held()
        shared = any(slot.client.claim & client.claim for slot in held)
        require(not shared, "one holder: granted a GPU that is held or may be reclaimed")
        others = [c for c in self._world.clients if c.on_counters and c not in self._excused]
        shared = any(other.claim & client.claim for other in others)
        require(not shared, "one holder: granted a GPU that another client is on")
        require(not self.on_hold(), "hold: granted during a hold")
        require(id_ in self._line(), "planned hold: granted what does not fit before it")
        seen["slots ahead of one that misses a planned hold"] += any(
            other < id_ and other not in self._line() for other in self._queue
        )
        unproven = any(slot.reclaim_by < NEVER for slot in held)
        require(not unproven, "restart: granted before the last holders came back")
        self._require_its_turn(client)
        self._require_nobody_starves(id_)
        seen["slots granted"] += 1
        seen["slots beside other holders"] += bool(held)
        seen["slots ahead of an earlier request"] += id_ != next(iter(self._queue))
        del self._queue[id_]
        in_window, deadline = self.need != "no_pause", NEVER if deadline is None else deadline
        until = self._checker.pauses.admit(client, deadline) if in_window else NEVER
        if client.time not in (None, "max"):
            until = min(until, now + client.time)
        seen["slots cut by max_time"] += until > now + (config.max_time or NEVER)
        until = min(until, now + (config.max_time or NEVER))
        until = min(until, self.clear_by(in_window) - config.margin)
        require(math.isclose(deadline, until, abs_tol=SLACK), "length: the wrong deadline")
        terms = in_window, config.margin, config.evict_after
        self.known.slots[id_] = Slot(client, id_, now, deadline, *terms)

    def _require_its_turn(self, client):
        for ahead in self._line().values():
            if ahead.client is client:
                return
            require(not ahead.client.claim & client.claim, "order: took an earlier request's GPU")
            fits = self._spare_seconds(ahead.client) >= -SLACK
            require(fits, "order: passed a request that waits for a new window")

    def _require_nobody_starves(self, id_):
        """Everyone becomes first in line, since those ahead are served by this same rule."""
        first_id, first = next(iter(self._line().items()))
        if id_ != first_id and self.need != "no_pause":
            # A planned hold changes who is in the line, so count anew when it comes or goes.
            windows = first.passed_in.setdefault(self.known.plan, set())
            windows.add(self._checker.pauses.known.confirmed_at)
            require(len(windows) == 1, "starvation: the first in line missed two windows")

    def stopped(self, id_, reason, order):
        slot, now = self.known.slots.get(id_), self._world.now
        require(slot, "stops: told to someone who holds no slot")
        makes_way = now + SLACK >= self._makes_way_at(slot) and order == self.known.plan.order
        self._checker.seen["slots cut by a planned hold"] += makes_way
        justified = {
            "deadline": now >= slot.deadline,
            "fair_share": now + SLACK >= self._gives_way_at(slot),
            "cancelled": order == self._cancelled.get(id_, ()),
            "hold": makes_way or order == self._stopped_by_hold.get(id_, ()),
            "shutdown": self.shutting_down,
            "resumed": self._checker.pauses.reading == "collecting" and slot.in_window,
        }
        require(justified[reason], f"stops: told to stop for {reason} without cause")
        self._checker.seen[f"stops for {reason}"] += 1
        self._checker.seen["cancels of a slot that was stopping"] += slot.stopped_at < NEVER
        slot.stopped_at = min(now, slot.deadline, slot.stopped_at)
        slot.heard_cancel |= reason == "cancelled"

    def dismissed(self, id_, code, order, writable):
        now = self._world.now
        self._checker.seen[f"dismissals for {code}"] += 1
        if code == "evicted":
            self.held()  # those that were not reclaimed went first
            slot = self.known.slots.get(id_)
            due = slot and now >= slot.stopped_at + slot.evict_after
            require(due, "one holder: evicted too soon")
            require(slot.reclaim_by == NEVER, "one holder: evicted while it may be reclaimed")
            self._excused.add(self._end(id_).client)
            self._checker.seen["evictions beside other holders"] += bool(self.known.slots)
            return
        waiter = self._queue.pop(id_)
        client = waiter.client
        justified = {
            "timeout": client.wait is not None and now >= waiter.asked_at + client.wait,
            "too_long": self._too_long(client),
            "cancelled": order == self._cancelled.get(id_, ()),
            "shutdown": self.shutting_down,
            "no_amperf": self.need == "impossible",
            "ledger": not writable,
            "amperf_failed": self._checker.pauses.failures >= 3,
        }
        require(justified[code], f"answers: dismissed for {code} without cause")

    def estimated(self, estimates):
        require([e.id for e in estimates] == list(self._queue), "order: estimates out of turn")
        earliest = max(0, self.known.hold_until - self._world.now - SLACK)
        by_gpu, line, plan = {}, self._line(), self.known.plan
        for estimate in estimates:
            eta = NEVER if estimate.eta_seconds is None else estimate.eta_seconds
            claim = self._queue[estimate.id].client.claim
            at = self._world.now + eta + SLACK
            if estimate.id not in line or plan.starts_at <= at < NEVER:
                told = at >= plan.until and estimate.reason == "hold"
                require(told, "planned hold: a request that waits for it is not told so")
            elif eta < NEVER or plan.starts_at == NEVER:
                possible = all(eta >= by_gpu.get(gpu, earliest) for gpu in claim)
                require(possible, "order: impossible estimates")
                by_gpu |= dict.fromkeys(claim, eta)

    # What it owes.

    def stepped(self):
        self._follow_plan()
        for id_ in self._unchecked:
            hopeless = id_ in self._queue and self._too_long(self._queue[id_].client)
            require(not hopeless, "answers: a request that can never fit is left waiting")
        self._unchecked = []
        for slot in self.known.slots.values():
            slot.overran = self._world.now >= slot.overruns_at

    def owed(self):
        debts = [(NEVER, ""), *map(self._owed_to_holder, self.held())]
        debts.append((self.next_change_at(), "planned hold: the agent slept through a change"))
        if not self._queue:
            return min(debts)
        unblocked = set(self._unblocked())
        if unblocked and self._is_anyone_due(unblocked):
            debts.append(
                (self.known.hold_until, "sharing: a request's turn has come, and it waits")
            )
        # `wait` spares those whom a pause is being made for.
        spared = unblocked if self._checker.pauses.may_be_pausing() else ()
        debts += [
            (waiter.asked_at + waiter.client.wait, "answers: kept waiting past its limit")
            for id_, waiter in self._queue.items()
            if waiter.client.wait is not None and id_ not in spared
        ]
        return min(debts)

    def _is_anyone_due(self, unblocked):
        unproven = any(slot.reclaim_by < NEVER for slot in self.held())
        if unproven or (self.on_hold() and self.need != "no_pause"):
            return False
        for id_, waiter in self._line().items():
            if self._spare_seconds(waiter.client) <= SLACK:
                return False
            if id_ in unblocked:
                return True
        return False

    def _owed_to_holder(self, slot):
        if slot.id in self._cancelled and not slot.heard_cancel:
            return 0, "stops: a holder was not told of its cancel"
        if slot.stopped_at == NEVER:
            ended = self.shutting_down or slot.id in self._stopped_by_hold
            at = (
                0
                if ended
                else min(slot.deadline, self._gives_way_at(slot), self._makes_way_at(slot))
            )
            return at, "stops: a holder was not told to stop"
        at = slot.stopped_at + slot.evict_after if slot.reclaim_by == NEVER else NEVER
        return at, "stops: a holder was not evicted"

    def _makes_way_at(self, slot):
        return self.clear_by(slot.in_window) - slot.margin

    def next_change_at(self):
        """When the planned hold next changes the line, or begins. The agent must look then."""
        if self.clear_by() == NEVER:
            return NEVER
        leaving = (self._leaves_line_at(waiter.client) for waiter in self._line().values())
        return min([self.known.plan.starts_at, *(at for at in leaving if at > self._world.now)])

    def _gives_way_at(self, slot):
        """To someone who waits for one of its GPUs, or for a new window."""
        if not slot.client.yields:
            return NEVER
        wanted_at, now = NEVER, self._world.now
        for waiter in self._line().values():
            if waiter.client.claim & slot.client.claim:
                wanted_at = now
                break
            if self.need == "pause":
                wanted_at = min(
                    wanted_at, self._checker.pauses.fits_until(self.needs(waiter.client))
                )
        return max(wanted_at, slot.granted_at + self._config.fair_share)
