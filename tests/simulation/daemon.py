"""The real broker, inside a model of the daemon's loop: step, write down, and only then act."""

import dataclasses
import functools

import msgspec

from dsw_agent.broker import effects, events, gaps, machine
from dsw_agent.broker.forecast import forecast
from dsw_agent.broker.state import Memory, Order, Request, Rules, State
from dsw_agent.daemon.ledger.schema import Checkpoint
from dsw_agent.host import amperf as words
from simulation.amperf import Call
from simulation.clients import GPUS

_READERS = {"pause": words.read_pause, "resume": words.read_resume, "status": words.read_status}


@functools.cache
def _read(action, exit_code, text):
    return _READERS[action](words.Output(exit_code, text))


def _rules(scenario):
    return Rules(
        max_pause_seconds=scenario.max_pause,
        cooldown_seconds=scenario.cooldown,
        call_timeout_seconds=scenario.call_timeout,
        margin_seconds=scenario.margin,
        fair_share_seconds=scenario.fair_share,
        evict_after_seconds=scenario.evict_after,
        gap_budget_seconds=scenario.budget,
        max_time_seconds=scenario.max_time,
    )


class Daemon:
    def __init__(self, world):
        self._world, self._checker = world, world.checker
        self.up = self.frozen = False
        self.life = 0  # changes at every start and every death
        self.connections = {}  # client to request id, once the daemon has read its message
        self._backlog = []
        self._disk = msgspec.json.encode(Checkpoint(created=0))
        self._writable = self._caught_up = True
        self._state = self._totals = self._wake_at = None

    # Its life.

    def start(self):
        world = self._world
        checkpoint = msgspec.json.decode(self._disk, type=Checkpoint)
        self._state = State(**vars(checkpoint.memory), rules=_rules(world.scenario))
        self._totals, self._wake_at = checkpoint.totals, None
        self.up, self.life = True, self.life + 1
        self._caught_up = True
        self.set_writable(self._writable)
        self._checker.started()
        for client in world.clients:
            client.daemon_came()
        self._later(world.random.random() * 3, self._poll)  # once the GPUs are detected
        self._step(events.Started())

    def die(self):
        if not self.up:
            return
        if self._caught_up:
            self._save()
        self._checker.died(forgot=not self._caught_up)
        self.up, self.frozen, self.life = False, False, self.life + 1
        self.connections, self._backlog = {}, []
        for client in self._world.clients:
            client.daemon_went()
        self._world.after(self._world.a_while(), self.start)

    def freeze(self):
        if self.up and not self.frozen:
            self.frozen = True
            self._world.after(self._world.a_while(), self._thaw, self.life)

    def _thaw(self, life):
        if life == self.life:
            self.frozen = False
            self._checker.thawed()
            backlog, self._backlog = self._backlog, []
            for work in backlog:
                self._in_life(life, *work)

    def shut_down(self):
        self._in_life(self.life, self._shut_down)

    def _shut_down(self):
        self._checker.slots.shutting_down = True
        self._step(events.ShuttingDown())

    def set_writable(self, writable):
        self._writable = writable
        if self.up and self._caught_up and not writable:
            self._save()
            self._checker.disk_failed()
            self._caught_up = False

    def _save(self):
        """While writes succeed the disk equals the state, so it is encoded only when needed."""
        fields = {f.name: getattr(self._state, f.name) for f in dataclasses.fields(Memory)}
        self._disk = msgspec.json.encode(Checkpoint(0, None, Memory(**fields), self._totals))

    def _in_life(self, life, action, *arguments):
        if life == self.life and self.up:
            if self.frozen:
                self._backlog.append((action, *arguments))
            else:
                action(*arguments)

    def _later(self, seconds, action, *arguments):
        self._world.after(seconds, self._in_life, self.life, action, *arguments)

    # What clients send.

    def ask(self, client):
        self.connections[client] = None
        self._later(0, self._ask, client)

    def _ask(self, client):
        self._detect()
        if self.up:
            client.id = self.connections[client] = self._state.last_request_id + 1
            self._checker.slots.asked(client)
            asks = client.time, client.wait, client.linger, client.yields
            details = {"token": _token(client), "gpus": client.gpus}
            self._step(events.Asked(Request(client.id, self._world.now, *asks, **details)))
            if self.up and self._world.chance(0.05):
                self._checker.slots.estimated(forecast(self._state, self._world.now, GPUS))

    def reclaim(self, client):
        self.connections[client] = None
        self._later(0, self._reclaim, client)

    def _reclaim(self, client):
        holder = self._state.holders.get(client.id)
        if not holder or holder.request.token != _token(client):
            client.dismissed()
            return
        self.connections[client] = client.id
        if holder.told_why:
            client.stop(holder.told_why)
        self._checker.slots.reclaimed(client.id)
        self._step(events.Reclaimed(client.id))

    def leave(self, client):
        self._later(0, self._leave, client)

    def _leave(self, client):
        if (id_ := self.connections.pop(client, None)) is not None:
            self._checker.slots.left(id_)
            self._step(events.Left(id_))

    def cancel(self, client):
        self._later(0, self._cancel, client)

    def _cancel(self, client):
        if client.id is not None:  # it may have ended, and linger or not
            order = self._order()
            self._checker.slots.cancelled(client.id, order)
            self._step(events.Cancelled(client.id, order))

    # What the owner does.

    def hold(self):
        self._in_life(self.life, self._hold)

    def _hold(self):
        random = self._world.random
        seconds = random.choice((0, 1, 30, 300, 300, 3000)) * random.random()
        hold = seconds, self._order(), random.random() < 0.3
        self._checker.slots.hold_set(*hold)
        self._step(events.Held(*hold))

    def plan_hold(self):
        self._in_life(self.life, self._plan_hold)

    def _plan_hold(self):
        random = self._world.random
        starts_in = random.choice((15, 100, 700, 700, 3000)) * random.random()
        plan = starts_in, random.choice((1, 300, 1000)) * random.random(), self._order()
        self._checker.slots.hold_planned(*plan)
        self._step(events.HoldPlanned(*plan))

    def _order(self):
        return Order("root", 0, f"reason {next(self._world.serials)}")

    def reload(self):
        self._in_life(self.life, self._reload)

    def _reload(self):
        scenario = self._world.scenario
        scenario.edit_config(self._world.random)
        if self._world.trace:
            self._world.trace(scenario)
        self._checker.reloaded()
        self._step(events.Reloaded(_rules(scenario)))
        if self.up:
            self._detect()

    # Its own work.

    def _detect(self):
        mode, present = self._world.scenario.pause_mode, self._world.amperf.present
        need = "pause" if present and mode != "never" else "no_pause"
        need = "impossible" if mode == "always" and not present else need
        if need != self._state.need:
            self._checker.slots.need = need
            self._checker.slots.rules_changed()
            self._step(events.Detected(need))

    def _poll(self):
        self._later(self._world.scenario.poll, self._poll)
        self._detect()
        if self.up:
            self._step(events.PollDue() if self._world.amperf.present else events.Woke())

    def _wake(self, at):
        if at == self._wake_at:
            self._wake_at = None
            self._step(events.Woke())

    def _answered(self, serial, call):
        self._checker.answered(call)
        self._step(events.Answered(serial, *_read(call.action, call.exit_code, call.text)))

    def _step(self, event):
        world, state = self._world, self._state
        self._caught_up = self._writable
        if state.gap:
            self._scrape()
        world.steps += 1
        happened = machine.step(state, event, world.now)
        if world.trace:
            world.trace(f"{world.now:10.3f} {event}", *(f"\n{'':13}{e}" for e in happened))
        # It dies with the step on disk and none of it carried out.
        dies = bool(happened) and world.chance(world.scenario.crashes_in_a_step)
        for effect in happened:
            if type(effect) is not effects.Log:
                self._totals.count(effect)
                self._carry_out(effect, dies)
        if state.gap or len(happened) > 1:
            self._scrape()
        self._checker.stepped()
        if dies or machine.may_exit(state):
            self.die()
        elif (at := machine.wake_at(state, world.now)) != self._wake_at:
            self._wake_at = at
            if at is not None:
                world.at(at, self._in_life, self.life, self._wake, at)

    def _carry_out(self, effect, dies):
        slots, record = self._checker.slots, self._checker.record
        match effect:
            case effects.CallAmperf():
                self._call(effect, dies)
            case effects.Grant(holder):
                seconds = holder.stop_at and holder.stop_at - self._world.now
                slots.granted(holder.request.id, holder.stop_at)
                if holder.in_window:
                    record.holders_changed(record.known.holders | {holder.request.id})
                self._tell(holder.request.id, dies, lambda client: client.granted(seconds))
            case effects.RequestEnded(request):
                record.holders_changed(record.known.holders - {request.id})
            case effects.Stop(id_, reason, order):
                slots.stopped(id_, reason, order)
                self._tell(id_, dies, lambda client: client.stop(reason))
            case effects.Dismiss(id_, code, _, order):
                slots.dismissed(id_, code, order, self._writable)
                self._tell(id_, dies, self._dismiss)
            case effects.GapBegan(gap):
                record.began(gap.id, gap.cause, gap.started_at)
            case effects.GapServed(gap, request):
                record.served(gap.id, request.id)
            case effects.GapEnded(gap, seconds, idle_seconds):
                record.ended(gap.id, seconds, idle_seconds)

    def _tell(self, id_, dies, tell):
        for client in [client for client, its_id in self.connections.items() if its_id == id_]:
            if not dies:
                tell(client)

    def _dismiss(self, client):
        self.connections[client] = None
        client.dismissed()

    def _call(self, effect, dies):
        call = Call(effect.action, effect.seconds, self._world.now)
        self._checker.pauses.called(call)
        if dies:
            return
        if call.action == "pause" and not self._writable:
            self._later(0, self._unrecorded, effect.serial, call)
        else:
            answer = functools.partial(
                self._in_life, self.life, self._answered, effect.serial, call
            )
            self._world.amperf.call(call, answer)
        if call.action != "status" and self._world.chance(self._world.scenario.crashes_in_a_step):
            self._later(self._world.random.random() / 4, self.die)

    def _unrecorded(self, serial, call):
        call.meaning = "unrecorded"
        self._checker.answered(call)
        self._step(events.Answered(serial, "unrecorded", "the disk is full"))

    def _scrape(self):
        """The counters, put together as the exporter does it."""
        state, totals, now = self._state, self._totals, self._world.now
        by_cause = dict(totals.gap_seconds)
        if gap := state.gap:
            by_cause[gap.cause] = by_cause.get(gap.cause, 0) + gaps.open_seconds(state, now)
        self._checker.record.scraped(by_cause, totals.idle_seconds + gaps.idle_seconds(state, now))


def _token(client):
    return str(client.serial)
