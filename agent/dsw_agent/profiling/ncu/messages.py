"""What the user is told about a run: what will happen, what was kept, and how to continue."""

import itertools
import os
import re
import shlex

from dsw_agent.client.advice import NCU_WITHOUT_KILL
from dsw_agent.profiling.manifest import FOLDER_SUFFIX
from dsw_agent.profiling.ncu import refusals
from dsw_agent.profiling.ncu.plan import RANGE_FLAGS, REPORT_SUFFIX, Plan, Range, export_flag
from dsw_agent.profiling.ncu.segment import Result
from dsw_agent.protocol import Message
from dsw_agent.units import format_duration

_NO_NCCL = "regex:^(?!.*nccl).*"
_FILTERS = (
    *("kernel-name", "kernel-id", "launch-skip", "launch-skip-before-match", "devices"),
    *("nvtx-include", "nvtx-exclude", "range-filter", "target-processes-filter"),
    "profile-from-start",
)


def opening(plan: Plan, status: Message | None) -> str:
    """`status` is the daemon's, or None in a dry run."""
    lines = [f"profiling into {plan.folder}."]
    if plan.options.relaunch:
        lines.append(
            "The job restarts in each slot and is killed after its range of launches, "
            "so it must launch the same kernels every time."
        )
    elif not status or status["pause_required"] or status["limits"]["max_time"]:
        lines.append("ncu and the job are interrupted when the slot ends.")
    if (plan.values.get("export") or "").endswith(".ncu-repz"):
        lines.append(f"The report is not compressed, so its name ends in {REPORT_SUFFIX}.")
    text = " ".join(lines)
    if plan.wanted.limit and not plan.options.relaunch and "kill" not in plan.values:
        text += f"\n{NCU_WITHOUT_KILL}"
    return text


def kept(plan: Plan, result: Result) -> str:
    segment = result.segment
    if not segment.launches:
        return f"segment {segment.index} is empty: {segment.problem}."
    first, last = segment.launch_skip + 1, segment.launch_skip + segment.launches
    # With several processes or counts, a report's launches are not consecutive.
    in_order = result.processes == 1 and not refusals.why_no_relaunch(plan.values)
    which = f" ({first} to {last})" if in_order and first < last else ""
    return f"{plan.report(segment.index)} holds {launches(segment.launches)}{which}."


def closing(plan: Plan, count: int) -> str:
    line = shlex.join(["dsw-agent", "report", str(plan.folder)])
    return f"recorded {launches(count)}. For statistics, run:\n  {line}"


def launches(count: int) -> str:
    return f"{count} launch" if count == 1 else f"{count} launches"


def why_empty(plan: Plan, result: Result) -> str:
    """For a run that kept no launch, where no known failure explains it."""
    segment, summary = result.segment, result.summary
    lines = [f"{segment.problem}."]
    if error := re.search(r"==ERROR== (.*)", summary.errors):
        return f"{lines[0]}\nncu said: {error[1]}\nIts log is {plan.log(segment.index)}."
    if segment.ended_by != "job_exit":
        return f"{lines[0]} ncu was interrupted."
    if result.exit_code or summary.profiled:
        return f"{lines[0]} The exit code was {result.exit_code}."
    if filters := [f"--{name}" for name in _FILTERS if name in plan.values]:
        lines.append(f"Check that a kernel launch matches {' and '.join(filters)}.")
    else:
        lines.append("Check that the job launches a CUDA kernel.")
    if not plan.ncu.profiles_children and "target-processes" not in plan.values:
        flags = [*plan.line.flags_without(), "--target-processes=all"]
        lines.append("This version of ncu profiles child processes only if you ask for it:")
        lines.append(f"  {_new_run(plan, flags, plan.options.relaunch, 'try')}")
    return "\n".join(lines)


def no_progress(result: Result) -> str:
    slot = f"no progress in a slot of {format_duration(result.slot_seconds or 0)}"
    if result.summary.profiled:
        return (
            f"{slot}: ncu profiled {launches(result.summary.profiled)}, "
            "and kept none when it was interrupted.\n"
            "Give ncu a --launch-count that fits in a slot."
        )
    skipped = f" after skipping {result.asked.skip}" if result.asked.skip else ""
    return (
        f"{slot}: ncu finished no launch{skipped}.\n"
        "Either the job needs more time to reach its next matching launch, or one launch takes "
        "that long to profile. Start the job from a checkpoint, or collect fewer sections."
    )


def stuck_in_nccl(plan: Plan, kernel: str) -> str:
    cause = (
        f"ncu did not finish the NCCL kernel {kernel}. NCCL kernels wait for each other, "
        "and ncu runs one kernel at a time."
    )
    chosen = plan.values.get("kernel-name") or "regex:"
    if "kernel-id" in plan.values or "nccl" in chosen or not chosen.startswith("regex:"):
        other = ", or see ncu's --communicator" if plan.ncu.has("--communicator") else ""
        return f"{cause}\nChoose kernels that are not NCCL's{other}."
    pattern = chosen.removeprefix("regex:")
    flags = plan.line.flags_without("kernel-name")
    flags.append(f"--kernel-name={_NO_NCCL}" + (f"(?:{pattern}).*" if pattern else ""))
    return f"{cause}\nLeave them out:\n  {_new_run(plan, flags, plan.options.relaunch, 'try')}"


def several_processes(result: Result) -> str:
    return (
        f"the report holds launches of {result.processes} processes. Their order is not fixed, "
        "so a relaunch could repeat some and miss others.\n"
        "Profile one process, for example with ncu's --devices or --target-processes-filter."
    )


def how_to_continue(plan: Plan, rest: Range) -> str:
    if reason := refusals.why_no_relaunch(plan.values | {"kill": None}):
        return f"{reason}\nChoose fewer launches or sections, so that ncu fits in one slot."
    flags = plan.line.flags_without(*RANGE_FLAGS) + rest.flags()
    return (
        "if the job launches the same kernels every time, --relaunch records the rest. "
        f"It restarts the job in each slot:\n  {_new_run(plan, flags, True, 'part')}"
    )


def _new_run(plan: Plan, flags: list[str], relaunch: bool, label: str) -> str:
    """The user's line with these flags, and with new names, so that this run's files stay."""
    base = str(plan.folder).removesuffix(FOLDER_SUFFIX)
    names = (f"{base}.{label}{number}" for number in itertools.count(2))
    endings = ("", FOLDER_SUFFIX, REPORT_SUFFIX)
    name = next(name for name in names if not any(os.path.lexists(name + end) for end in endings))
    options = ["--relaunch"] if relaunch else []
    if gpus := plan.options.gpus:
        options += ["--gpus", ",".join(gpus.devices)]
    if "export" in plan.values:
        flags = [*(flag for flag in flags if not flag.startswith("--export=")), export_flag(name)]
    else:
        options += ["--out", name]
    line = plan.line.with_flags(plan.found, flags)
    return shlex.join(["dsw-agent", "profile", *options, "--", *line])
