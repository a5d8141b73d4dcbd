"""Runs commands for the checks, and keeps their output for the transcript."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator

from dsw_agent.host import environment
from dsw_agent.host.amperf import Call
from dsw_agent.host.processes import Family

_TIMEOUT_SECONDS = 30


class Commands:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.calls: list[Call] = []
        self._family = Family()

    @property
    def environment(self) -> dict[str, str]:
        # In the user's TMPDIR, another version of nsys would delete a live session's files.
        return environment.original() | self._family.environment | {"TMPDIR": self.folder}

    def spawn(self, *command: str, timeout_seconds: float = _TIMEOUT_SECONDS) -> "Started":
        return Started(list(command), self, timeout_seconds)

    def run(self, *command: str) -> Call:
        return self.spawn(*command).finish()

    def end_all(self) -> None:
        self._family.kill()


class Started:
    def __init__(self, command: list[str], commands: Commands, timeout_seconds: float) -> None:
        self._command, self._log = command, commands.calls
        self._started, self._began = time.time(), time.monotonic()
        self._give_up_at = self._began + timeout_seconds
        # Through `env`, so that a program that cannot be run is a call that failed like any other.
        self._process = subprocess.Popen(
            ["/usr/bin/env", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # not a file, since the disk may be full
            stderr=subprocess.STDOUT,
            env=commands.environment,
            cwd=commands.folder,  # `python -m` imports from the working folder
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    def kill(self) -> None:
        """For a process whose output says nothing."""
        self._process.kill()
        self._process.communicate()

    def is_running(self) -> bool:
        """False after the timeout too."""
        return self._process.poll() is None and time.monotonic() < self._give_up_at

    def finish(self) -> Call:
        """It waits for the process and not for the pipe, which nsys's helper may hold open."""
        assert self._process.stdout
        output = b""
        with self._process.stdout as pipe:
            os.set_blocking(pipe.fileno(), False)
            while self.is_running():
                output += pipe.read() or b""
                time.sleep(0.005)
            if (exit_code := self._process.poll()) is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            output += pipe.read() or b""
        seconds, text = time.monotonic() - self._began, output.decode(errors="replace")
        self._log.append(Call(self._command, self._started, seconds, exit_code, text))
        return self._log[-1]


@contextlib.contextmanager
def in_own_folder() -> Iterator[Commands]:
    folder = tempfile.mkdtemp(prefix="dsw-agent-doctor-")
    commands = Commands(folder)
    try:
        yield commands
    finally:
        commands.end_all()
        shutil.rmtree(folder, ignore_errors=True)


def summary(call: Call) -> str:
    """A failed call's output, short enough for one line."""
    if call.exit_code is None:
        return f"no answer within {call.seconds:.0f}s"
    return " ".join(call.output.split())[:300].rstrip(".") or f"exit {call.exit_code}"
