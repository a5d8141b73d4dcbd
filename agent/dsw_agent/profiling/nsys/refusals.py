"""Lines that are certain to fail. They are refused before the job starts or a pause is spent."""

import shlex

from dsw_agent.errors import UsageError
from dsw_agent.host.nsys.call import one_line
from dsw_agent.profiling import command
from dsw_agent.profiling.command import Command, LauncherError
from dsw_agent.profiling.nsys import gpu_metrics
from dsw_agent.profiling.nsys.binary import Nsys, is_complaint
from dsw_agent.profiling.nsys.line import Line, split
from dsw_agent.profiling.options import Options


def with_working_line(error: LauncherError) -> UsageError:
    found = error.command
    job = split(found.words[2:], Nsys.find(found.words[0], found.environment)).job
    return error.suggest(found.words[: len(found.words) - len(job)], job)


def in_one_slot(found: Command, why: str) -> UsageError:
    line = command.run_suggestion(found.prefix, found.words, "--time", "max")
    return UsageError(f"{why} Run it inside one slot:\n  {line}")


def check_options(found: Command, nsys: Nsys, line: Line, options: Options) -> None:
    if any(option.name == "help" or option.value == "help" for option in line.options):
        raise UsageError(f"help needs no slot. Run it as it is:\n  {shlex.join(found.words)}")
    if not line.job:
        raise in_one_slot(found, "the nsys line names no job to record in segments.")
    if options.relaunch:
        raise UsageError(
            "--relaunch is for ncu. nsys records one job across windows: leave it out."
        )
    metrics = gpu_metrics.are_wanted(nsys, line)
    if options.trace_only and metrics:
        raise UsageError(
            "--trace-only takes no slot, and GPU metrics need the counters.\n"
            f"Leave out either --trace-only or --{nsys.gpu_metrics_flag}."
        )
    if options.on_demand and (options.every or line.value("delay") or line.value("duration")):
        raise UsageError(
            "--on-demand records when `capture` asks, so leave out --every, --delay and --duration."
        )
    if line.value("capture-range", "none") != "none":
        _check_capture_range(nsys, line, options)


def _check_capture_range(nsys: Nsys, line: Line, options: Options) -> None:
    if options.every:
        raise UsageError(
            "with --capture-range the job decides when to record, so leave out --every."
        )
    if line.value("capture-range") == "nvtx" and not line.value("nvtx-capture"):
        raise UsageError(
            "--capture-range=nvtx records nothing unless a range is named.\n"
            "Add `-p NAME`, or `-p NAME@DOMAIN`, to nsys's flags."
        )
    if line.value("capture-range-end") == "none" and gpu_metrics.are_wanted(nsys, line):
        raise UsageError(
            "nsys cannot stop a --capture-range-end=none when its slot ends.\n"
            f"Use --capture-range-end=stop, or leave out --{nsys.gpu_metrics_flag}."
        )


def check_with_nsys(nsys: Nsys, line: Line) -> None:
    """Let nsys judge the values. Those of GPU metrics are left out, as the counters may be busy."""
    ours = ("output", "force-overwrite", "session-new")
    options = [o for o in line.options if o.name not in ours and not gpu_metrics.is_about_them(o)]
    if is_complaint(output := nsys.rehearse(list(map(str, options)))):
        raise UsageError(f"nsys refuses this line: {one_line(output)}.")
