import argparse
import os
from typing import Literal

from dsw_agent import exit_codes
from dsw_agent.cli import arguments
from dsw_agent.client import gpus
from dsw_agent.client.advice import ends_collection, warnings
from dsw_agent.client.child import replace_process
from dsw_agent.client.running import run_in_slot
from dsw_agent.errors import AgentError
from dsw_agent.host.permissions import counter_warning
from dsw_agent.protocol import Request
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    parser.add_argument(
        "--time",
        type=_time,
        metavar="D|max",
        help="interrupt the command after this long; short requests share a pause. "
        "Default: $DSW_AGENT_TIME, else the rest of the window, which is at least half of it",
    )
    parser.add_argument(
        "--wait", type=arguments.duration, metavar="D", help="exit 75 if no slot comes in this time"
    )
    arguments.add_linger(parser)
    parser.add_argument(
        "--note",
        type=arguments.note,
        default="",
        metavar="TEXT",
        help="the reason; everyone can read it",
    )
    arguments.add_gpus(parser)
    arguments.add_command(parser, "what to run")


def main(args: argparse.Namespace) -> int:
    if ends_collection(args.command):
        say(f"`nsys {args.command[1]}` needs no slot, so it runs at once.")
        replace_process(args.command)
    time = args.time or arguments.variable("DSW_AGENT_TIME", _time)
    linger = arguments.linger_seconds(args.linger)
    selection = gpus.choose(args.gpus, os.environ, command=args.command)
    uuids, environment = (selection.uuids, selection.environment) if selection else (None, None)
    request = Request(time=time, wait=args.wait, linger=linger, note=args.note, gpus=uuids)
    found = warnings(args.command, has_time=time is not None, has_gpus=selection is not None)
    for warning in filter(None, [*found, counter_warning()]):
        say(warning)
    command = _narrowed(args.command, selection) if selection else args.command
    try:
        outcome = run_in_slot(command, request, time_flag="--time", environment=environment)
    except AgentError as error:
        if error.code != "too_long":
            raise
        source = "--time " if args.time else "DSW_AGENT_TIME="
        advice = "Use `dsw-agent profile` to record a long run in segments."
        raise AgentError(f"{source}{error}\n{advice}", error.code) from None
    if outcome.stopped_by is None:
        return outcome.exit_code
    if "ncu" in map(os.path.basename, args.command):
        say("ncu may have left the GPU clocks locked. `ncu --clock-control reset` unlocks them.")
    return exit_codes.STOPPED


def _narrowed(command: list[str], selection: gpus.Selection) -> list[str]:
    """Imported here, since a `run` that names no GPUs loads only the standard library."""
    from dsw_agent.profiling.nsys.gpu_metrics import narrowed_command

    return narrowed_command(command, os.environ, selection)


def _time(text: str) -> float | Literal["max"]:
    try:
        return "max" if text == "max" else arguments.positive_duration(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or max") from None
