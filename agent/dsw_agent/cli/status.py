import argparse
import collections
import json
import time
from collections.abc import Iterator
from typing import cast

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from dsw_agent import protocol
from dsw_agent.cli import tables
from dsw_agent.client.connection import ask
from dsw_agent.client.messages import hold_in_words, reason_in_words
from dsw_agent.errors import AgentError
from dsw_agent.text import printable, say
from dsw_agent.units import format_duration

_STATES = {
    "paused": "paused by the agent",
    "paused_externally": "paused by someone else",
    "absent": "not found",
    "unknown": "present; its status is not known",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object on one line")
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")


def main(args: argparse.Namespace) -> int:
    console = tables.console()
    statuses = _watch() if args.watch else [_ask()]
    if args.watch and console.is_terminal and not args.json:
        with Live(console=console, auto_refresh=False) as live:
            for status in statuses:
                live.update(Group(*_show(status)), refresh=True)
    for status in statuses:
        if args.json:
            print(json.dumps(status), flush=True)
        else:
            console.print(Group(*_show(status)))
    return 0


def _ask() -> protocol.Status:
    return cast(protocol.Status, ask(protocol.StatusOp(op="status")))


def _watch() -> Iterator[protocol.Status]:
    """Continues across a restart of the daemon, once it has answered."""
    yield _ask()
    answering = True
    while True:
        time.sleep(1)
        try:
            yield _ask()
            answering = True
        except AgentError:
            if answering:
                say("lost the connection to the daemon. Waiting for it to come back.")
            answering = False


def _show(status: protocol.Status) -> Iterator[RenderableType]:
    for label, text in _summary(status):
        yield Text.assemble((f"{label:9}", "bold"), printable(text))
    several_gpus = len(status["gpus"]) > 1
    if several_gpus and status["holders"]:
        yield ""
        yield tables.table(("GPU", "NAME", "HOLDER"), _gpu_rows(status))
    yield ""
    if not (slots := list(_slots(status))):
        yield "Nobody holds a slot or waits for one."
        return
    headings = ("ID", "STATE", "USER", "PROGRAM", *["GPUS"] * several_gpus, "TIME", "NOTE")
    rows = []
    for slot, state, when in slots:
        gpus = [_numbers(slot, status["gpus"])] if several_gpus else []
        rows.append((slot["id"], state, slot["user"], slot["program"], *gpus, when, slot["note"]))
    yield tables.table(headings, rows)
    if status["queue"]:
        yield from ("", *_why_they_wait(status))
    if lingering := status["lingering"]:
        id_ = lingering["id"]
        yield f"\nSlot {id_} has ended but keeps AMPerf paused. To end that: dsw-agent cancel {id_}"


def _why_they_wait(status: protocol.Status) -> Iterator[str]:
    """Only a planned hold gives requests different reasons."""
    planned = not status["monitor"]["hold"]
    late = [str(each["id"]) for each in status["queue"] if planned and each["reason"] == "hold"]
    if others := [each for each in status["queue"] if str(each["id"]) not in late]:
        yield f"The queue waits because {reason_in_words(others[0]['reason'])}."
    if late:
        yield f"These do not fit before the planned hold, and wait for its end: {', '.join(late)}."


def _summary(status: protocol.Status) -> Iterator[tuple[str, str]]:
    kinds = collections.Counter(f"{gpu['name']} ({gpu['architecture']})" for gpu in status["gpus"])
    yield "GPUs", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "none found"
    yield "Pause", f"{'' if status['pause_required'] else 'not '}needed: {status['pause_reason']}"
    yield "AMPerf", "; ".join(_monitor(status["monitor"]))
    if hold := status["monitor"]["hold"]:
        yield "Hold", hold_in_words(hold)
    if planned := status["monitor"].get("planned_hold"):
        yield "Planned", hold_in_words(planned)
    if max_time := status["limits"]["max_time"]:
        yield "Limit", f"a slot lasts {format_duration(max_time)} at most"
    if keys := status["config"]["needs_restart"]:
        yield "Config", f"a restart is needed to change {', '.join(keys)}"
    for problem in status["problems"]:
        yield "Problem", problem


def _monitor(monitor: protocol.Monitor) -> Iterator[str]:
    yield _STATES.get(monitor["state"]) or monitor["state"]
    if monitor["window"] is not None:
        yield f"{format_duration(monitor['window'])} of the window left"
    if monitor["cooldown"]:
        yield f"{format_duration(monitor['cooldown'])} of cooldown left"
    if monitor["budget"] is not None:
        yield f"{format_duration(monitor['budget'])} of gap budget left"


def _gpu_rows(status: protocol.Status) -> Iterator[tuple[int, str, str]]:
    for gpu in status["gpus"]:
        holders = (
            f"{holder['user']} (slot {holder['id']})"
            for holder in status["holders"]
            if gpu["uuid"] in (holder["gpus"] or [gpu["uuid"]])
        )
        yield gpu["index"], gpu["name"], next(holders, "free")


def _numbers(slot: protocol.Slot, gpus: list[protocol.Gpu]) -> str:
    named = slot["gpus"] or ()
    return ",".join(str(gpu["index"]) for gpu in gpus if gpu["uuid"] in named) or "all"


def _slots(status: protocol.Status) -> Iterator[tuple[protocol.Slot, str, str]]:
    """Each with its state and its time, in words."""
    for holder in status["holders"]:
        seconds = holder["seconds"]
        left = "no deadline" if seconds is None else f"{format_duration(seconds)} left"
        yield holder, holder["state"], f"{format_duration(holder['held'])} in, {left}"
    if lingering := status["lingering"]:
        yield lingering, "lingering", f"{format_duration(lingering['seconds'])} left"
    for waiter in status["queue"]:
        eta = waiter["eta"]
        due = "no estimate" if eta is None else f"in about {format_duration(eta)}"
        yield waiter, f"number {waiter['position']}", due
