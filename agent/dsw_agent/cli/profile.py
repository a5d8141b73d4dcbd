"""`dsw-agent profile`: a long run under nsys or ncu, in segments."""

import argparse

from dsw_agent.cli.arguments import add_command, add_gpus, duration, note, positive_duration, size
from dsw_agent.client import gpus
from dsw_agent.host import environment
from dsw_agent.profiling import command, ncu
from dsw_agent.profiling.nsys import refusals
from dsw_agent.profiling.nsys.profile import profile
from dsw_agent.profiling.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="the run's folder (default: NAME.run, for -o NAME)")
    add("--name", metavar="RUN", help="the name for `capture` and `stop` (default: the folder's)")
    add("--segment", metavar="D", type=positive_duration, help="the longest segment")
    add("--every", metavar="D", type=positive_duration, help="begin a segment this often")
    add("--max-segments", metavar="N", type=_count, help="record this many; the job continues")
    add("--max-disk", metavar="SIZE", type=size, help="its limit (default: 1/4 of what is free)")
    add("--wait", metavar="D", type=duration, help="wait this long at most for the first slot")
    add("--note", metavar="TEXT", type=note, default="", help="the reason; everyone can read it")
    add_gpus(parser)
    add("--on-demand", action="store_true", help="record only when `capture` asks")
    add("--trace-only", action="store_true", help="take no slot; GPU metrics are refused")
    add("--relaunch", action="store_true", help="ncu: run the job again in each window")
    add("--detach", action="store_true", help="continue in the background, logging to the folder")
    add("--dry-run", action="store_true", help="print the plan and the calls, and run nothing")
    add_command(parser, "your `nsys profile ...` or `ncu ...` line, unchanged")


def main(args: argparse.Namespace) -> int:
    try:
        found = command.find(args.command, environment.original())
    except command.LauncherError as error:
        profiler = refusals if error.command.profiler == "nsys" else ncu
        raise profiler.with_working_line(error) from None
    args.gpus = gpus.choose(args.gpus, found.environment, command=found.words)
    options = Options(**{key: value for key, value in vars(args).items() if key != "command"})
    return ncu.profile(found, options) if found.profiler == "ncu" else profile(found, options)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count: give a whole number above 0")
    return int(text)
