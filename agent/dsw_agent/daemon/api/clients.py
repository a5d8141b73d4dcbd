"""Who is connected to which request, and telling them what the broker decides."""

import asyncio
import time
from collections.abc import Mapping
from typing import overload

from dsw_agent import protocol
from dsw_agent.broker import effects
from dsw_agent.broker.forecast import Estimate, forecast
from dsw_agent.broker.state import Hold, Holder, Order, PlannedHold
from dsw_agent.daemon.detection import Detection
from dsw_agent.daemon.engine import Engine
from dsw_agent.protocol import Granted, Queued, Stop

# However long the queue is, estimates take at most this share of the daemon's time.
_FORECAST_SHARE = 0.1


class Client:
    def __init__(self, writer: asyncio.StreamWriter, uid: int) -> None:
        self.uid = uid
        self.request_id: int | None = None
        self.gpus_unknown = False  # its request names GPUs that the daemon cannot tell apart
        self._writer = writer
        self._told: tuple[object, ...] = ()
        self._told_slot_at: float | None = None
        writer.transport.set_write_buffer_limits(0)

    def send(self, message: Mapping[str, object]) -> None:
        self.write(protocol.encode(message))

    def write(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line)

    async def flush(self) -> None:
        """Its next line is read only once it has taken our answer, so answers cannot pile up."""
        if self._writer.transport.get_write_buffer_size():
            try:
                await asyncio.wait_for(self._writer.drain(), protocol.MAX_IDLE_SECONDS)
            except asyncio.TimeoutError:
                raise ConnectionResetError from None

    def update(self, estimate: Estimate, hold: Hold | PlannedHold | None, now: float) -> None:
        """Say where it stands, if that is news and it has read the last news."""
        eta, fits = estimate.eta_seconds, estimate.fits_seconds
        place = (estimate.id, estimate.position, estimate.reason, estimate.could_share)
        news = (place, hold, eta is None, fits is None)
        slot_at = now + (eta or 0)
        same_time = eta is None or abs(slot_at - (self._told_slot_at or 0)) < 1
        if (news == self._told and same_time) or self._writer.transport.get_write_buffer_size():
            return
        self._told, self._told_slot_at = news, slot_at
        queued = Queued(
            estimate.id,
            estimate.position,
            rounded(eta),
            estimate.reason,
            rounded(fits),
            describe_hold(hold, now),
            estimate.could_share,
        )
        self.send(protocol.to_message(queued))


class Clients:
    """A slot can have several connections, since a client started under it joins it."""

    def __init__(self, engine: Engine, detection: Detection) -> None:
        self._engine, self._detection = engine, detection
        self._by_request: dict[int, set[Client]] = {}
        self._forecast: tuple[float, list[Estimate]] | None = None
        self._quiet_until = 0.0
        self._announcement: asyncio.TimerHandle | None = None
        engine.on_effects = self._deliver

    def attach(self, client: Client, request_id: int) -> None:
        client.request_id = request_id
        self._by_request.setdefault(request_id, set()).add(client)

    def detach(self, client: Client) -> bool:
        """Whether it was the last connection of its request."""
        request_id, client.request_id = client.request_id, None
        if request_id is None:
            return False
        self._by_request[request_id].discard(client)
        if self._by_request[request_id]:
            return False
        del self._by_request[request_id]
        return True

    def tell_granted(self, client: Client, holder: Holder, seconds: float | None = None) -> None:
        if holder.stop_at is not None:
            left = max(0, holder.stop_at - self._engine.clock.now())
            seconds = min(left, seconds or left)
        joined = len(self._by_request[holder.request.id]) > 1
        granted = Granted(
            holder.request.id,
            rounded(seconds),
            holder.margin_seconds,
            holder.evict_after_seconds,
            joined,
            holder.request.gpus,
            client.gpus_unknown,
        )
        client.send(protocol.to_message(granted) | {"token": holder.request.token})
        if holder.told_why:
            client.send(self._stop(holder.request.id, holder.told_why, holder.told_by))

    def _stop(self, id_: int, reason: str, order: Order | None) -> protocol.Message:
        stop = Stop(id_, reason, hold=describe_hold(self._hold(reason), self._engine.clock.now()))
        return protocol.to_message(stop) | _by(order)

    def _hold(self, reason: str) -> Hold | PlannedHold | None:
        state = self._engine.state
        return state.hold or state.planned_hold if reason == "hold" else None

    def estimates(self) -> tuple[float, list[Estimate]]:
        """The instant of the forecast, and the forecast."""
        if not self._forecast:
            now = self._engine.clock.now()
            self._forecast = now, forecast(self._engine.state, now, self._detection.uuids)
        return self._forecast

    def _deliver(self, happened: list[effects.Effect]) -> None:
        for effect in happened:
            match effect:
                case effects.Grant(holder):
                    for client in self._by_request.get(holder.request.id, ()):
                        self.tell_granted(client, holder)
                case effects.Stop(id_, reason, order):
                    for client in self._by_request.get(id_, ()):
                        client.send(self._stop(id_, reason, order))
                case effects.Dismiss(id_, code, message, order):
                    for client in self._by_request.pop(id_, ()):
                        client.request_id = None
                        client.send(protocol.error(code, message) | {"id": id_} | _by(order))
                case effects.RequestEnded(request, "lost"):  # those who joined it meanwhile
                    for client in self._by_request.pop(request.id, ()):
                        client.request_id = None
                        client.send(protocol.error("unknown_id", f"slot {request.id} has ended."))
        self._forecast = None
        if self._engine.state.queue and not self._announcement:
            delay = self._quiet_until - time.monotonic()
            self._announcement = asyncio.get_running_loop().call_later(delay, self._announce)

    def _announce(self) -> None:
        self._announcement, started = None, time.process_time()
        at, estimates = self.estimates()
        for estimate in estimates:
            for client in self._by_request.get(estimate.id, ()):
                client.update(estimate, self._hold(estimate.reason), at)
        self._quiet_until = time.monotonic() + (time.process_time() - started) / _FORECAST_SHARE


def _by(order: Order | None) -> dict[str, str]:
    return {"by": order.user, "why": order.reason} if order else {}


@overload
def describe_hold(hold: Hold | PlannedHold, now: float) -> protocol.Hold: ...
@overload
def describe_hold(hold: None, now: float) -> None: ...
def describe_hold(hold: Hold | PlannedHold | None, now: float) -> protocol.Hold | None:
    if not hold:
        return None
    if isinstance(hold, PlannedHold):
        return {**describe_hold(hold.hold, now), "starts_in": rounded(hold.starts_at - now)}
    order = hold.order
    return {"seconds": rounded(hold.until - now), "user": order.user, "reason": order.reason}


@overload
def rounded(seconds: float) -> float: ...
@overload
def rounded(seconds: None) -> None: ...
def rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(max(0.0, seconds), 3)
