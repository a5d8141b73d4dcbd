"""`dsw-agent attach`: find out why a running job is slow."""

import argparse
import os
import shlex
import signal
import sys

from dsw_agent import exit_codes
from dsw_agent.attach.run import Options, Run
from dsw_agent.cli import report
from dsw_agent.cli.arguments import Parser, add_gpus, duration, note, positive_duration, size
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pids", nargs="*", metavar="PID", type=_pid, help="default: your processes that use a GPU")
    add("--time", metavar="D", type=positive_duration, default=20, help="how long (default: 20s)")
    add("--wait", metavar="D", type=duration, default=90, help="for the first slot (default: 90s)")
    add("--no-metrics", action="store_true", help="take no slot; needs no daemon and no nsys")
    add("--segment", metavar="D", type=positive_duration, help="the longest segment of GPU metrics")
    add(
        "--every",
        metavar="D",
        type=positive_duration,
        help="begin a segment this often (default after 2m: 10s in every 10m)",
    )
    add("--max-disk", metavar="SIZE", type=size, help="keep the folder under this size")
    add_gpus(parser)
    add("--out", metavar="DIR", help="the run's folder (default: attach1.run, attach2.run...)")
    add("--note", metavar="TEXT", type=note, default="", help="the reason; everyone can read it")
    add("--detach", action="store_true", help="continue in the background, logging to the folder")


def main(args: argparse.Namespace) -> int:
    if args.no_metrics and (args.segment or args.every):
        raise UsageError(
            "--segment and --every are for GPU metrics, which --no-metrics leaves out."
        )
    if args.segment and args.every and args.segment > args.every:
        raise UsageError("--segment is longer than --every, so the segments would overlap.")
    run = Run(Options(**{name: getattr(args, name) for name in Options._fields}))
    run.announce()
    show = f"`dsw-agent report {shlex.quote(str(run.folder.path))}`"
    if args.detach and not _continue_in_background(run):
        say(
            f"run {run.name} continues in the background. {show} shows what it has seen so far, "
            f"and `dsw-agent stop {run.name}` ends it."
        )
        return 0
    run.record()
    say(f"the run is over. {show} shows it, and with `--html FILE` its charts.")
    if run.signal and run.signal != signal.SIGINT:
        return exit_codes.for_signal(run.signal)
    if not args.detach:
        _show_report(run)
    return 0


def _continue_in_background(run: Run) -> bool:
    """True in the process that goes on. It inherits the folder's lock and the run's socket."""
    log = os.open(run.folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    sys.stdout.flush()
    if os.fork():
        return False
    os.setsid()
    os.chdir("/")
    for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, stream)
    run.announce()
    return True


def _show_report(run: Run) -> None:
    """The run is kept even if it cannot be shown here."""
    report.add_arguments(parser := Parser())
    try:
        report.main(parser.parse_args([str(run.folder.path)]))
    except AgentError as error:
        say(str(error))


def _pid(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a process id. To start a command, use `dsw-agent profile`"
        )
    return int(text)
