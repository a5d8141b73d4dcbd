import argparse
import time
from typing import cast

from dsw_agent import protocol
from dsw_agent.cli import arguments, times
from dsw_agent.client.connection import ask
from dsw_agent.client.lease import user_name
from dsw_agent.errors import UsageError
from dsw_agent.text import say
from dsw_agent.units import MAX_DURATION_SECONDS, format_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "For root and the daemon's own user. A new hold replaces the old one, and a new plan the "
        "old plan. A TIME is local, such as 06:00, 'tomorrow 9am' or '2030-01-31 06:00'."
    )
    parser.add_argument(
        "--from",
        dest="start",
        metavar="TIME",
        help="plan the hold for then; every slot and pause ends before it",
    )
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument(
        "--for", dest="seconds", type=arguments.positive_duration, metavar="D", help="such as 8h"
    )
    length.add_argument("--until", metavar="TIME", help="the first such time after its start")
    length.add_argument("--end", action="store_true", help="end the hold, and any planned one")
    parser.add_argument(
        "--reason", type=arguments.note, default="", metavar="TEXT", help="waiting users see it"
    )
    parser.add_argument(
        "--now",
        action="store_true",
        help="stop every slot now; without it, only nsys segments stop",
    )


def main(args: argparse.Namespace) -> int:
    answer = cast(protocol.Held, ask(_question(args)))
    hold, previous, plan = answer["hold"], answer["previous"], answer.get("planned_hold")
    if not hold:
        for ended in filter(None, [previous, plan]):
            say(f"ended the hold by {ended['user']} {_span(ended)}.")
        if not (previous or plan):
            say("there is no hold.")
        return 0
    say(f"no slot will be granted {_span(hold)}. `dsw-agent hold --end` ends the hold.")
    if previous:
        say(f"this replaces the hold by {previous['user']} {_span(previous)}.")
    if plan:
        say(f"the hold by {plan['user']} {_span(plan)} is still planned.")
    for holder in answer["holders"]:
        say(f"slot {holder['id']} ({holder['user']}) {_fate(holder, bool(args.start))}")
    return 0


def _question(args: argparse.Namespace) -> protocol.HoldOp:
    planned = args.start is not None
    if args.end and (args.now or planned):
        flag = "--now" if args.now else "--from"
        raise UsageError(f"{flag} goes with --for or --until, not with --end.")
    if args.now and planned:
        raise UsageError("--from needs no --now: every slot ends before a planned hold.")
    now = time.time()
    start = _next("--from", args.start, now) if planned else now
    seconds = args.seconds or 0
    if args.until is not None:
        seconds = _next("--until", args.until, start) - start
    question = protocol.HoldOp(
        op="hold", seconds=seconds, reason=args.reason, now=args.now, user=user_name()
    )
    if planned:
        question["starts_in"] = start - now
    return question


def _span(hold: protocol.Hold) -> str:
    now, starts_in = time.time(), hold.get("starts_in", 0)
    start = f"from {_local(now + starts_in)} " if starts_in else ""
    length = format_duration(hold["seconds"] - starts_in)
    return f"{start}until {_local(now + hold['seconds'])} ({length})"


def _local(instant: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(round(instant)))


def _fate(holder: protocol.Holder, planned: bool) -> str:
    if holder["seconds"] == 0:
        return "was told to stop."
    left = holder["seconds"]
    length = "with no deadline" if left is None else f"for up to {format_duration(left)}"
    return f"continues {length}.{'' if planned else ' Add --now to stop it.'}"


def _next(flag: str, text: str, after: float) -> float:
    """A time of day means its next occurrence."""
    advice = "give 06:00 or '2030-01-31 06:00'. A duration goes with --for"
    at = times.parse(flag, text, after, ahead=True, advice=advice)
    if at <= after:
        raise UsageError(f"{flag}: {text!r} has passed by {_local(after)}.")
    if at - after > MAX_DURATION_SECONDS:
        raise UsageError(f"{flag}: {text!r} is more than 100 years away.")
    return at
