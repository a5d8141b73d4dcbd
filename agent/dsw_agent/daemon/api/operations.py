"""What each message does, and who may send it."""

import asyncio
import concurrent.futures
import os
import pwd
import secrets
import sqlite3
import time
from typing import cast

import msgspec

from dsw_agent import protocol
from dsw_agent.broker import controls, events, gaps
from dsw_agent.broker.state import Holder, Order, Request
from dsw_agent.daemon import status
from dsw_agent.daemon.api import requests
from dsw_agent.daemon.api.clients import Client, Clients, describe_hold
from dsw_agent.daemon.detection import Detection
from dsw_agent.daemon.engine import Engine
from dsw_agent.daemon.ledger import reading
from dsw_agent.daemon.reloading import LiveConfig
from dsw_agent.errors import AgentError


class Operations:
    def __init__(self, config: LiveConfig, engine: Engine, detection: Detection) -> None:
        self._config, self._engine, self._detection = config, engine, detection
        self._state = engine.state
        self._clients = Clients(engine, detection)
        self._reader = concurrent.futures.ThreadPoolExecutor(1, "ledger")

    async def carry_out(self, client: Client, request: requests.Request) -> None:
        match request:
            case requests.Acquire() | requests.Reclaim() if client.request_id is not None:
                raise AgentError(f"this connection has request {client.request_id}.", "duplicate")
            case requests.Acquire():
                await self._acquire(client, request)
            case requests.Reclaim():
                self._reclaim(client, request)
            case requests.Release():
                self._release(client, request)
            case requests.Cancel():
                self._cancel(client, request)
            case requests.Hold():
                self._hold(client, request)
            case requests.Reload():
                _require_owner(client, "reload the config")
                client.send(await self._config.reload())
            case requests.Status():
                self._status(client, request)
            case requests.Gaps():
                client.write(await self._gaps(request.since))

    def leave(self, client: Client, linger: float | None = None) -> None:
        if (id_ := client.request_id) is None:
            return
        awaited = (holder := self._state.holders.get(id_)) and holder.reclaim_by is not None
        if self._clients.detach(client) and not awaited:
            self._engine.handle(events.Left(id_, linger))

    async def _acquire(self, client: Client, ask: requests.Acquire) -> None:
        gpus = await self._detection.claim(ask.gpus) if ask.gpus else None
        holder = self._state.holders.get(ask.join or 0)
        if holder and holder.told_at is None and _may_act(client, holder.request):
            self._join(client, holder, ask)
            return
        self._detection.refresh()
        request = Request(
            id=self._state.last_request_id + 1,
            asked_at=self._engine.clock.now(),
            time=ask.time,
            wait=ask.wait,
            linger=ask.linger or 0,
            yields=ask.yields,
            uid=client.uid,
            user=ask.user or _login(client.uid),
            program=ask.program or "",
            note=ask.note or "",
            token=secrets.token_hex(16),
            gpus=gpus,
        )
        client.gpus_unknown = bool(ask.gpus and not gpus)
        self._clients.attach(client, request.id)
        self._engine.handle(events.Asked(request))

    def _join(self, client: Client, holder: Holder, ask: requests.Acquire) -> None:
        slot = holder.request
        if slot.gpus and (outside := [gpu for gpu in ask.gpus or () if gpu not in slot.gpus]):
            raise AgentError(
                f"this command runs inside slot {slot.id}, which does not have {outside[0]}.\n"
                "Ask for that GPU in the outer command too.",
                "outside_slot",
            )
        client.gpus_unknown = False
        self._clients.attach(client, slot.id)
        self._clients.tell_granted(client, holder, None if ask.time == "max" else ask.time)

    def _reclaim(self, client: Client, ask: requests.Reclaim) -> None:
        if not (holder := self._state.holders.get(ask.id)):
            raise AgentError(f"slot {ask.id} has ended.", "unknown_id")
        genuine = secrets.compare_digest(ask.token.encode(), holder.request.token.encode())
        if not genuine or not _may_act(client, holder.request):
            raise AgentError(f"slot {ask.id} is not yours.", "forbidden")
        self._clients.attach(client, ask.id)
        self._clients.tell_granted(client, holder)
        self._engine.handle(events.Reclaimed(ask.id))

    def _release(self, client: Client, ask: requests.Release) -> None:
        if (id_ := client.request_id) is None:
            raise AgentError("this connection has no slot and no request.", "unknown_id")
        self.leave(client, ask.linger)
        client.send(protocol.Released(event="released", id=id_))

    def _cancel(self, client: Client, ask: requests.Cancel) -> None:
        state = self._state
        if not (request := controls.to_cancel(state, ask.id, self._engine.clock.now())):
            raise AgentError(f"no slot or waiting request has the id {ask.id}.", "unknown_id")
        if not _may_act(client, request):
            owner = f"{request.user} (uid {request.uid})"
            raise AgentError(f"only {owner} or root may cancel {ask.id}.", "forbidden")
        held = ask.id in state.holders
        lingered = not held and ask.id not in state.queue
        self._engine.handle(events.Cancelled(ask.id, _order(client, ask)))
        client.send(protocol.Cancelled(event="cancelled", id=ask.id, held=held, lingered=lingered))

    def _hold(self, client: Client, ask: requests.Hold) -> None:
        _require_owner(client, "start or end a hold")
        state, order = self._state, _order(client, ask)
        hold, plan = state.hold, state.planned_hold
        if not ask.starts_in:
            self._engine.handle(events.Held(ask.seconds, order, ask.now))
        elif ask.now or not ask.seconds:
            raise AgentError("a planned hold needs a length, and cannot be `now`.", "bad_request")
        else:
            self._engine.handle(events.HoldPlanned(ask.starts_in, ask.seconds, order))
        now = self._engine.clock.now()
        answer = protocol.Held(
            event="held",
            hold=describe_hold(state.planned_hold if ask.starts_in else state.hold, now),
            previous=describe_hold(plan if ask.starts_in else hold, now),
            holders=status.holders(state, now),
        )
        if plan and not ask.starts_in:
            answer["planned_hold"] = describe_hold(plan, now)
        client.send(answer)

    def _status(self, client: Client, ask: requests.Status) -> None:
        self._detection.refresh()
        answer = status.status(self._config, self._engine, self._detection, self._clients)
        if ask.calls:
            calls = self._engine.amperf.recent_calls
            answer["calls"] = [cast(protocol.Call, call._asdict()) for call in calls]
        client.send(answer)

    async def _gaps(self, seconds: float) -> bytes:
        ledger, retention = self._engine.ledger, self._config.current.retention
        ledger.refresh()
        until = time.time()
        pruned_until = ledger.checkpoint.pruned_until
        since = max(until - min(seconds, retention), pruned_until)
        open_seconds = gaps.open_seconds(self._state, self._engine.clock.now())
        head = {
            "event": "gaps",
            "since": min(max(since, ledger.checkpoint.created), until),
            "until": until,
            "retention": retention,
            "problem": ledger.problem,
        } | ({"pruned_until": pruned_until} if pruned_until else {})

        def read() -> bytes:
            history = reading.history(ledger.path, since, open_seconds)
            return msgspec.json.encode(head | history) + b"\n"

        try:
            return await asyncio.get_running_loop().run_in_executor(self._reader, read)
        except sqlite3.Error as error:
            raise AgentError(f"cannot read the ledger {ledger.path}: {error}.", "ledger") from None


def _may_act(client: Client, request: Request) -> bool:
    return client.uid in (0, request.uid)


def _require_owner(client: Client, action: str) -> None:
    if client.uid not in (0, os.geteuid()):
        owners = f"root or {_login(os.geteuid())}" if os.geteuid() else "root"
        raise AgentError(f"only {owners} may {action}.", "forbidden")


def _order(client: Client, ask: requests.Cancel | requests.Hold) -> Order:
    return Order(ask.user or _login(client.uid), client.uid, ask.reason or "")


def _login(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
