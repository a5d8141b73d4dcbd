"""All that the recorder needs to know, decided before anything runs."""

import dataclasses
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

from dsw_agent.errors import UsageError
from dsw_agent.profiling import command, output_names
from dsw_agent.profiling.command import Command
from dsw_agent.profiling.nsys import gpu_metrics, refusals
from dsw_agent.profiling.nsys.binary import Nsys, output_flag
from dsw_agent.profiling.nsys.line import Line, Option, split, with_command_file
from dsw_agent.profiling.options import Options
from dsw_agent.profiling.output_names import Output
from dsw_agent.profiling.recording.schedule import Schedule
from dsw_agent.protocol import Message, Request

# `launch` and `start` lack these, or would do what they ask at the wrong time.
_DONE_BY_THE_RECORDER = frozenset(
    {
        "capture-range-end",
        "delay",
        "duration",
        "export",
        "force-overwrite",
        "kill",
        "output",
        "session-new",
        "show-output",
        "start-later",
        "stats",
        "stop-on-exit",
        "wait",
    }
)
_DEFAULTS_OF_PROFILE = (Option("cuda-trace-scope", "process-tree"), Option("nic-metrics", "false"))
_ANY_RANGE_NAME = "NSYS_NVTX_PROFILER_REGISTER_ONLY"  # at 0, PyTorch's ranges can trigger too
_DISCARD_ENVIRONMENT = "discard-environment"


class PauseRules(NamedTuple):
    """The daemon's, in seconds. The defaults are AMPerf's own, for a run that has no daemon."""

    pause_required: bool = True
    full_window: float = 590
    cooldown: float = 60
    margin: float = 10
    max_time: float | None = None
    hold_is_planned: bool = False

    @classmethod
    def of(cls, status: Message | None) -> "PauseRules":
        if not status:
            return cls()
        required = status["pause_required"] is not False  # null while the GPUs are being detected
        limits = [status["limits"][name] for name in cls._fields[1:-1]]
        return cls._make([required, *limits, "planned_hold" in status["monitor"]])


class RangeEnd(NamedTuple):
    """nsys's --capture-range-end."""

    kind: str  # "none", "stop" or "repeat"
    limit: int | None  # how many ranges to record
    mode: str  # such as ":async"
    ends_job: bool  # after the last range, by a `-shutdown` ending or by --kill


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    options: Options
    nsys: Nsys
    rules: PauseRules = PauseRules()  # noqa: RUF009 (a tuple)
    launch_flags: list[str]
    start_flags: list[str]
    metrics_flags: list[str]  # for a `start` in a slot

    job: list[str]
    job_as_typed: list[str]
    directory: str
    variables: dict[str, str]  # that the job gets, even against nsys's -e
    umask: int
    shows_output: bool
    waits_for_all: bool
    traces_forks: bool
    rank: str | None  # the variable which shows that the job is one of several ranks

    output: Output
    session_name: str  # from --session-new, or ""
    stats: bool
    exports: list[str]
    keeps_environment: bool  # in its reports

    delay: float
    duration: float | None
    range_end: RangeEnd | None  # set if the job says when to record
    kill: int | None  # sent once the duration or the capture ranges are over
    kill_is_given: bool  # even as `none`
    outlasts_job: bool  # --stop-on-exit=false

    @property
    def most_ranges(self) -> int | None:
        limits = (self.range_end and self.range_end.limit, self.options.max_segments)
        return min(filter(None, limits), default=None)

    @property
    def range_flags(self) -> list[str]:
        if not (end := self.range_end):
            return []
        limit = f":{self.most_ranges}" if self.most_ranges and end.kind == "repeat" else ""
        return [f"--capture-range-end={end.kind}{limit}{end.mode}"]

    @property
    def metrics_are_apart(self) -> bool:
        """Ranges that repeat need one session for the job's life, and one slot may not cover it."""
        options, rules = self.options, self.rules
        has_end = rules.pause_required or rules.max_time or rules.hold_is_planned or options.segment
        may_be_late = options.on_demand or options.wait is not None
        return bool(self._repeats and self.metrics_flags and (has_end or may_be_late))

    @property
    def schedule(self) -> Schedule:
        options = self.options
        if self.range_end and (self._repeats or options.trace_only):
            return Schedule()
        if self.range_end:
            return dataclasses.replace(self.metrics_schedule, delay=None, between_slots=True)
        return dataclasses.replace(
            self.metrics_schedule,
            every=options.every,
            duration=self.duration,
            max_segments=options.max_segments,
            delay=self.delay or (0 if options.on_demand else None),
        )

    @property
    def metrics_schedule(self) -> Schedule:
        options = self.options
        return Schedule(segment=options.segment, wait=options.wait, on_demand=options.on_demand)

    @property
    def request(self) -> Request:
        """A slot in which ranges repeat does not give way, since that would end the recording."""
        gpus, yields = self.options.gpus, self.metrics_are_apart or not self._repeats
        uuids = gpus.uuids if gpus else None
        return Request(yields=yields, note=self.options.note, program="nsys", gpus=uuids)

    @property
    def _repeats(self) -> bool:
        return bool(self.range_end and self.most_ranges != 1)

    @property
    def records_to_the_end(self) -> bool:
        """`nsys stop` cannot end such a capture range. Only the end of the job can."""
        return bool(self.range_end and self.range_end.kind == "none")

    def start_call(self, output: Path, session: str, new: bool, extra: list[str]) -> list[str]:
        flags = [*self.start_flags, *extra, output_flag(output)]
        return [self.nsys.path, "start", *flags, _in(session, new)]

    def launch_call(self, session: str, new: bool) -> list[str]:
        # With --wait=all, nsys adopts the job's orphans and does not reap them. Each `stop` then
        # waits half a minute for their data.
        return [self.nsys.path, "launch", *self.launch_flags, "--wait=primary", _in(session, new)]

    def stop_call(self, session: str) -> list[str]:
        return [self.nsys.path, "stop", _in(session, new=False)]


def _in(session: str, new: bool) -> str:
    return f"--session{'-new' * new}={session.replace('%', '%%')}"


def make(found: Command, options: Options) -> Plan:
    if found.words[1:2] != ["profile"]:
        raise refusals.in_one_slot(found, "only `nsys profile` can be recorded in segments.")
    environment = found.environment | (options.gpus.environment if options.gpus else {})
    nsys = Nsys.find(found.words[0], environment)
    line = with_command_file(split(found.words[2:], nsys), nsys)
    options = options._replace(on_demand=options.on_demand or line.value("start-later") == "true")
    refusals.check_options(found, nsys, line, options)
    job = [_locate_job(line.job[0], environment), *line.job[1:]]
    _check_temp_folder(environment)
    if _DISCARD_ENVIRONMENT in nsys.flags.launch | nsys.flags.start:
        line = _with_default(line, Option(_DISCARD_ENVIRONMENT, "true"))
    flags = _by_command(found, nsys, line)
    refusals.check_with_nsys(nsys, line)
    metrics = _metrics_flags(nsys, line, options)
    range_end = _range_end(line)
    if range_end and not metrics:  # nsys must stay armed, and a slot would add nothing
        options = options._replace(trace_only=True, on_demand=False)
    rank = None if options.trace_only else command.rank_evidence(environment)
    if rank and options.wait is None:  # the rank that has the slot may be waiting for this one
        options = options._replace(wait=0)

    force = line.value("force-overwrite") == "true"
    exports = ",".join(o.value or "" for o in line.options if o.name == "export").split(",")
    exports += ["sqlite"] * (stats := line.value("stats") == "true")
    variables = dict(options.gpus.environment if options.gpus else {})
    if line.value("capture-range") == "nvtx" and _ANY_RANGE_NAME not in line.value("env-var"):
        variables[_ANY_RANGE_NAME] = environment.get(_ANY_RANGE_NAME, "0")
    os.umask(umask := os.umask(0))
    return Plan(
        options=options,
        nsys=nsys,
        launch_flags=flags["launch"],
        start_flags=flags["start"] + _start_defaults(line),
        metrics_flags=metrics,
        job=job,
        job_as_typed=line.job,
        directory=os.getcwd(),
        variables=variables,
        umask=umask,
        shows_output=line.value("show-output") != "false",
        waits_for_all=line.value("wait") != "primary",
        traces_forks=line.value("trace-fork-before-exec") == "true",
        rank=rank,
        output=Output("nsys", options.out, line.value("output") or None, force),
        session_name=output_names.expand(line.value("session-new"), environment),
        stats=stats,
        exports=[kind for kind in dict.fromkeys(exports) if kind not in ("", "none")],
        keeps_environment=line.value(_DISCARD_ENVIRONMENT) != "true",
        delay=0 if range_end else _seconds(line, "delay"),  # as under plain nsys
        duration=_seconds(line, "duration") or None,
        range_end=range_end,
        kill=_kill_signal(line),
        kill_is_given=bool(line.value("kill")),
        outlasts_job=line.value("stop-on-exit") == "false",
    )


def _with_default(line: Line, option: Option) -> Line:
    return line if line.value(option.name) else line._replace(options=[*line.options, option])


def _by_command(found: Command, nsys: Nsys, line: Line) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {"launch": [], "start": []}
    for option in line.options:
        if option.name in _DONE_BY_THE_RECORDER or gpu_metrics.is_about_them(option):
            continue
        if taker := nsys.command_for(option.name):
            flags[taker].append(str(option))
        elif option not in _DEFAULTS_OF_PROFILE:
            why = f"nsys takes --{option.name} only in a run that is not segmented."
            raise refusals.in_one_slot(found, why)
    return flags


def _metrics_flags(nsys: Nsys, line: Line, options: Options) -> list[str]:
    if not gpu_metrics.are_wanted(nsys, line):
        return []
    gpu_metrics.check(nsys, line)
    if options.gpus:
        line = gpu_metrics.narrowed(nsys, line, options.gpus)
    return [str(option) for option in line.options if gpu_metrics.is_about_them(option)]


def _start_defaults(line: Line) -> list[str]:
    """What `nsys profile` does by default and `nsys start` does not."""
    if not line.value("sample"):
        return ["--sample=process-tree"]
    if line.value("sample") == "none" and not line.value("cpuctxsw"):
        return ["--cpuctxsw=process-tree"]
    return []


def _range_end(line: Line) -> RangeEnd | None:
    if line.value("capture-range", "none") == "none":
        return None
    text = line.value("capture-range-end", "stop-shutdown")
    kind, *details = text.replace("-shutdown", "").split(":")
    limits = (int(word) for word in details if word.isdecimal())
    mode = "".join(f":{word}" for word in details if not word.isdecimal())
    # Plain nsys ignores --kill without a `-shutdown` ending, but scripts rely on it here.
    ends_job = "-shutdown" in text or line.value("kill", "none").lower() != "none"
    return RangeEnd(kind, next(limits, None) if kind == "repeat" else 1, mode, ends_job)


def _kill_signal(line: Line) -> int | None:
    """Plain nsys ends the job by default. Here that must be asked for."""
    asked = "sigterm" if "-shutdown" in line.value("capture-range-end") else "none"
    text = line.value("kill", asked).lower()
    named = {"none": None, "sigterm": signal.SIGTERM, "sigkill": signal.SIGKILL}
    if text in named:
        return named[text]
    if text.isdecimal() and int(text) in signal.valid_signals():
        return int(text)
    raise UsageError(f"--kill={text} is not none, sigterm, sigkill or a signal's number.")


def _seconds(line: Line, name: str) -> float:
    text = line.value(name, "0")
    if not re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}", text):
        raise UsageError(f"--{name}={text} is not a number of seconds.")
    return float(text)


def _locate_job(program: str, environment: dict[str, str]) -> str:
    """Unlike a shell, nsys also looks in the current folder."""
    path = environment.get("PATH", os.defpath)
    return command.locate(program, {"PATH": f"{path}{os.pathsep}{os.curdir}"})


def _check_temp_folder(environment: dict[str, str]) -> None:
    path = environment.get("TMPDIR") or "/tmp"
    if not (os.path.isdir(path) and os.access(path, os.W_OK)):
        raise UsageError(f"nsys collects into TMPDIR, and {path} is not a folder you can write to.")
