"""Inside a slot: whether the counters are free, and whether nsys records GPU metrics with them."""

import os
import time
from collections.abc import Iterator, Sequence

from dsw_agent.client.slot import Slot
from dsw_agent.doctor import attach
from dsw_agent.doctor.commands import Commands
from dsw_agent.doctor.finding import REPORT_IT, Check, Finding
from dsw_agent.doctor.trial import Trial
from dsw_agent.profiling.failures import Failure, explain
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.units import format_duration

_COUNTERS, _NSYS, _GPUS = Check("live_counters"), Check("live_nsys"), Check("live_gpus")

_GRACE_SECONDS = 5
_SLOT_ENDED = "The slot ended before this check was done."
# Each of two jobs waits until the other has started, so their collections overlap.
_MEET = 'touch "$1"; until [ -e "$2" ]; do sleep 0.1; done; sleep 0.3'


def check(
    commands: Commands, slot: Slot, nsys_works: bool, gpu_uuids: Sequence[str]
) -> Iterator[Finding]:
    if nsys_works:
        yield from _Checks(commands, slot).run(gpu_uuids)
    else:
        yield _COUNTERS.skipped("This check needs a working nsys.")


class _Checks:
    def __init__(self, commands: Commands, slot: Slot) -> None:
        self._commands, self._slot = commands, slot
        self._flag = f"--{Nsys.find('nsys', commands.environment).gpu_metrics_flag}"
        # The versions with the older spelling list a busy GPU like a free one.
        self._shows_busy = self._flag.endswith("s")

    def run(self, gpu_uuids: Sequence[str]) -> Iterator[Finding]:
        failure, seconds = self._wait_until_free()
        if failure:
            yield _COUNTERS.fault(
                f"The counters cannot be used in a slot: {failure.cause}.", f"{failure.remedy}."
            )
            yield _NSYS.skipped("This check needs free counters.")
            return
        recorded = self._record()
        if recorded.status == "ok" or self._shows_busy:
            within = f" within {format_duration(seconds)}" if self._shows_busy else ""
            yield _COUNTERS.ok(f"The counters were free{within} after the slot began.")
        else:
            yield _COUNTERS.skipped("This version of nsys can tell only by recording.")
        yield recorded
        if recorded.status == "ok" and not self._slot.should_stop:
            yield attach.check_live(self._commands)
        if recorded.status == "ok" and len(gpu_uuids) > 1:
            yield self._record_two(gpu_uuids[:2])

    def _record(self) -> Finding:
        if self._slot.should_stop:
            return _NSYS.skipped(_SLOT_ENDED)
        trial = Trial(self._commands, nsys_flags=[f"{self._flag}=all"])
        while trial.is_running() and not trial.has_collected():
            time.sleep(0.02)
        failure, seconds = self._wait_until_free()
        problem = trial.finish()
        if (problem or failure) and self._slot.should_stop:
            return _NSYS.skipped(_SLOT_ENDED)
        if problem:
            return _NSYS.fault(f"nsys could not record GPU metrics: {problem}.", REPORT_IT)
        if failure:
            return _NSYS.fault(
                f"{format_duration(seconds)} after nsys stopped collecting, {failure.cause}.",
                f"Use `dsw-agent run`, which waits for nsys to exit. {REPORT_IT}",
            )
        freed = f", and the counters were free within {format_duration(seconds)} after that"
        return _NSYS.ok(f"nsys recorded GPU metrics{freed if self._shows_busy else ''}.")

    def _record_two(self, uuids: Sequence[str]) -> Finding:
        if self._slot.should_stop:
            return _GPUS.skipped(_SLOT_ENDED)
        marks = [os.path.join(self._commands.folder, uuid) for uuid in uuids]
        jobs = (["sh", "-c", _MEET, "sh", *order] for order in (marks, marks[::-1]))
        trials = [
            Trial(self._commands, [f"--gpus={uuid}"], [f"{self._flag}=all"], job)
            for uuid, job in zip(uuids, jobs, strict=True)
        ]
        while all(trial.is_running() for trial in trials):
            time.sleep(0.02)
        for mark in marks:  # if one failed to start, the other must not wait for it
            open(mark, "w").close()
        problems = [problem for trial in trials if (problem := trial.finish())]
        if not problems:
            return _GPUS.ok("nsys recorded GPU metrics on two GPUs at once, so `--gpus` works.")
        if self._slot.should_stop:
            return _GPUS.skipped(_SLOT_ENDED)
        return _GPUS.warning(
            f"nsys could not record GPU metrics on two GPUs at once: {problems[0]}.",
            f"Do not use `--gpus` on this instance. {REPORT_IT}",
        )

    def _wait_until_free(self) -> tuple[Failure | None, float]:
        """Why the counters cannot be used, and how long it took to tell."""
        began = time.monotonic()
        while True:
            failure = explain(self._commands.run("nsys", "profile", f"{self._flag}=help").output)
            seconds = time.monotonic() - began
            busy = failure and failure.kind == "busy"
            if not busy or seconds > _GRACE_SECONDS or self._slot.should_stop:
                return failure, seconds
            time.sleep(0.2)
