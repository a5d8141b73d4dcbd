"""`dsw-agent report`"""

import argparse
import contextlib
import gc
import itertools
import math
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dsw_agent import exit_codes
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.profiling import manifest
from dsw_agent.report import extra, inputs, runtime
from dsw_agent.report.answers import gate
from dsw_agent.report.model import TABLES, Comparison, Report
from dsw_agent.report.output import spreadsheet, terminal
from dsw_agent.text import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help=f"a run's folder, reports and PyTorch traces ({inputs.ENDINGS}), or Parquet exports",
    )
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        type=Path,
        metavar="OLD",
        help="compare with an earlier run, and say what changed",
    )
    parser.add_argument(
        "--fail-if-slower",
        type=_percent,
        metavar="PERCENT",
        help="with --against: exit 3 if a step is slower by more than this, and more than noise",
    )
    parser.add_argument(
        "--step", metavar="NAME", help="the range that begins each step (default: detected)"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one page with charts")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--tables", action="store_true", help="also print the long tables")
    output.add_argument("--json", action="store_true", help="print everything as JSON")
    output.add_argument(
        "--csv", choices=TABLES, metavar="TABLE", help=f"print one of {', '.join(TABLES)} as CSV"
    )


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is no percentage. Give a number such as 5.")


def main(args: argparse.Namespace) -> int:
    if missing := extra.missing_packages():
        raise AgentError(
            f"`report` needs {', '.join(missing)}, from the `report` extra.\n"
            f"In a checkout of dsw-agent, run: {sys.executable} -m pip install '.[report]'"
        )
    runtime.prepare_for_arrays()
    from dsw_agent.report.build import build

    gc.freeze()  # Python's exit would spend a tenth of a small report's time on the imports
    if args.html:
        _check_destination(args.html)
    if not args.against and (args.fail_if_slower is not None or args.csv == "comparison"):
        flag = "--csv comparison" if args.fail_if_slower is None else "--fail-if-slower"
        raise UsageError(f"{flag} needs --against OLD.")
    found = inputs.find(args.paths)
    old = inputs.find(args.against) if args.against else None
    # Exit by an exception, so that exports are stopped and their files removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with _progress(len(found.to_read) + (len(old.to_read) if old else 0)) as announce:
        report = build(found, announce, step=args.step, against=old)

    _present(report, found.command, args)
    if args.fail_if_slower is None or not isinstance(report.comparison, Comparison):
        return 0
    if failure := gate.failure(report.comparison, args.fail_if_slower):
        say(failure)
    return exit_codes.SLOWER if failure else 0


def _present(report: Report, job: list[str], args: argparse.Namespace) -> None:
    if args.html:
        from dsw_agent.report.output import page

        args.html.write_text(page.render(report), encoding="utf-8")
        say(f"wrote {args.html}")
    if args.json:
        sys.stdout.buffer.write(report.as_json())
    elif args.csv:
        spreadsheet.write(report, args.csv)
    elif args.tables or not args.html:
        terminal.show(report, job, long=args.tables)
    sys.stdout.flush()
    for warning in report.warnings:  # last, so that long tables do not push them off the screen
        say(printable(warning))


def _check_destination(file: Path) -> None:
    # `--html *.nsys-rep`, with the page's name forgotten, must not cost a recording.
    if file.suffix in inputs.PROFILER_OF or file.name == manifest.FILE_NAME or file.is_dir():
        raise UsageError(f"--html {file} would replace an input. Give a name such as report.html.")
    if not file.parent.is_dir():
        raise UsageError(f"--html {file}: the folder {file.parent} does not exist.")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere, a line for each of several reports."""
    numbers = itertools.count(1)

    def words(name: str) -> str:
        return printable(f"reading {name} ({next(numbers)} of {total})")

    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda name: status.update(Text(words(name)))
    else:
        yield lambda name: say(words(name)) if total > 1 else None
