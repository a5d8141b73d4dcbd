"""One py-spy, which records one process at one rate. It only reads that process's memory.

Its output and its log are kept in memory, so that nothing unreduced reaches a disk.
"""

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec

from dsw_agent.attach import children

DENIED = "denied"
NOT_INSTALLED = "No Python stacks: py-spy is not installed. Run `pip install py-spy`."

# A trace's zero is not in the trace. It lies 0.1 ms after the first line that this setting logs.
# The warnings are the samples that failed, which would otherwise look like a stall.
_ENVIRONMENT = {"RUST_LOG": "warn,py_spy::config=info"}
_LOG_TIME = rb"^\[([0-9T:-]{19}\.[0-9]{6})[0-9]*Z "
_FIRST = rb"INFO +py_spy::config"
_BACKSTOP_SECONDS = 300
_SILENT_SAMPLES = 12  # a pause of this many mean periods is no chance


class Recording(NamedTuple):
    pid: int
    rate: int
    zero: float
    ended: float
    trace: bytes  # in Chrome's format
    failures: list[float]  # the times of samples that could not be read
    blind: list[tuple[float, float]]  # when py-spy itself did not run


class _LiveThread(msgspec.Struct):
    thread_id: int


def find_program() -> str | None:
    """Our own copy first, since `dsw-agent` is often run without its folder on PATH."""
    folders = [sysconfig.get_path("scripts"), os.path.dirname(os.path.abspath(sys.argv[0]))]
    return shutil.which("py-spy", path=os.pathsep.join([*folders, *os.get_exec_path()]))


def live_threads(program: str, pid: int) -> set[int] | None:
    """py-spy's ids of the threads that the process has now. None if it cannot tell."""
    child = children.start(
        [program, "dump", "--nonblocking", "--json", f"--pid={pid}"], {}, stdout=subprocess.PIPE
    )
    try:
        threads = msgspec.json.decode(child.communicate(timeout=2)[0], type=list[_LiveThread])
    except (subprocess.TimeoutExpired, msgspec.DecodeError):
        child.kill()
        child.communicate()
        return None
    return {thread.thread_id for thread in threads}


class Spy:
    def __init__(self, program: str, pid: int, rate: int) -> None:
        self.pid, self.rate = pid, rate
        self._trace, self._log = os.memfd_create("trace"), os.memfd_create("log")
        command = [
            *(program, "record", "--nonblocking", "--idle", "--threads", "--full-filenames"),
            *(f"--pid={pid}", f"--rate={rate}", f"--duration={_BACKSTOP_SECONDS}"),
            *("--format=chrometrace", f"--output=/proc/self/fd/{self._trace}"),
        ]
        self._child = children.start(command, _ENVIRONMENT, self._log, self._log, [self._trace])
        self._first: tuple[float, float] | None = None  # a time, and its CPU seconds by then
        self._last = (0.0, 0.0)
        self._blind: list[tuple[float, float]] = []
        self._stopped_at = math.inf

    @property
    def is_sampling(self) -> bool:
        return self._first is not None

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    @property
    def seconds_per_sample(self) -> float | None:
        """Of CPU time, once there have been enough samples to tell."""
        if not self._first or (samples := (self._last[0] - self._first[0]) * self.rate) < 10:
            return None
        return (self._last[1] - self._first[1]) / samples

    def poll(self) -> None:
        """Note its CPU time. That stands still while it is starved, suspended or stuck."""
        if self.has_ended or not (self._first or b"Sampling process" in _read(self._log)):
            return
        now = (time.time(), time.clock_gettime(~self._child.pid << 3 | 2))  # its CPU-time clock
        self._first = self._first or now
        if now[1] > self._last[1]:
            self._note_silence(now[0])
            self._last = now

    def stop(self) -> None:
        """It writes its trace and ends at its next sample."""
        self.poll()
        self._stopped_at = min(self._stopped_at, time.time())
        self._child.send_signal(signal.SIGINT if self._first else signal.SIGKILL)

    def close(self) -> Recording | str | None:
        """What it recorded, or why it could not begin, or None if it had no time for either."""
        exit_code = self._child.poll()
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck on the job's memory
            self._child.wait(1)
        log, trace = _read(self._log), _read(self._trace)
        os.close(self._log)
        os.close(self._trace)
        if exit_code is None or exit_code < 0:
            return None
        if exit_code or not (first_line := re.search(_LOG_TIME + _FIRST, log, re.MULTILINE)):
            return problem_in(log.decode(errors="replace"))
        ended = min(self._stopped_at, time.time())
        self._note_silence(ended)
        failures = re.findall(_LOG_TIME + rb"WARN.*Failed to get stack", log, re.MULTILINE)
        zero, times = _unix_time(first_line[1]), list(map(_unix_time, failures))
        return Recording(self.pid, self.rate, zero, ended, trace, times, self._blind)

    def _note_silence(self, now: float) -> None:
        if self._last[0] and now - self._last[0] > max(1.5, _SILENT_SAMPLES / self.rate):
            self._blind.append((self._last[0], now))


def problem_in(text: str) -> str:
    """Why py-spy failed, from its output."""
    if re.search("permission denied|operation not permitted", text, re.IGNORECASE):
        return DENIED
    errors = re.findall(r"^Error: (.{1,200})", text, re.MULTILINE)
    return f"py-spy says: {errors[0].rstrip('.')}" if errors else "py-spy failed"


def _read(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def _unix_time(text: bytes) -> float:
    return datetime.fromisoformat(text.decode()).replace(tzinfo=timezone.utc).timestamp()
