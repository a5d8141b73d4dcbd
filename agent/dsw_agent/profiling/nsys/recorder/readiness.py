"""Waits until the job really records. `nsys start` returns before that, and nsys gives no sign.

So its threads, in its helper and in the job, are watched until each has gone back to sleep.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator

import psutil

from dsw_agent.host.processes import Process

_INJECTED = ("[NSys", "CommsProcesso")  # in the names of the threads that nsys adds to a job
_AT_REST = (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
_PATIENCE_SECONDS = 3


def wait(helper: Process | None, job: Iterable[Process]) -> None:
    threads = [*_threads(helper.pid, ("",))] if helper else []
    threads += [thread for member in job for thread in _threads(member.pid, _INJECTED)]
    until = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads * 2:  # one may wake another that was passed already
        with contextlib.suppress(psutil.Error):
            while thread.status() not in _AT_REST and time.monotonic() < until:
                time.sleep(0.002)


def _threads(pid: int, marks: tuple[str, ...]) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        for entry in psutil.Process(pid).threads():
            with contextlib.suppress(psutil.Error):
                name = (thread := psutil.Process(entry.id)).name()
                if any(mark in name for mark in marks):
                    yield thread
