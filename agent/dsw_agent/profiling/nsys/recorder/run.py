"""A run from its first slot to its last message, and what reaches it from outside meanwhile."""

import functools
import math
import signal
import socket
import threading
import traceback

from dsw_agent import exit_codes, protocol
from dsw_agent.client.connection import Channel
from dsw_agent.errors import AgentError
from dsw_agent.profiling.manifest import Segment
from dsw_agent.profiling.nsys import job_output, messages
from dsw_agent.profiling.nsys.binary import export_ending
from dsw_agent.profiling.nsys.handover import Handover, Link
from dsw_agent.profiling.nsys.metrics import metrics_loop
from dsw_agent.profiling.nsys.recorder import exports
from dsw_agent.profiling.nsys.recorder.job import Job
from dsw_agent.profiling.nsys.recorder.trace import Trace
from dsw_agent.profiling.nsys.reports import Reports
from dsw_agent.profiling.on_demand import server
from dsw_agent.profiling.on_demand.request import Asked
from dsw_agent.profiling.recording.captures import Capture
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.limits import Limits
from dsw_agent.profiling.recording.loop import Loop
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.recording.slots import Slots
from dsw_agent.protocol import Message
from dsw_agent.text import write_stderr

_JOB_EXIT_SECONDS = 15  # for `stop --job`
_METRICS_SHARE = 0.5  # of the space, so that the ranges are never short of it


class Run:
    def __init__(self, handover: Handover) -> None:
        self._handover, self._link = handover, Link(socket.socket(fileno=handover.link))
        plan, folder = self._plan, self._folder = handover.plan, handover.folder
        messenger = Messenger(self._link.send)
        self.say = folder.warn = messenger.say
        self._is_attached = True  # to a command line
        self._settled = threading.Event()  # all reports are checked
        self._failure: str | None = None  # what ended the recording before its time
        self._lost: str | None = None  # says that later capture ranges are missing
        self._job = Job(handover)
        write_seconds = math.inf if plan.range_end else plan.rules.cooldown
        limits = self._limits = Limits(folder, plan.nsys.temp_folder, write_seconds)
        then = functools.partial(exports.make, plan, folder, limits, handover.output.stdout)
        reports = Reports(plan.nsys, folder, messenger, then)
        self._trace = Trace(plan, self._job, folder, reports, messenger)
        self._loop = Loop(
            self._trace, plan.schedule, Slots(plan.request), limits, folder, messenger
        )
        self._metrics: Loop | None = None
        if plan.metrics_are_apart:
            asked = plan.metrics_flags, plan.metrics_schedule, plan.request
            self._metrics = metrics_loop(plan.nsys, *asked, folder, messenger, None, _METRICS_SHARE)

    def complete(self) -> int:
        """Returns the exit code of `profile`."""
        try:
            try:
                self._conclude(self._record())
            except Exception as error:  # the job must still be waited for
                self._failure = _in_words(error)
                self.say(self._failure)
            return self._wait_for_job() if self._job.launched else self._give_up()
        finally:
            self._trace.clean_up()
            self._settled.set()

    def _record(self) -> Ending:
        if self._plan.range_end and (shortage := self._limits.shortage()):
            self._loop.stop(Ending.DISK_SPACE)
            self._loop.run()
            self._trace.launch_unrecorded()
            raise AgentError(f"no capture range will be recorded: {shortage}")
        if not (metrics := self._metrics):
            return self._loop.run()
        (thread := threading.Thread(target=self._record_metrics, args=(metrics,))).start()
        try:
            while not (metrics.begun.wait(0.1) or self._job.interrupted or self._loop.ending):
                pass
            if metrics.ending is Ending.CANCELLED:
                self._loop.stop(Ending.CANCELLED)
            return self._loop.run()
        finally:
            metrics.stop(self._loop.ending or Ending.ERROR)
            thread.join()

    def _record_metrics(self, metrics: Loop) -> None:
        """Whatever happens here, the trace goes on."""
        try:
            why = metrics.run().words
        except Exception as error:
            why = _in_words(error).rstrip(".")
        if not self._loop.ending:
            self.say(f"no more GPU metrics are taken: {why}.\nCapture ranges are still recorded.")

    def _conclude(self, ending: Ending) -> None:
        job, plan, trace = self._job, self._plan, self._trace
        if ending is Ending.JOB_EXIT or (ending is Ending.CANCELLED and not job.launched):
            return
        if not job.launched:
            trace.launch_unrecorded()  # `stop` came while the first slot was awaited
        end = plan.range_end
        if end and trace.ranges < (plan.most_ranges or math.inf) and ending is not Ending.DURATION:
            self._lost = f"later capture ranges are not recorded, because {ending.words}"
            self.say(f"{self._lost}.")
        if ending is Ending.PROFILER_LOST:
            why = trace.damage() or "nsys could not be armed again"
            raise AgentError(f"recording has ended, and the job continues: {why}.")
        has_all_ranges = end and end.ends_job and trace.ranges >= (end.limit or math.inf)
        would_be_killed = bool(ending is Ending.DURATION or has_all_ranges)
        if would_be_killed and plan.kill:
            trace.kill_job_as_asked()
        elif ending is not Ending.STOP and not job.ended.is_set():
            kill_would_help = would_be_killed and not plan.kill_is_given
            self.say(messages.job_continues(self._handover.name, kill_would_help))

    def _give_up(self) -> int:
        """The job never started."""
        exit_code = exit_codes.AGENT_FAILED
        if self._job.interrupted:
            exit_code = exit_codes.for_signal(self._job.interrupted)
        elif self._loop.ending is Ending.CANCELLED:
            exit_code = exit_codes.STOPPED
        if self._job.interrupted or self._is_attached:
            self._folder.discard()
        else:
            self._folder.finish("failed", exit_code)  # only the log can tell why
        return exit_code

    def _wait_for_job(self) -> int:
        job, folder, trace = self._job, self._folder, self._trace
        self._publish()
        self._settled.set()
        while not job.ended.wait(0.2):
            trace.idle()
        exit_code = job.finish()
        state = "failed" if self._failure else "finished"
        folder.finish(state, exit_code, (job.started_at, job.ended_at))
        if self._plan.options.kernel and not folder.manifest.segments:
            folder.discard()  # most kernels record nothing, and each restart is a run
            return exit_code
        for text in messages.closing(self._plan, folder.path, folder.manifest, self._why_nothing()):
            self.say(text)
        if self._lost and trace.ranges:
            self.say(f"warning: {self._lost}.")
        if crash := trace.crash_by_nsys():
            self.say(f"{crash}.\n{messages.AFTER_A_CRASH}")
        return exit_code

    def _publish(self) -> None:
        """One of several segments would pass a part off as the whole."""
        segments = [each for each in self._folder.manifest.segments if not each.metrics_only]
        parts = [each for each in segments if each.status != "empty"] or segments[:1]
        named: dict[str, Segment | None] = {"": parts[0] if len(parts) == 1 else None}
        if self._trace.nsys_numbers_ranges:
            ranges = (each for each in segments if each.ended_by)  # not a start that failed
            named = {f".{number}": each for number, each in enumerate(ranges, 1)}
        self._folder.publish(named, [".nsys-rep", *map(export_ending, self._plan.exports)])

    def _why_nothing(self) -> str:
        loop = self._loop
        if self._failure or loop.ending is Ending.CANCELLED:
            return self._failure or loop.obstacle or ""
        if self._plan.range_end:
            return messages.NO_RANGE
        if loop.obstacle or self._plan.options.on_demand:
            return loop.obstacle or "no capture was made"
        ended = "recording" if loop.ending is Ending.STOP else "job"
        return f"the {ended} ended before the first segment"

    # From outside, on other threads.

    def take_signal(self, number: int) -> None:
        """A scheduler that signals every process reaches the job through the command line too."""
        if not self._is_attached:
            self._job.signal(number)

    def follow_command_line(self) -> None:
        options, detached = self._plan.options, False
        while message := self._link.receive():
            if message["event"] == "signal":
                self._job.signal(message["number"])
            else:
                detached = True
        self._is_attached = False
        if options.kernel or not (detached or self._job.launched):
            # Jupyter believes the kernel dead, and a job that has not begun is no longer wanted.
            self._job.signal(signal.SIGKILL)
        elif not options.detach:
            self.say("the command line has exited. The job and its recording continue.")

    def keep_a_relay(self) -> None:
        text = "the relay was killed, so the job's output now goes to run.log."
        job_output.replace_dead_relays(self._handover.output, 2, lambda: self.say(text))

    def serve(self) -> None:
        server.serve(socket.socket(fileno=self._handover.listener), self._answer)

    def _answer(self, request: Message, channel: Channel) -> Message | None:
        if request.get("op") == "stop":
            return self._stop(request["job"])
        if request.get("op") != "capture":
            return self._status()
        if not self._plan.options.on_demand:
            why = (
                f"run {self._handover.name} records by itself. Captures need `profile --on-demand`."
            )
            return protocol.error("refused", why)
        asked = Asked(**{key: request[key] for key in Asked._fields if key in request})
        (self._metrics or self._loop).captures.add(Capture(channel, asked))
        return None

    def _stop(self, job_too: bool) -> Message:
        if not self._plan.records_to_the_end:
            # First, since a job that dies takes the events that it has not handed over with it.
            self.say("someone ran `dsw-agent stop`, which ends the recording.")
            if job_too and not self._job.launched:
                self._job.signal(signal.SIGINT)
            self._loop.stop()
            self._settled.wait()
        elif not job_too:
            why = "with --capture-range-end=none, nsys records until the job ends. Add --job."
            return protocol.error("refused", why)
        if job_too and self._job.launched:
            self._job.signal(signal.SIGINT)
            if not self._job.ended.wait(_JOB_EXIT_SECONDS):
                text = messages.job_lives_on(self._job.wrapper, _JOB_EXIT_SECONDS)
                return protocol.error("failed", text)
            self._settled.wait()
        return self._status()

    def _status(self) -> Message:
        on_demand = self._plan.options.on_demand
        return server.status(self._handover.name, self._folder, self._loop.phase, on_demand)


def _in_words(error: Exception) -> str:
    if isinstance(error, AgentError):
        return str(error)
    write_stderr(traceback.format_exc())
    return f"recording failed: {error!r}"
