"""One segment: ncu runs in a slot, the clocks are reset, and the manifest gets the result."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from dsw_agent.client.running import run_in_slot
from dsw_agent.errors import AgentError
from dsw_agent.profiling import failures, manifest
from dsw_agent.profiling.ncu import runner
from dsw_agent.profiling.ncu.binary import Contents, reset_flags
from dsw_agent.profiling.ncu.handover import (
    MAX_TEXT_CHARACTERS,
    Instructions,
    Summary,
    SummaryFile,
)
from dsw_agent.profiling.ncu.plan import REPORT_SUFFIX, Plan, Range
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Request
from dsw_agent.text import say


class Segment(manifest.Segment, kw_only=True):
    launch_skip: int
    launches: int = 0


class Result(NamedTuple):
    asked: Range
    segment: Segment
    summary: Summary
    processes: int
    exit_code: int
    slot_seconds: float | None

    @property
    def filled(self) -> bool:
        """The report holds all that was asked for."""
        return self.asked.limit is not None and self.segment.launches >= self.asked.limit


def record(plan: Plan, folder: RunFolder, launches: Range, max_bytes: int | None) -> Result:
    with tempfile.TemporaryFile() as file, contextlib.ExitStack() as stack:
        # Copies that the runner inherits. They stay clear of 0 to 2, which may be closed.
        shared = [fcntl.fcntl(each, fcntl.F_DUPFD, 3) for each in (file.fileno(), folder.lock)]
        for descriptor in shared:
            stack.callback(os.close, descriptor)
        return _Recording(plan, folder, launches, *shared).run(max_bytes)


def finish_run(folder: RunFolder, exit_code: int | None) -> None:
    run = folder.manifest
    if not run.segments:  # ncu never started
        folder.discard()
        return
    if len(run.segments) == 1 and run.good_segments:
        folder.publish({"": run.segments[0]}, [REPORT_SUFFIX])
    elif run.good_segments:
        folder.publish({"": None}, [REPORT_SUFFIX])
    folder.finish("finished" if run.good_segments else "failed", exit_code)


class _Recording:
    """Also the hooks of `run_in_slot`."""

    def __init__(
        self, plan: Plan, folder: RunFolder, launches: Range, summary_file: int, lock: int
    ) -> None:
        self.kept_open: Sequence[int] = (summary_file, lock)
        self._plan, self._folder, self._launches, self._lock = plan, folder, launches, lock
        self._summary_file = SummaryFile(summary_file)
        self._summary_file.write(None)
        index = folder.reserve_index()
        self._segment = Segment(index=index, started=time.time(), launch_skip=launches.skip)

    def run(self, max_bytes: int | None) -> Result:
        plan, options, index = self._plan, self._plan.options, self._segment.index
        instructions = Instructions(
            report=os.fsencode(plan.report(index)),
            log=os.fsencode(plan.log(index)),
            echo=os.fsencode(plan.echo) if plan.echo else None,
            environment=options.gpus.environment if options.gpus else {},
            max_bytes=max_bytes,
            relaunch=options.relaunch,
            nccl_hangs=not plan.has_communicator,
            summary_file=self._summary_file.descriptor,
            lock=self._lock,
        )
        request = Request(
            time="max",
            wait=None if self._folder.manifest.segments else options.wait,  # then a cooldown comes
            note=options.note,
            program="ncu",
            gpus=options.gpus.uuids if options.gpus else None,
        )
        command = runner.command_for(instructions, plan.call(index, self._launches))
        outcome = run_in_slot(command, request, hooks=self)
        summary = self._summary_file.read() or Summary()
        if summary.clocks:
            say(summary.clocks)
        processes = self._close(summary, outcome.stopped_by).processes
        exit_code, seconds = outcome.exit_code, outcome.grant.seconds
        return Result(self._launches, self._segment, summary, processes, exit_code, seconds)

    def granted(self) -> None:
        self._segment.started = time.time()
        self._segment.report = self._plan.report(self._segment.index).name
        self._folder.add(self._segment)

    def tidy(self) -> None:
        plan, summary = self._plan, self._summary_file.read()
        if not (summary and summary.killed) or plan.values.get("clock-control") == "none":
            return
        devices = plan.values.get("devices")
        try:
            plan.ncu.reset_clocks(devices)
            summary.clocks = "ncu was interrupted, so the GPU clocks were reset."
        except AgentError as error:
            summary.clocks = (
                "the GPU clocks may still be locked. Their reset failed: "
                f"{str(error)[:MAX_TEXT_CHARACTERS]}\nTo try again, run:\n"
                f"  {plan.shell_line(reset_flags(devices))}"
            )
        self._summary_file.write(summary)

    def abandoned(self) -> None:
        """This copy dates from before the grant, so the segment's start is on disk only."""
        saved = manifest.load_as_written(self._plan.folder)
        if saved.state != "running":
            return
        if saved.segments and saved.segments[-1].index == self._segment.index:
            self._segment.started = saved.segments[-1].started
            self._folder.add(self._segment)
            self._close(self._summary_file.read() or Summary(), "abandoned")
        finish_run(self._folder, None)

    def _close(self, summary: Summary, stopped_by: str | None) -> Contents:
        segment, report = self._segment, self._plan.report(self._segment.index)
        segment.ended, segment.ended_by = time.time(), _ended_by(summary, stopped_by)
        segment.report = report.name if report.exists() else None
        contents, problem = Contents(0, 0), _problem(summary)
        try:
            if segment.report:
                contents = self._plan.ncu.read(report)
        except AgentError as error:
            problem = str(error).rstrip(".")
        except KeyboardInterrupt:  # the report is probably good
            warning = "the run was interrupted before it checked this report"
            self._folder.update(segment, status="ok", warning=warning)
            raise
        if contents.launches:
            self._folder.update(segment, status="ok", launches=contents.launches)
        else:
            self._folder.update(segment, status="failed", problem=problem)
        return contents


def _problem(summary: Summary) -> str:
    """Why a segment holds no launch."""
    if failure := failures.explain(summary.errors):
        return failure.cause
    return "ncu left no report" if summary.profiled else "ncu profiled no launch"


def _ended_by(summary: Summary, stopped_by: str | None) -> str:
    if summary.interrupted_by == "max_disk":
        return "max_disk"
    if stopped_by == "deadline" and summary.interrupted_by == "user":
        return "signal"  # a Ctrl-C just then must still end the run
    if stopped_by:
        return stopped_by
    return "signal" if summary.interrupted_by or summary.exit_code is None else "job_exit"
