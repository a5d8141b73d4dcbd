"""The answer to `status`. Every client may see it, so it holds no token."""

import math

from dsw_agent import protocol
from dsw_agent.broker import controls, gaps, planned, slots, turns
from dsw_agent.broker.state import Holder, Request, Rules, State
from dsw_agent.daemon.api.clients import Clients, describe_hold, rounded
from dsw_agent.daemon.detection import Detection
from dsw_agent.daemon.engine import Engine
from dsw_agent.daemon.reloading import LiveConfig
from dsw_agent.host.gpus import Gpu
from dsw_agent.version import __version__

MONITOR_STATES = ("collecting", "paused", "paused_externally", "absent", "unknown")


def monitor_state(state: State, amperf_present: bool) -> str:
    if state.gap and state.gap.cause != "overrun":
        return "paused" if state.gap.cause == "agent" else "paused_externally"
    if not amperf_present:
        return "absent"
    return "collecting" if state.reading == "collecting" else "unknown"


def cooldown_seconds(state: State, now: float) -> float:
    return 0.0 if state.need == "no_pause" else max(0.0, state.cooldown_until - now)


def status(
    config: LiveConfig, engine: Engine, detection: Detection, clients: Clients
) -> protocol.Status:
    state, now, listen = engine.state, engine.clock.now(), config.current.metrics.listen
    problems = engine.ledger.problems()
    if state.window and state.window.failed_resumes:
        problems.append(f"AMPerf has not resumed after {state.window.failed_resumes} tries")
    return {
        "event": "status",
        "version": __version__,
        "monitor": _monitor(state, detection, now),
        "pause_required": state.need != "no_pause",
        "pause_reason": detection.reason,
        "gpus": [_gpu(gpu) for gpu in detection.inventory.gpus] if detection.inventory else [],
        "holders": holders(state, now),
        "queue": _queue(state, clients, now),
        "lingering": _lingering(state, now),
        "limits": _limits(state.rules),
        "config": config.describe(),
        "metrics": str(listen) if listen else None,
        "problems": problems,
    }


def _monitor(state: State, detection: Detection, now: float) -> protocol.Monitor:
    budget_left = gaps.budget_left_seconds(state, now)
    monitor: protocol.Monitor = {
        "state": monitor_state(state, detection.amperf_present),
        "cooldown": rounded(cooldown_seconds(state, now)),
        "window": None,
        "budget": None if math.isinf(budget_left) else rounded(budget_left),
        "path": str(detection.config.path),
        "hold": describe_hold(state.hold, now),
    }
    if window := state.open_window:
        cut_at = planned.clear_by(state) - state.rules.margin_seconds
        monitor["window"] = rounded(min(turns.usable_until(state.rules, window), cut_at) - now)
    if state.planned_hold:
        monitor["planned_hold"] = describe_hold(state.planned_hold, now)
    return monitor


def holders(state: State, now: float) -> list[protocol.Holder]:
    return [_holder(state, holder, now) for holder in state.holders.values()]


def _holder(state: State, holder: Holder, now: float) -> protocol.Holder:
    left = min(holder.stop_at or math.inf, slots.makes_way_at(state, holder)) - now
    answer: protocol.Holder = {
        **_slot(holder.request),
        "yields": holder.request.yields,
        "state": "overrun" if holder.overran else "stopping" if holder.told_why else "running",
        "held": rounded(now - holder.granted_at),
        "seconds": 0.0 if holder.told_why else None if math.isinf(left) else rounded(left),
    }
    if holder.reclaim_by is not None:
        answer["state"] = "unclaimed"
    return answer


def _queue(state: State, clients: Clients, now: float) -> list[protocol.Waiter]:
    forecast_at, estimates = clients.estimates()
    return [
        {
            **_slot(request),
            "yields": request.yields,
            "position": estimate.position,
            "time": request.time,
            "waited": rounded(now - request.asked_at),
            "eta": rounded(estimate.eta_seconds and estimate.eta_seconds - (now - forecast_at)),
            "reason": estimate.reason,
        }
        for request, estimate in zip(state.queue.values(), estimates, strict=True)
    ]


def _lingering(state: State, now: float) -> protocol.Lingering | None:
    if state.hold or not state.window or not (request := controls.lingering(state, now)):
        return None
    until = min(state.window.linger_until, planned.clear_by(state))
    return {**_slot(request), "seconds": rounded(until - now)}


def _slot(request: Request) -> protocol.Slot:
    return {
        "id": request.id,
        "uid": request.uid,
        "user": request.user,
        "program": request.program,
        "note": request.note,
        "gpus": request.gpus,
    }


def _gpu(gpu: Gpu) -> protocol.Gpu:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "architecture": gpu.architecture,
        "gpm": gpu.gpm,
        "problem": gpu.problem,
    }


def _limits(rules: Rules) -> protocol.Limits:
    return {
        "max_pause": rules.max_pause_seconds,
        "full_window": rules.full_window_seconds,
        "cooldown": rules.cooldown_seconds,
        "max_gap_per_hour": rules.gap_budget_seconds,
        "margin": rules.margin_seconds,
        "fair_share": rules.fair_share_seconds,
        "evict_after": rules.evict_after_seconds,
        "max_time": rules.max_time_seconds,
    }
