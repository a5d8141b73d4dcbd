import argparse
import contextlib
import csv
import datetime
import functools
import gc
import json
import re
import sys
import time

from dsw_agent.cli import times
from dsw_agent.client.connection import ask
from dsw_agent.errors import UsageError
from dsw_agent.protocol import DEFAULT_GAPS_SINCE, Message
from dsw_agent.text import printable, say, spreadsheet_safe
from dsw_agent.units import MAX_DURATION_SECONDS, format_duration, parse_duration

_OUTSIDERS = "(not through the agent)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        default=DEFAULT_GAPS_SINCE,
        metavar="D|TIME",
        help="how far to look back, such as 7d; or a local date or time, such as 09:00, yesterday "
        "or '2030-01-31 09:00' (default: %(default)s)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--csv", action="store_true", help="print one row for each gap")


def main(args: argparse.Namespace) -> int:
    gc.disable()  # it would go through months of gaps again and again while they are read
    seconds = _seconds_back(args.since)
    answer = ask({"op": "gaps", "since": seconds})
    if answer["problem"]:
        say(f"the latest gaps may be missing: {answer['problem']}.")
    since, until, gaps = answer["since"], answer["until"], answer["gaps"]
    users = answer["users"]
    blind = _seconds_since(since, gaps)
    share = max(0, 1 - blind / (until - since)) if until > since else 1
    shortfall = _shortfall(answer, seconds)
    if args.json:
        span = {"since": since, "until": until, "monitored_share": share}
        print(json.dumps(span | {"gaps": gaps, "users": users}))
    elif args.csv:
        _print_csv(gaps)
    else:
        _print_gaps(gaps)
        _print_users(users, gaps, since)
        print(
            f"Monitored {share:.2%} of the last {format_duration(until - since)}: "
            f"{len(gaps)} gap{'' if len(gaps) == 1 else 's'}, {format_duration(blind)} in total."
        )
    if shortfall and (args.json or args.csv):
        say(f"the {shortfall}")
    elif shortfall:
        print(f"The {shortfall}")
    return 0


def _seconds_back(text: str) -> float:
    if not re.fullmatch(r"20\d\d[01]\d[0-3]\d", text):  # a date, though it could be seconds
        with contextlib.suppress(ValueError):
            return parse_duration(text.removesuffix(" ago"))
    now, advice = time.time(), "give a duration such as 7d, or 09:00, or '2030-01-31 09:00'"
    if (at := times.parse("--since", text, now, ahead=False, advice=advice)) > now:
        raise UsageError(
            f"--since: {text!r} is in the future: it is {_local(now, ' ', 'minutes')} now."
        )
    return min(now - at, MAX_DURATION_SECONDS)


def _seconds_since(since: float, gaps: list[Message]) -> float:
    return sum(max(0.0, gap["seconds"] - max(0, since - gap["started"])) for gap in gaps)


def _shortfall(answer: Message, asked_seconds: float) -> str | None:
    """Says so if the record is shorter than was asked, since "100%" would then mislead."""
    covered_seconds = answer["until"] - answer["since"]
    if covered_seconds > asked_seconds - 1:
        return None
    pruned_until = max(answer["until"] - answer["retention"], answer.get("pruned_until", 0))
    pruned = answer["since"] < pruned_until + 1
    why = "older records are deleted (`retention`)" if pruned else "the ledger was created then"
    return (
        f"record begins at {_local(answer['since'], ' ', 'seconds')}, not "
        f"{format_duration(asked_seconds)} ago: {why}.\n"
        "Older history is in Prometheus, if it scrapes this daemon: "
        "see dsw_agent_monitoring_gap_seconds_total."
    )


def _print_gaps(gaps: list[Message]) -> None:
    """Fixed columns, so that months of gaps print without being measured first."""
    if not gaps:
        return
    row = "{:25}  {:11}  {:8}  {:>8}  {}".format
    print(row("STARTED", "LENGTH", "CAUSE", "GPU UTIL", "WHO AND WHY"))
    for gap in gaps:
        length = format_duration(gap["seconds"]) + (", open" if gap["ended"] is None else "")
        utilization = "-" if (mean := gap["gpu_utilization"]) is None else f"{mean:.0%}"
        first, *others = [printable(_who(slot)) for slot in gap["slots"]] or [_OUTSIDERS]
        print(row(_local(gap["started"], " ", "seconds"), length, gap["cause"], utilization, first))
        for who in others:
            print(row("", "", "", "", who))
    print()


def _who(slot: Message) -> str:
    words = " ".join(filter(None, [f"#{slot['id']}", slot["user"], slot["program"]]))
    if uuids := slot["gpus"]:
        words += f" on GPU {','.join(_gpu_numbers().get(uuid, uuid) for uuid in uuids)}"
    return f"{words}: {slot['note']}" if slot["note"] else words


@functools.cache
def _gpu_numbers() -> dict[str, str]:
    """As `status` shows them. A GPU that the instance no longer has keeps its UUID."""
    return {gpu["uuid"]: str(gpu["index"]) for gpu in ask({"op": "status"})["gpus"]}


def _print_users(users: list[Message], gaps: list[Message], since: float) -> None:
    if not users:
        return
    row = "{:11}  {:>6}  {}".format
    print(row("GAP TIME", "GAPS", "USER"))
    for user in users:
        print(row(format_duration(user["seconds"]), user["gaps"], printable(user["user"])))
    if others := [gap for gap in gaps if not gap["slots"]]:
        print(row(format_duration(_seconds_since(since, others)), len(others), _OUTSIDERS))
    print()


def _print_csv(gaps: list[Message]) -> None:
    writer = csv.writer(sys.stdout)
    about_slots = ("slots", "users", "programs", "notes", "gpus")
    writer.writerow(("started", "ended", "seconds", "cause", *about_slots, "gpu_utilization"))
    for gap in gaps:
        times = [at and _local(at, "T", "milliseconds") for at in (gap["started"], gap["ended"])]
        slots = [slot | {"gpus": ",".join(slot["gpus"] or ["all"])} for slot in gap["slots"]]
        columns = [
            spreadsheet_safe(" | ".join(str(slot[key]) for slot in slots))
            for key in ("id", "user", "program", "note", "gpus")
        ]
        seconds = round(gap["seconds"], 3)
        writer.writerow((*times, seconds, gap["cause"], *columns, gap["gpu_utilization"]))


def _local(instant: float, separator: str, precision: str) -> str:
    return datetime.datetime.fromtimestamp(instant).astimezone().isoformat(separator, precision)
