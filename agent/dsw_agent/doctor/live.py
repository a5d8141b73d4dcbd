"""`doctor --live`: uses one slot to try what the other checks can only infer."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator

from dsw_agent.client import gpus
from dsw_agent.client.connection import ask
from dsw_agent.client.messages import hold_in_words
from dsw_agent.client.slot import slot
from dsw_agent.daemon import detach
from dsw_agent.doctor import live_nsys
from dsw_agent.doctor.commands import Commands
from dsw_agent.doctor.daemon import is_failed_resume
from dsw_agent.doctor.finding import REPORT_IT, Check, Finding
from dsw_agent.doctor.instance import Instance
from dsw_agent.errors import AgentError
from dsw_agent.host.amperf import Call
from dsw_agent.install import running
from dsw_agent.install.service import stop_seconds
from dsw_agent.protocol import Hold, Message
from dsw_agent.text import say
from dsw_agent.units import format_duration

_PAUSE, _RESUME = Check("live_pause"), Check("live_resume")

_SLOT_SECONDS = 90
_IMMINENT_SECONDS = 300


def check(instance: Instance, commands: Commands, nsys_works: bool) -> Iterator[Finding]:
    """amperfd's calls are added to `commands.calls`."""
    began = time.time()
    try:
        with _daemon(instance):
            try:
                yield from _try(instance, commands, nsys_works)
            finally:
                calls = (Call(**call) for call in ask({"op": "status", "calls": True})["calls"])
                commands.calls += [call for call in calls if call.started >= began]
    except AgentError as error:
        message, _, remedy = str(error).partition("\n")
        if error.code == "cancelled":
            yield _PAUSE.skipped(f"Nothing was tried: {message}")
        else:
            yield _PAUSE.fault(f"The live test failed: {message}", remedy or REPORT_IT)


@contextlib.contextmanager
def _daemon(instance: Instance) -> Iterator[None]:
    """Only a daemon pauses, so that the gap is recorded and the cooldown is remembered."""
    if instance.daemon:
        yield
        return
    for error in (instance.config_error, instance.daemon_error):
        if error and error.code != "no_daemon":
            raise error
    say("no daemon is running, so one is started for this test only.")
    pid, _ = detach.start(instance.config, instance.config_path)
    try:
        yield
    finally:
        running.terminate(pid, stop_seconds(instance.config))


def _try(instance: Instance, commands: Commands, nsys_works: bool) -> Iterator[Finding]:
    status = ask({"op": "status"})
    if hold := status["monitor"]["hold"] or _imminent_hold(status):  # it can last for hours
        yield _PAUSE.warning(
            f"Nothing was tried, because {hold_in_words(hold)}.",
            "Run `dsw-agent doctor --live` again when the hold has ended.",
        )
        return
    seconds, pauses, asked_at = _announce(status), status["pause_required"], time.time()
    uuids = _gpu_uuids(instance)
    try:
        with slot(time=seconds, note="doctor --live") as granted:
            yield _paused(granted.id, asked_at)
            if pauses and (amperf := instance.own_amperf()):
                asyncio.run(amperf.status())  # the daemon may not ask in so short a pause
                commands.calls += amperf.recent_calls
            try:
                yield from live_nsys.check(commands, granted, nsys_works, uuids)
            finally:
                commands.end_all()  # before the slot is given back
    finally:
        resumed = _resumed(stop_seconds(instance.config))  # after Ctrl-C too, for the transcript
    if pauses:
        yield resumed


def _imminent_hold(status: Message) -> Hold | None:
    """A planned hold that the slot might have to wait out."""
    planned: Hold | None = status["monitor"].get("planned_hold")
    return planned if planned and planned["starts_in"] < _IMMINENT_SECONDS else None


def _announce(status: Message) -> float:
    """Say what the slot costs, and return its length."""
    limits = status["limits"]
    seconds: float = min(_SLOT_SECONDS, limits["full_window"], limits["max_time"] or math.inf)
    if status["pause_required"]:
        say(
            f"--live uses one pause of AMPerf: up to {format_duration(seconds)} without "
            f"monitoring, then {format_duration(limits['cooldown'])} of cooldown."
        )
    else:
        say("--live takes one slot, which needs no pause here.")
    return seconds


def _gpu_uuids(instance: Instance) -> list[str]:
    """The GPUs of the slot that a command inside it can ask for."""
    if chosen := gpus.choose(None, os.environ):
        return list(chosen.uuids)
    return [gpu.uuid for gpu in instance.inventory.gpus if gpu.uuid and not gpu.problem]


def _paused(slot_id: int, asked_at: float) -> Finding:
    status = ask({"op": "status", "calls": True})
    if not status["pause_required"]:
        return _PAUSE.skipped(f"Slot {slot_id} needed no pause.")
    calls = [c for c in status["calls"] if "--pause" in c["command"] and c["started"] >= asked_at]
    if not calls:
        return _PAUSE.ok(f"Slot {slot_id} shared a pause that had already begun.")
    return _PAUSE.ok(
        f"AMPerf paused for slot {slot_id}, in {format_duration(calls[-1]['seconds'])}."
    )


def _resumed(timeout_seconds: float) -> Finding:
    give_up_at = time.monotonic() + timeout_seconds
    while (status := ask({"op": "status"}))["monitor"]["state"] == "paused":
        if status["holders"] or status["monitor"]["window"] is not None:
            return _RESUME.skipped("The pause continues for another slot.")
        if any(map(is_failed_resume, status["problems"])) or time.monotonic() > give_up_at:
            return _RESUME.fault("AMPerf did not resume. Its pause will expire.", REPORT_IT)
        time.sleep(0.1)
    if status["monitor"]["state"] == "collecting":
        return _RESUME.ok("AMPerf is collecting again.")
    return _RESUME.warning("AMPerf's status does not confirm that it is collecting.", REPORT_IT)
