"""`dsw-agent runs`: the user's runs."""

import argparse
import json
from pathlib import Path

from dsw_agent.host.disk import bytes_under
from dsw_agent.profiling.on_demand import ended_runs, registry
from dsw_agent.protocol import Message
from dsw_agent.text import printable, say
from dsw_agent.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all", action="store_true", help="also those that ended, with their sizes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    runs = registry.live_runs()
    if args.all:
        runs = [run | {"bytes": bytes_under(run["folder"])} for run in runs + _others(runs)]
    if args.json:
        print(json.dumps({"runs": runs}, indent=2))
    elif not runs:
        none = "you have no run." if args.all else "you have no live run."
        say("\n".join(filter(None, [none, ended_runs.describe()])))
    elif args.all:
        sized = [run | {"size": format_size(run["bytes"])} for run in runs]
        _print(sized, ("name", "state", "segments", "size", "folder"))
        say(f"together they take {format_size(sum(run['bytes'] for run in runs))}.")
    else:
        _print(runs, ("name", "state", "segments", "folder", "log"))
    return 0


def _others(live: list[Message]) -> list[Message]:
    folders = {Path(run["folder"]) for run in live}
    return [
        {
            "name": name,
            "state": run.state,
            "segments": len(run.good_segments),
            "started": run.started,
            "exit_code": run.exit_code,
            "folder": str(folder),
        }
        for name, folder, run in ended_runs.known()
        if folder not in folders
    ]


def _print(runs: list[Message], columns: tuple[str, ...]) -> None:
    """Plain columns, so that a long path is never folded and can be copied."""
    rows = [[column.upper() for column in columns]]
    rows += [[printable(str(run[column])) for column in columns] for run in runs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
