"""An ncu run from the command line's side: slot after slot, and when to stop."""

import math
import shlex
from typing import NamedTuple

from dsw_agent.client.connection import ask
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.exit_codes import AGENT_FAILED, STOPPED
from dsw_agent.host.disk import bytes_under
from dsw_agent.host.permissions import counter_warning
from dsw_agent.profiling import command, failures, run_folder
from dsw_agent.profiling.command import Command
from dsw_agent.profiling.ncu import messages, ranks, refusals, segment
from dsw_agent.profiling.ncu import plan as planning
from dsw_agent.profiling.ncu.log import STREAMS
from dsw_agent.profiling.ncu.pace import SHARE_USED, Pace
from dsw_agent.profiling.ncu.plan import Plan, Range
from dsw_agent.profiling.ncu.segment import Result
from dsw_agent.profiling.on_demand import ended_runs
from dsw_agent.profiling.options import Options
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.text import printable, say


class _End(NamedTuple):
    exit_code: int
    why: str = ""
    more: bool = False  # there are launches left that a new run could record


def profile(found: Command, options: Options) -> int:
    plan = planning.make(found, options)
    if options.dry_run:
        run_folder.check(plan.names)
        _describe(plan)
        return 0
    ranks.claim_or_run_plain(plan)
    run_folder.check(plan.names)
    status = ask({"op": "status"})  # first, so that no earlier run is moved if there is no daemon
    gpus = run_folder.gpu_names(options.gpus, status)
    job, version = plan.line.job, plan.ncu.version()
    rank = command.rank(found.environment, job)
    record = run_folder.new_manifest("ncu", version, job, options.note, gpus, rank)
    folder, exit_code = RunFolder.take(plan.names, record, options.max_disk), None
    ended_runs.remember(ended_runs.name_of(folder.path), folder.path)
    try:
        _empty_log_file(plan)
        say(messages.opening(plan, status))
        if warning := counter_warning():
            say(f"warning: {warning}")
        exit_code, last_words = _Run(plan, folder).complete()
    finally:
        segment.finish_run(folder, exit_code)
    for words in filter(None, last_words):
        say(words)
    return exit_code


def _describe(plan: Plan) -> None:
    say(messages.opening(plan, None))
    print(printable(shlex.join(plan.call(1, plan.wanted))))
    if plan.options.gpus:
        say(f"ncu and the job see only these GPUs: {', '.join(plan.options.gpus.devices)}.")
    if plan.options.relaunch:
        say("each later call has its own --launch-skip and --launch-count, and --kill=yes.")


def _empty_log_file(plan: Plan) -> None:
    """As ncu would. Each slot then adds to it."""
    if plan.echo and plan.echo not in STREAMS:
        try:
            open(plan.echo, "wb").close()
        except OSError as error:
            raise UsageError(
                f"cannot write the --log-file {plan.echo}: {error.strerror}."
            ) from None


class _Run:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._kept = 0  # launches, in all reports
        self._results: list[Result] = []

    def complete(self) -> tuple[int, list[str]]:
        """The exit code, and the last messages."""
        plan = self._plan
        step: Range | _End = plan.wanted
        try:
            while isinstance(step, Range):
                result = segment.record(plan, self._folder, step, self._bytes_left())
                self._results.append(result)
                self._kept += result.segment.launches
                step = self._after(result)
        except (AgentError, KeyboardInterrupt):
            if self._kept:
                say(messages.how_to_continue(plan, self._rest()))
            raise
        more = messages.how_to_continue(plan, self._rest()) if step.more else ""
        if self._kept:
            return step.exit_code, [step.why, more, messages.closing(plan, self._kept)]
        why = step.why or messages.why_empty(plan, self._results[-1])
        return step.exit_code, [more, f"recorded nothing: {why}"]

    def _after(self, result: Result) -> Range | _End:
        if self._past_the_last_launch(result):
            self._plan.log(result.segment.index).unlink(missing_ok=True)
            self._folder.drop(result.segment)
            return _End(0, "the job has no more launches.")
        if self._kept or self._plan.options.relaunch:
            say(messages.kept(self._plan, result))
        if failure := failures.explain(result.summary.errors):
            return _End(result.exit_code or AGENT_FAILED, str(failure))
        if kernel := result.summary.stuck_in:  # a relaunch would hang there again
            own_code = result.segment.ended_by in ("job_exit", "signal")
            why = messages.stuck_in_nccl(self._plan, kernel)
            return _End(result.exit_code if own_code else STOPPED, why)
        if result.segment.ended_by == "signal":
            return _End(result.exit_code, more=self._plan.options.relaunch and self._unfinished())
        return self._relaunch(result) if self._plan.options.relaunch else self._single(result)

    def _past_the_last_launch(self, result: Result) -> bool:
        """The range before ended exactly where the job's launches do."""
        last, summary = result.segment, result.summary
        quiet = not (result.exit_code or summary.errors or summary.profiled or last.report)
        return self._kept > 0 and last.ended_by == "job_exit" and quiet

    def _single(self, result: Result) -> _End:
        if result.segment.ended_by == "job_exit":
            as_asked = result.filled and refusals.kills(self._plan.values)
            return _End(0 if as_asked else result.exit_code)  # that only tells of the kill
        if result.segment.ended_by == "max_disk":
            return _End(STOPPED, self._disk_is_full())
        if result.processes > 1:
            return _End(STOPPED, messages.several_processes(result))
        if result.filled and "filter-mode" not in self._plan.values:
            why = "all requested launches are recorded. `--kill yes` would end the job there."
            return _End(STOPPED, why)
        if result.segment.ended_by == "deadline" and not (self._kept or result.summary.profiled):
            return _End(STOPPED, messages.no_progress(result))  # a relaunch would not help
        return _End(STOPPED, more=True)

    def _relaunch(self, result: Result) -> Range | _End:
        ended_by = result.segment.ended_by
        job_ended = ended_by == "job_exit" and not result.filled
        whole = len(self._results) == 1 and (job_ended or result.filled)
        if result.processes > 1 and not whole:
            return _End(AGENT_FAILED, messages.several_processes(result))
        if not self._unfinished():
            return _End(0)  # ncu's own code only tells that it killed the job
        if job_ended:
            lost = result.summary.profiled > 0 and not result.segment.launches
            exit_code = result.exit_code or (AGENT_FAILED if lost else 0)
            return _End(exit_code, more=exit_code != 0 and self._kept > 0)
        if ended_by == "max_disk":
            return _End(0 if self._kept else STOPPED, self._disk_is_full(), more=True)
        if ended_by not in ("job_exit", "deadline"):
            return _End(STOPPED, more=True)
        return self._next_range(result)

    def _next_range(self, result: Result) -> Range | _End:
        # After a report is lost at the deadline, try once more with a count that ends ncu earlier.
        summary, rest = result.summary, self._rest()
        done = result.segment.launches or summary.profiled
        if not done or [r.segment.launches for r in self._results[-2:]] == [0, 0]:
            return _End(STOPPED, messages.no_progress(result))
        if len(self._results) == self._plan.options.max_segments:
            why = f"--max-segments {len(self._results)} is reached."
            return _End(0 if self._kept else STOPPED, why, more=True)
        limits = [rest.limit, self._launches_that_fit(result)]
        if slot_seconds := result.slot_seconds:
            # A deadline means that the whole slot was used, whatever came before ncu's start.
            cut = result.segment.ended_by == "deadline"
            seconds = slot_seconds if cut else min(summary.seconds, slot_seconds)
            limits.append(Pace(summary.startup_seconds, seconds, done).launches_in(slot_seconds))
        count = min((limit for limit in limits if limit is not None), default=None)
        if count == 0:
            return _End(0 if self._kept else STOPPED, self._disk_is_full(), more=True)
        how_many = messages.launches(count) if count else "the launches"
        say(f"the next slot is for {how_many} from number {rest.skip + 1} on.")
        return Range(rest.skip, count)

    def _rest(self) -> Range:
        skip, limit = self._plan.wanted
        return Range(skip + self._kept, None if limit is None else max(0, limit - self._kept))

    def _unfinished(self) -> bool:
        return self._rest().limit != 0

    def _bytes_left(self) -> int | None:
        left = self._folder.max_bytes - self._folder.size_bytes()
        return max(0, int(left)) if math.isfinite(left) else None

    def _launches_that_fit(self, result: Result) -> int | None:
        if (left := self._bytes_left()) is None or not result.segment.launches:
            return None
        files = self._plan.report(result.segment.index), self._plan.log(result.segment.index)
        size = sum(map(bytes_under, files))
        return int(SHARE_USED * left * result.segment.launches / size)

    def _disk_is_full(self) -> str:
        return f"{self._folder.limit_in_words()} is reached."
