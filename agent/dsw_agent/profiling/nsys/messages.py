"""What a run says before it starts, when its recording ends, and after its job."""

import shlex
from pathlib import Path

from dsw_agent.profiling.manifest import Manifest, Segment, segment_stem
from dsw_agent.profiling.nsys.metrics import NO_TRACE
from dsw_agent.profiling.nsys.plan import Plan
from dsw_agent.profiling.nsys.reports import MAX_WITHOUT_METRICS, NO_METRICS, NOT_MOVED
from dsw_agent.units import format_duration

NO_RANGE = "no capture range fired while nsys was armed"
NO_SLOT_THEN = f"{NO_METRICS}, because the run had no slot then"
TRACE_ONLY_FROM_NOW = (
    f"{MAX_WITHOUT_METRICS} segments in a row have no GPU metrics. The run continues as "
    "--trace-only, and no longer pauses monitoring."
)
AFTER_A_CRASH = (
    "nsys runs its own threads inside the job, and can crash it. Record fewer, longer segments, "
    "and let a long job save checkpoints."
)
FORKED_WORKERS = (
    "the job has forked workers, which nsys does not trace.\n"
    "Add --trace-fork-before-exec=true to record them, or have the job spawn them."
)
_SECRETS = (
    "Raw reports hold the job's environment variables, and those of other processes. Share the "
    "page of `report --html`."
)
_LET_THE_JOB_CHOOSE = (
    "To let the job choose its moments, use `profile --on-demand` with `dsw_agent.capture()`, or "
    "put the whole line in one slot with `dsw-agent run`."
)
FOREIGN_START = (
    "the job, or someone else, ran `nsys start` in this run's session. That collects outside any "
    f"slot, so it is stopped.\n{_LET_THE_JOB_CHOOSE}"
)
FOREIGN_SESSION = (
    "warning: the job has started an nsys session of its own, which no slot covers.\n"
    f"{_LET_THE_JOB_CHOOSE}"
)


def opening(plan: Plan, folder: Path, name: str) -> list[str]:
    return [f"recording into {folder}.\n{_cost(plan)}", *_notes(plan, name)]


def _cost(plan: Plan) -> str:
    options, rules = plan.options, plan.rules
    if options.trace_only:
        why = "A capture range without GPU metrics is --trace-only. " if plan.range_end else ""
        return f"{why}It takes no slot, so monitoring continues."
    if not rules.pause_required:
        return "No pause is needed here, so monitoring continues."
    window = rules.full_window
    duration = None if plan.range_end else plan.duration  # a range's may begin at any time
    length = min(options.segment or window, duration or window, window)
    pause, cooldown = format_duration(length), format_duration(rules.cooldown)
    if options.on_demand:
        return f"Each capture pauses monitoring while it lasts, for up to {pause}."
    if (options.max_segments == 1 and not plan.range_end) or duration == length:
        return f"Monitoring will be paused once, for up to {pause} of recording."
    if options.every and options.every > length + rules.margin:
        cycle = max(options.every, length + rules.cooldown)
    else:
        length, cycle = window, window + rules.cooldown
    cost = (
        f"Monitoring will be paused for up to {format_duration(length)} in every "
        f"{format_duration(cycle)} ({length / cycle:.0%} of the time)"
    )
    if plan.range_end:
        return f"{cost} until the capture ranges are over.\n--on-demand costs less."
    if options.max_segments:
        return f"{cost} for {options.max_segments} segments."
    if duration:
        return f"{cost} for {format_duration(duration)}."
    if options.every:
        return f"{cost} while the job runs."
    return (
        f"{cost} while the job runs, with {cooldown} unrecorded each time.\n"
        "--segment with --every costs less."
    )


def _notes(plan: Plan, name: str) -> list[str]:
    options, notes = plan.options, []
    for variable in plan.output.unset_variables(plan.nsys.environment):
        notes.append(f"warning: {variable} is not exported, so %q{{{variable}}} stays in the name.")
    if plan.outlasts_job:
        notes.append("--stop-on-exit=false has no effect: recording ends with the job.")
    if plan.rank:
        notes.append(
            f"this is one of several ranks ({plan.rank}). If no slot is free, its job starts "
            "anyway, so that the other ranks do not wait for it.\n"
            "To record all ranks together, put the launcher after nsys's flags."
        )
    capture = f"`dsw-agent capture {shlex.quote(name)} --time 30s`"
    when = f"during a {capture}" if options.on_demand else "while this run has a slot"
    if plan.metrics_are_apart:
        notes.append(f"every capture range is recorded. A second nsys takes GPU metrics {when}.")
    elif plan.schedule.between_slots:
        notes.append(
            f"the capture range gets GPU metrics only {when}. As a slot begins and ends, nsys is "
            "armed again, and a range in that moment is lost."
        )
    elif not (plan.request.yields or options.trace_only):
        notes.append("this run keeps one slot until its capture ranges are over.")
    elif options.on_demand and not (options.kernel or plan.range_end):
        notes.append(f"nothing is recorded until {capture}.")
    if options.on_demand or options.every:
        notes.append(
            "nsys slows the job even while nothing is recorded. "
            "A job with many small kernels ran 31% slower."
        )
    return notes + _end_note(plan)


def _end_note(plan: Plan) -> list[str]:
    range_end = plan.range_end
    if plan.records_to_the_end and not (plan.duration and plan.kill):
        return ["with --capture-range-end=none, nsys records until the job ends."]
    if not (plan.duration or (range_end and range_end.ends_job and range_end.limit)):
        return []
    end = "--duration" if plan.duration else "the last capture range"
    hint = "" if plan.kill_is_given else "; --kill=sigterm would end it"
    fate = f"gets signal {plan.kill:d}" if plan.kill else f"continues{hint}"
    return [f"recording ends with {end}, and then the job {fate}."]


def calls(plan: Plan, folder: Path) -> list[str]:
    """For --dry-run."""
    options, range_end, session = plan.options, plan.range_end, "SESSION"
    first = not plan.delay and bool(range_end or not options.on_demand)
    apart = plan.metrics_are_apart
    extra = plan.range_flags + ([] if apart else plan.metrics_flags)

    def start(index: int, new: bool) -> str:
        return shlex.join(plan.start_call(folder / segment_stem(index), session, new, extra))

    launch = ["# Start the job, once.", shlex.join(plan.launch_call(session, not first) + plan.job)]
    slot = "" if options.trace_only or apart else ", in a slot"
    begin = [f"# Begin the first segment{slot}.", start(1, first)]
    lines = begin + launch if first else launch + begin
    lines += ["# End the segment.", shlex.join(plan.stop_call(session))]
    after = [f"export as {kind}" for kind in plan.exports] + ["print statistics"] * plan.stats
    lines.append(f"# Outside the slot: {', '.join(['check the report', *after])}.")
    if apart:
        words = [plan.nsys.path, "profile", *NO_TRACE, *plan.metrics_flags, "timeout", "N", "cat"]
        lines += ["# Meanwhile, in each slot.", shlex.join(words)]
    elif plan.schedule.between_slots or not (range_end or options.max_segments == 1):
        lines += ["# Each later segment, ended in the same way.", start(2, new=False)]
    return lines


def job_continues(name: str, kill_would_help: bool) -> str:
    """A script around a server would otherwise wait with no sign of why."""
    stop = shlex.join(["dsw-agent", "stop", name, "--job"])
    text = f"recording has ended, and the job continues.\nTo end the job now: {stop}"
    if kill_would_help:
        text += (
            "\nTo end it here next time, as plain nsys does, add --kill=sigterm to nsys's flags."
        )
    return text


def job_lives_on(group: int, seconds: float) -> str:
    return (
        f"the job was interrupted, but is still running {format_duration(seconds)} later. It may "
        f"be saving its work, or may ignore SIGINT.\nTo end it: kill -TERM -- -{group}"
    )


def closing(plan: Plan, folder: Path, run: Manifest, why_nothing: str) -> list[str]:
    """What is missing comes last, where it is seen."""
    traces = [segment for segment in run.segments if not segment.metrics_only]
    good, others = [s for s in traces if s.status == "ok"], [s for s in traces if s.status != "ok"]
    strays = [f"segment {s.index}: {s.problem}." for s in others if NOT_MOVED in (s.problem or "")]
    if not good:
        cause = (others and others[-1].problem) or why_nothing
        return strays or [f"the files are in {folder}.", f"recorded nothing: {cause.rstrip('.')}."]
    recorded = sum(segment.seconds for segment in good)
    seconds = max((run.ended or 0) - run.started, recorded)
    text = (
        f"recorded {format_duration(recorded)} of the run's {format_duration(seconds)} "
        f"({recorded / (seconds or 1):.0%}) in {_segments(len(good))}"
    )
    if others:
        text += f"; {len(others)} more failed or were empty, and manifest.json says why"
    text += f".\nThe files are in {folder}. Next: dsw-agent report {shlex.quote(str(folder))}"
    if plan.keeps_environment:
        text += f"\n{_SECRETS}"
    paragraphs = [text, *strays]
    if lacking := [cause for s in good if (cause := _why_no_metrics(plan, run, s))]:
        count = f"{len(lacking)} of {_segments(len(good))}"
        paragraphs.append(f"warning: there are no GPU metrics in {count}{lacking[0]}.")
    return paragraphs


def _why_no_metrics(plan: Plan, run: Manifest, trace: Segment) -> str:
    if plan.metrics_are_apart:
        metrics = (segment for segment in run.good_segments if segment.metrics_only)
        during = (
            m.started < trace.started + trace.seconds and trace.started < m.started + m.seconds
            for m in metrics
        )
        return "" if any(during) else ", because none were taken then"
    return (trace.warning or "").partition(NO_METRICS)[2]


def _segments(count: int) -> str:
    return f"{count} segment{'s' * (count != 1)}"
