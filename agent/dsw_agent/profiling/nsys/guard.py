"""The guard: it stops nsys, which has no timer, if the recorder is dead, suspended or late."""

import contextlib
import math
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from dsw_agent.client.connection import readable
from dsw_agent.host import processes
from dsw_agent.host.nsys.call import Call
from dsw_agent.host.nsys.session import Session
from dsw_agent.host.processes import Setting

_SUSPENDED_SECONDS = 1
_PATIENCE_SECONDS = 30  # for `nsys stop` in a slot
_LATE_START_SECONDS = 5  # an `nsys start` that was under way may still make the session


class Order(NamedTuple):
    name: str
    setting: Setting
    stem: Path | None = None  # of the open segment's files
    stop_at: float | None = None  # on the monotonic clock; None without a slot


class Guard:
    """The recorder's end."""

    def __init__(self) -> None:
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            words = [sys.executable, "-m", __name__]
            streams = {"stdin": theirs, "stdout": subprocess.DEVNULL, "stderr": 2}
            self._call = Call(words, os.environ, True, cwd="/", start_new_session=True, **streams)

    def order(self, order: Order) -> None:
        self.stepped_in_at()
        with contextlib.suppress(OSError):
            self._link.send(pickle.dumps(order), socket.MSG_DONTWAIT)

    def stepped_in_at(self) -> float | None:
        """The Unix time at which it stopped nsys, if it has since this was last asked."""
        with contextlib.suppress(OSError, ValueError):
            return float(self._link.recv(64, socket.MSG_DONTWAIT))
        return None

    def dismiss(self) -> None:
        self._call.kill()


def _watch(link: socket.socket) -> None:
    recorder, awake_at = os.getppid(), time.monotonic()
    order = None
    while True:
        if readable([link.fileno()], time.monotonic() + 0.25):
            if not (data := _receive(link)):
                break
            order = pickle.loads(data)
        elif order and order.stem:
            now = time.monotonic()
            awake_at = awake_at if processes.is_suspended(recorder) else now
            if now >= min(awake_at + _SUSPENDED_SECONDS, order.stop_at or math.inf):
                with contextlib.suppress(OSError):
                    link.send(b"%f" % time.time())
                _keep_stopped(order, [link.fileno()])
                order = order._replace(stem=None)
    if order:
        _keep_stopped(order, [])


def _receive(link: socket.socket) -> bytes:
    with contextlib.suppress(ConnectionResetError):  # it died before it had read our answer
        return link.recv(1 << 20)
    return b""


def _keep_stopped(order: Order, wake_on: list[int]) -> None:
    """While the session lives, since an `nsys start` can be under way or come from the job."""
    began, session = time.monotonic(), Session(order.name, order.setting)
    while not readable(wake_on, time.monotonic() + 0.05):
        seconds = time.monotonic() - began
        if not session.has_helper:
            session = Session(order.name, order.setting, next(iter(session.helpers()), None))
        if session.helper:
            session.refresh(min(seconds / 10, 5))
            session.stop()
        if order.stem and (session.is_done or not session.helper):
            for report in order.stem.parent.glob(f"{order.stem.name}*.nsys-rep"):
                with contextlib.suppress(OSError):
                    report.chmod(0o600)
        if seconds > _LATE_START_SECONDS and (session.has_no_job or not session.helper):
            session.close()
            return
        is_stuck = session.stopping and session.is_active and not session.is_writing
        if order.stop_at and is_stuck and _PATIENCE_SECONDS < seconds < 2 * _PATIENCE_SECONDS:
            session.kill()


if __name__ == "__main__":
    _watch(socket.socket(fileno=0))
