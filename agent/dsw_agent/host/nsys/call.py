"""Runs one nsys command."""

import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any

PATIENCE_SECONDS = 60  # for a call that should take a moment

_SHIELDED_FROM = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def one_line(output: str) -> str:
    """nsys's words without its usage hint, to go at the end of a sentence."""
    return " ".join(output.partition("usage: nsys")[0].split()).rstrip(".")


def warnings_in(output: str) -> list[str]:
    lines = (line for line in output.splitlines() if line.lower().startswith("warning"))
    # `start` cannot know that `launch` was given --trace=nvtx.
    return [f"nsys: {line}" for line in lines if "NVTX tracing is required" not in line]


class Call:
    """A running nsys command. `options` are those of `subprocess.Popen`.

    A scheduler may signal every process at once, which would kill nsys's helper and the open
    report with it. So a call runs with those signals blocked, and hands that on to the helper.
    """

    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        shielded: bool = True,
        **options: Any,
    ) -> None:
        import subprocess  # here, since it would slow the start of every `run`

        self._output = ""
        self._file: int | None = os.memfd_create("nsys")  # unlike a pipe, it never blocks nsys
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._file, "stderr": self._file}
        options = streams | options
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SHIELDED_FROM if shielded else ())
        try:
            self._process = subprocess.Popen(words, env=environment, **options)
        except OSError:
            os.close(self._file)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def output(self) -> str:
        if self._file is not None:
            printed = os.pread(self._file, os.fstat(self._file).st_size, 0)
            self._output = printed.decode(errors="replace")
        return self._output

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    def is_running(self) -> bool:
        if self._process.poll() is not None and self._file is not None:
            self._output = self.output
            os.close(self._file)
            self._file = None
        return self._file is not None

    def result(self, patience: float | None) -> tuple[bool, str]:
        """Whether it succeeded in time, and what it printed."""
        until = time.monotonic() + (math.inf if patience is None else patience)
        while self.is_running() and time.monotonic() < until:
            time.sleep(0.005)  # `Popen.wait` would add up to 50 ms to each call in a slot
        self.kill()
        return self.succeeded, self.output

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.is_running()
