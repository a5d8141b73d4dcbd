"""GPU metrics from an nsys that has no job. They cover the whole GPU, whoever uses it.

Its stand-in for a job is a `cat` that reads a pipe from this process. So collection ends when this
process closes the pipe or dies, and through `timeout` when the slot ends, even if it is frozen.

Even so, its report holds the environment of every process that nsys may read. So a *stripped*
segment keeps only the tables about the GPUs, and the report never leaves a private TMPDIR.
"""

import math
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dsw_agent.errors import AgentError
from dsw_agent.host.disk import bytes_under
from dsw_agent.host.nsys.call import PATIENCE_SECONDS, Call
from dsw_agent.host.nsys.session import COUNTERS_CLOSE_SECONDS, Session, find_importer
from dsw_agent.host.processes import Family
from dsw_agent.profiling.manifest import Segment, segment_stem
from dsw_agent.profiling.nsys import binary
from dsw_agent.profiling.nsys.binary import Nsys
from dsw_agent.profiling.nsys.gathering import gather, import_again
from dsw_agent.profiling.nsys.inspection import strip
from dsw_agent.profiling.nsys.reports import MAX_WITHOUT_METRICS, Reports, Written
from dsw_agent.profiling.recording.collector import Collector, Outcome
from dsw_agent.profiling.recording.ending import Ending
from dsw_agent.profiling.recording.limits import Limits
from dsw_agent.profiling.recording.loop import Loop
from dsw_agent.profiling.recording.messenger import Messenger
from dsw_agent.profiling.recording.schedule import Schedule
from dsw_agent.profiling.recording.slots import Slots
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Request

NO_TRACE = ("--trace=none", "--sample=none", "--cpuctxsw=none")

# It gets only the variables that decide which driver and GPUs it finds.
_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
# If this process is killed, the private TMPDIR goes once nsys has ended too and the pipe closes.
_SWEEP = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"'
_ECHO = "dsw-agent: collecting\n"


def metrics_loop(
    nsys: Nsys,
    flags: list[str],
    schedule: Schedule,
    request: Request,
    folder: RunFolder,
    messenger: Messenger,
    then: Callable[[Segment, Path], None] | None = None,
    share: float = 1,
    stripped: bool = False,
) -> Loop:
    """`then` is as for `Reports`, and `share` as for `Limits`."""
    collector = _Metrics(nsys, flags, folder, Reports(nsys, folder, messenger, then), stripped)
    limits = Limits(folder, nsys.temp_folder, share=share)
    return Loop(collector, schedule, Slots(request), limits, folder, messenger)


class _Metrics(Collector):
    """Each segment is one `nsys profile`."""

    _temp: Path
    _session: Session
    _call: Call
    _sweeper: Call
    _in_use: int

    def __init__(
        self, nsys: Nsys, flags: list[str], folder: RunFolder, reports: Reports, stripped: bool
    ) -> None:
        self._stripped = stripped
        self._nsys, self._flags, self._folder, self._reports = nsys, flags, folder, reports
        self._family = Family()
        self._importer: Path | None = None
        self._pipe: int | None = None
        self._failures = 0  # in a row
        self._damage: str | None = None
        self._timeout_at = math.inf

    def final_ending(self) -> Ending | None:
        misses = self._failures + self._reports.without_metrics
        return Ending.PROFILER_LOST if misses >= MAX_WITHOUT_METRICS else None

    def start(self, segment: Segment, deadline: float | None, margin: float) -> None:
        segment.metrics_only, self._damage = True, None
        try:
            binary.retry_after_crash(lambda: self._start(segment, deadline or math.inf))
        except AgentError as error:
            self._failures += error.code not in ("busy", "again")
            raise

    def collected_bytes(self) -> int:
        return bytes_under(self._temp)

    def watch(self) -> Ending | None:
        if self._call.is_running() or time.monotonic() >= self._timeout_at:
            return None
        return Ending.PROFILER_LOST

    def stop(self) -> bool:
        self._close_pipe()
        self._session.refresh(0.02)
        if self._session.may_collect and (self._call.is_running() or self._session.helpers()):
            return False
        time.sleep(COUNTERS_CLOSE_SECONDS)
        return True

    def is_written(self) -> bool:
        return not self._call.is_running()

    def kill(self, because: str) -> None:
        self._damage = self._damage or f"{because}, so it was killed"
        self._session.kill()
        self._call.kill()

    def finish(self, outcome: Outcome) -> int:
        output = self._call.output.replace(_ECHO, "")
        stem = self._folder.file(outcome.segment.index)
        written = self._temp / stem.name if self._stripped else stem
        import_again(written, self._importer, self._nsys.temp_folder)
        reports, remains = gather(written, output, ())
        if self._stripped:
            try:
                target = stem.with_suffix(".sqlite")
                reports, remains = [strip(self._nsys, r, target, self._folder) for r in reports], []
            except (AgentError, OSError, sqlite3.Error) as error:
                reports, remains, self._damage = [], [], f"its metrics were not exported: {error}"
        self._clean_up(keep=any(self._temp in path.parents for path in remains))
        self._failures = 0 if reports else self._failures + 1
        outcome = outcome._replace(damage=outcome.damage or self._damage)
        return self._reports.submit(Written(outcome, reports, remains, output, wants_metrics=True))

    def close(self) -> None:
        self._reports.close()

    def _start(self, segment: Segment, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) < 0.1:
            raise AgentError("the slot ended before nsys began to collect.", "again")
        nsys, self._timeout_at = self._nsys, deadline
        try:
            # Another version of nsys would delete a live session's files in a shared TMPDIR.
            self._temp = Path(tempfile.mkdtemp(prefix="dsw-agent-", dir=nsys.temp_folder))
            (link := self._temp / "run").symlink_to(self._folder.path)  # nsys hangs on odd paths
        except OSError as error:
            raise AgentError(f"cannot write to {nsys.temp_folder}: {error.strerror}.") from None
        environment = {key: value for key, value in nsys.environment.items() if key in _VARIABLES}
        environment |= {"TMPDIR": str(self._temp), **self._family.environment}
        self._session = nsys.session(environment)
        folder = self._temp if self._stripped else link
        output = binary.output_flag(folder / segment_stem(segment.index))
        reader, self._pipe = os.pipe()
        os.write(self._pipe, _ECHO.encode())
        flags = [*NO_TRACE, *self._flags, f"--session-new={self._session.name}", output]
        cat = ["timeout", "--foreground", "--signal=KILL", f"{seconds:.2f}", "cat"]
        words = [nsys.path, "profile", *flags, *cat]
        closed, self._in_use = os.pipe()
        sweep = ["/bin/sh", "-c", _SWEEP, str(self._temp)]
        self._sweeper = Call(sweep, environment, stdin=closed, start_new_session=True)
        apart = {"cwd": self._temp, "start_new_session": True, "pass_fds": [self._in_use]}
        self._call = Call(words, environment, True, stdin=reader, **apart)
        os.close(reader)
        os.close(closed)
        until = min(deadline, time.monotonic() + PATIENCE_SECONDS)
        while _ECHO not in self._call.output:
            if not (is_running := self._call.is_running()) or time.monotonic() > until:
                self._clean_up(keep=False)
                if is_running:
                    raise AgentError("a segment did not start: nsys did not begin in time.")
                raise binary.start_error(self._call.output)
            time.sleep(0.01)
        self._importer = self._importer or find_importer(self._session.helpers())

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None

    def _clean_up(self, keep: bool) -> None:
        self._close_pipe()
        self._call.kill()
        self._session.close()
        self._sweeper.kill()
        self._family.kill()  # its launcher would stay, or write into the folder again
        os.close(self._in_use)
        if not keep:
            shutil.rmtree(self._temp, ignore_errors=True)
