"""The job's nsys session, as a `Collector`: each segment is an `nsys start` and an `nsys stop`.

With capture ranges a segment is the time for which nsys is armed. Once a range has ended while it
was not, the job never triggers again. So after the first range it is never armed a second time.
"""

import math
import os
import signal
import time
from pathlib import Path

from dsw_agent import exit_codes
from dsw_agent.errors import AgentError
from dsw_agent.host.nsys.call import warnings_in
from dsw_agent.host.nsys.session import COUNTERS_CLOSE_SECONDS, MARK, find_importer, is_helper
from dsw_agent.host.processes import Family
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.nsys import binary, messages
from dsw_agent.profiling.nsys.gathering import gather, import_again
from dsw_agent.profiling.nsys.guard import Guard, Order
from dsw_agent.profiling.nsys.plan import Plan
from dsw_agent.profiling.nsys.recorder import readiness
from dsw_agent.profiling.nsys.recorder.job import Job
from dsw_agent.profiling.nsys.recorder.temp_files import TempFiles
from dsw_agent.profiling.nsys.reports import MAX_WITHOUT_METRICS, Reports, Written
from dsw_agent.profiling.recording.collector import Collector, Outcome
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.run_folder import RunFolder

_LOOK_SECONDS = 2  # asking nsys for its state costs 50 ms of CPU time
_GUARD_SHARE = 0.75  # of the margin; a capture range may take half of it
_CRASH_SECONDS = 3
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_SHELLS = ("sh", "bash", "dash", "zsh")


class Trace(Collector):
    def __init__(
        self, plan: Plan, job: Job, folder: RunFolder, reports: Reports, messenger: Messenger
    ) -> None:
        self.needs_slot = not (plan.options.trace_only or plan.metrics_are_apart)
        self.ranges = 0  # that have been written
        self.nsys_numbers_ranges = False
        self._plan, self._job, self._folder = plan, job, folder
        self._reports, self._messenger = reports, messenger
        self._family = Family()  # all of nsys's processes, and the job's once it is launched
        marks = {MARK: os.urandom(6).hex(), **self._family.environment}
        self._environment = {**plan.nsys.environment, **marks}
        self._session = plan.nsys.session(self._environment, name="")
        self._files, self._guard = TempFiles(plan.nsys.temp_folder), Guard()
        self._importer: Path | None = None
        self._ending: Ending | None = None
        self._killed_because: str | None = None
        self._last_call, self._called_at, self._returned_at = "", 0.0, 0.0  # in Unix time
        self._first_pid: int | None = None
        self._fired_at, self._scan_at = math.inf, 0.0
        self._forks: set[int] = set()
        self._has_killed_job = self._has_foreign_report = False

    def final_ending(self) -> Ending | None:
        if self._job.interrupted or self._job.ended.is_set():
            return Ending.JOB_EXIT
        return Ending.PROFILER_LOST if self.damage() else self._ending

    def may_retry(self) -> bool:
        return self._job.launched

    def damage(self) -> str | None:
        """Why this session can record no more."""
        if self._killed_because or not self._job.launched:
            return self._killed_because
        return self._files.damage() if self._session.has_helper else "nsys's helper has died"

    def crash_by_nsys(self) -> str | None:
        """In words, if the job died as nsys started or stopped."""
        number = exit_codes.signal_of(self._job.exit_code or 0)
        is_near = self._called_at <= self._job.exited_at < self._returned_at + _CRASH_SECONDS
        if number not in _CRASHES or not is_near:
            return None
        crashed = f"the job crashed with {signal.Signals(number).name}"
        return f"{crashed} just after `nsys {self._last_call}`, so nsys is the likely cause"

    def _note_call(self, name: str, at: float) -> None:
        """Called as it begins, and again while it lasts."""
        if name != self._last_call and not self.crash_by_nsys():
            self._last_call, self._called_at = name, at
        self._returned_at = at

    # Between segments.

    def idle(self) -> None:
        if self._job.launched:
            self._session.refresh(_LOOK_SECONDS)
            self._stop_foreign_collection()
            self._look_at_job()
        elif not self._plan.range_end:
            self.launch_unrecorded()

    def launch_unrecorded(self) -> None:
        binary.retry_after_crash(lambda: self._launch(makes_session=True), self._recover)

    def _stop_foreign_collection(self) -> None:
        if self._session.is_active:
            self._messenger.say_once(messages.FOREIGN_START)
            self._has_foreign_report = True
            self._session.stop()

    def _look_at_job(self) -> None:
        """Ever more rarely, since that means reading all of /proc."""
        if (now := time.time()) < self._scan_at:
            return
        self._scan_at = now + min(60, (now - self._job.started_at) / 10)
        members = self._job.members()
        forks = {each.pid for each in members if each.forked and each.name not in _SHELLS}
        if forks & self._forks and not self._plan.traces_forks:  # seen once, it may yet exec
            self._messenger.say_once(messages.FORKED_WORKERS)
        self._forks = forks
        if any(map(is_helper, members)):
            self._messenger.say_once(messages.FOREIGN_SESSION)

    # Starting.

    def start(self, segment: Segment, deadline: float | None, margin: float) -> None:
        stem = self._folder.file(segment.index)
        self._files.raw.clear()
        if self._job.launched:
            self._start_again(stem, deadline, margin)
        else:
            binary.retry_after_crash(lambda: self._start_job(stem, deadline, margin), self._recover)
        self._first_pid = _kernel("ns_last_pid")

    def _start_job(self, stem: Path, deadline: float | None, margin: float) -> None:
        self._renew()
        if refusal := self._call_start(stem, deadline, margin):
            self._kill_helpers()
            raise refusal
        self._launch(makes_session=False)

    def _start_again(self, stem: Path, deadline: float | None, margin: float) -> None:
        session = self._session
        self._note_call("start", time.time())
        refusal = self._call_start(stem, deadline, margin)
        self._note_call("start", time.time())
        if not session.has_helper:
            self._kill_helpers()  # `start` on a session that has ended makes a new, empty one
            raise AgentError("a segment did not start, because nsys's helper has died.")
        if refusal:
            self._order()
            if self._plan.range_end and not deadline:
                self._ending = Ending.PROFILER_LOST
            # A foreign report can be finished between the refusal and this look.
            was_busy, self._has_foreign_report = self._has_foreign_report, False
            session.look()
            self._stop_foreign_collection()
            self._has_foreign_report |= session.is_writing
            raise AgentError("", "again") if was_busy or self._has_foreign_report else refusal
        self._has_foreign_report = False

    def _call_start(self, stem: Path, deadline: float | None, margin: float) -> AgentError | None:
        if self._job.interrupted or time.monotonic() > (deadline or math.inf):
            return AgentError("the slot or the run ended before nsys began.", "again")
        plan, output = self._plan, self._files.writable(stem)
        self._order(stem, deadline and deadline + _GUARD_SHARE * margin)
        flags = plan.range_flags + (plan.metrics_flags if deadline else [])
        words = plan.start_call(output, self._session.name, not self._job.launched, flags)
        started, said = self._session.start(words[1:])
        self._pass_warnings_on(said if started else "")
        return None if started else binary.start_error(said)

    def _launch(self, makes_session: bool) -> None:
        if makes_session:
            self._renew()
        words = self._plan.launch_call(self._session.name, makes_session)
        self._pass_warnings_on(self._job.launch(words, self._environment, makes_session))
        helpers = self._session.helpers()
        self._session.helper = next(iter(helpers), None)
        self._files.locate(self._job.wrapper, helpers)
        self._importer = find_importer(helpers)
        self._messenger.send("launched")

    def _renew(self) -> None:
        """A session that has crashed may keep its name, so each try takes a new one.

        The user's name lets a script's `nsys stop` find the session. An on-demand run does not
        take it, since a script's `nsys start` would then collect without a slot.
        """
        plan = self._plan
        named = plan.session_name and not (self._session.name or plan.options.on_demand)
        self._session = plan.nsys.session(self._environment, plan.session_name if named else None)
        self._order()

    def _recover(self) -> None:
        self._messenger.say_once("nsys crashed before the job began. Starting it again.")
        self._kill_helpers()
        time.sleep(0.25)

    def _order(self, stem: Path | None = None, stop_at: float | None = None) -> None:
        self._guard.order(Order(self._session.name, self._session.setting, stem, stop_at))

    def _pass_warnings_on(self, output: str) -> None:
        for warning in warnings_in(output):
            self._messenger.say_once(warning)

    # Collecting.

    def await_readiness(self) -> None:
        readiness.wait(self._session.helper, self._job.members())

    def collected_bytes(self) -> int:
        return self._files.collected_bytes(self._session.helper)

    def watch(self) -> Ending | None:
        session, plan, end = self._session, self._plan, self._plan.range_end
        awaits_range = plan.duration and self._fired_at == math.inf
        session.refresh(_LOOK_SECONDS if not end else 0.2 if awaits_range else 1)
        self._look_at_job()
        if stopped_at := self._guard.stepped_in_at():
            self._note_call("stop", stopped_at)
            return Ending.SUSPENDED
        if session.state.startswith("Range"):
            self._fired_at = min(self._fired_at, time.monotonic())
        is_last_range = end and end.kind == "stop" and session.is_writing
        if is_last_range or session.state in ("Launched", "Generation"):
            if end and plan.most_ranges:
                return Ending.CAPTURE_RANGE
            self._messenger.say("someone ran `nsys stop`, which ends the recording.")
            return Ending.STOP
        if time.monotonic() >= self._fired_at + (plan.duration or math.inf):
            if not plan.records_to_the_end:
                return Ending.DURATION
            self.kill_job_as_asked()
        return Ending.PID_REUSE if not end and _nears_pid_reuse(self._first_pid) else None

    def should_go_on(self) -> bool:
        return bool(self._plan.range_end) and self._session.look() != "StartRange"

    def kill_job_as_asked(self) -> None:
        """nsys's --kill."""
        if (number := self._plan.kill) and not self._has_killed_job:
            self._has_killed_job = True
            self._messenger.say(f"recording has ended. As asked, the job gets signal {number:d}.")
            self._job.signal(number, whole_group=True)

    # Stopping.

    def stop(self) -> bool:
        session = self._session
        if self._plan.records_to_the_end and self._job.ended.is_set():
            self._job.dismiss_wrapper()
        self._note_call("stop", time.time())
        session.stop()
        session.refresh(0)
        if session.may_collect and not session.is_writing:
            return False
        self._order()
        time.sleep(COUNTERS_CLOSE_SECONDS if self.needs_slot else 0)
        return True

    def is_written(self) -> bool:
        session = self._session
        session.refresh(math.inf if session.is_stopping else 0)
        if session.is_active:  # a range is still being written, or the job has run `nsys start`
            session.stop()
        return bool(self._killed_because) or (session.is_done and not self._job.launch_is_writing())

    def kill(self, because: str) -> None:
        self._killed_because = self._killed_because or f"{because}, so its helper was killed"
        self._kill_helpers()

    def finish(self, outcome: Outcome) -> int:
        plan, segment, stopping = self._plan, outcome.segment, self._session.stopping
        output = stopping.output if stopping else ""
        stem = self._folder.file(segment.index)
        import_again(stem, self._importer, plan.nsys.temp_folder)
        reports, remains = gather(stem, output, self._files.raw)
        damage = None if self._job.wrapper_is_gone else self.damage()
        outcome = outcome._replace(damage=outcome.damage or damage or self.crash_by_nsys())
        metrics = bool(plan.metrics_flags) and not plan.metrics_are_apart
        warning = messages.NO_SLOT_THEN if metrics and not outcome.in_slot else None
        written = Written(outcome, reports, remains, output, metrics and outcome.in_slot, warning)
        if plan.range_end:
            return self._finish_ranges(written)
        size = self._reports.submit(written)
        if self.needs_slot and self._reports.without_metrics >= MAX_WITHOUT_METRICS:
            self.needs_slot = False
            self._messenger.say(messages.TRACE_ONLY_FROM_NOW)
        return size

    def _finish_ranges(self, written: Written) -> int:
        outcome, reports = written.outcome, written.reports
        self.ranges += len(reports)
        self.nsys_numbers_ranges |= any(report.stem.endswith(".1") for report in reports)
        if reports or self._plan.most_ranges != 1 or not outcome.ending.is_about_slots:
            self._ending = outcome.ending
        if not (reports or written.remains or outcome.damage):
            self._folder.drop(outcome.segment)
            outcome.tell_captures({"report": None, "problem": messages.NO_RANGE})
            return 0
        is_whole = outcome.ending in (Ending.JOB_EXIT, Ending.CAPTURE_RANGE, Ending.DURATION)
        return self._reports.submit(written._replace(cut_at=None if is_whole else self._called_at))

    def close(self) -> None:
        self._reports.close()

    def clean_up(self) -> None:
        self._guard.dismiss()
        if self._job.launched:
            self._files.await_writers()
        self._kill_helpers()
        self._session.close()
        self._files.remove()

    def _kill_helpers(self) -> None:
        self._files.expect_from(self._session.helpers())
        self._session.kill()
        if not self._job.launched:  # nsys's launcher would wait for its helper for ever
            self._files.expect_from(self._family.members())
            self._family.kill()


def _nears_pid_reuse(first: int | None) -> bool:
    """nsys writes no report if any thread's id on the machine is used twice while it records.

    Half way round is near, since the ids of processes older than the segment come up sooner.
    """
    last, count = _kernel("ns_last_pid"), _kernel("pid_max")
    return bool(first and last and count and (last - first) % count > count / 2)


def _kernel(name: str) -> int | None:
    try:
        return int(Path("/proc/sys/kernel", name).read_text())
    except OSError:  # a kernel built without checkpoint support, or a sandbox
        return None
