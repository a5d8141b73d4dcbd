"""What the command line and the recorder share: a handover at the start, and a link afterwards."""

import contextlib
import json
import signal
import socket
from typing import NamedTuple

from dsw_agent.profiling.nsys.job_output import Pipes
from dsw_agent.profiling.nsys.plan import Plan
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Message

PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Handover(NamedTuple):
    plan: Plan
    name: str  # by which `runs`, `capture` and `stop` find the run
    folder: RunFolder
    # Descriptors that the recorder inherits, besides the folder's lock:
    listener: int
    link: int
    stdin: int  # the job's
    output: Pipes
    inherited: tuple[int, ...]  # what else the job was given, as by the shell's <(...)

    @property
    def descriptors(self) -> tuple[int, ...]:
        own = (self.folder.lock, self.listener, self.link, self.stdin)
        return (*own, *self.output.descriptors, *self.inherited)


class Link:
    """Whole messages, never waited for: a suspended command line must not block the recorder.

    To the recorder: signal, detach. From it: say, queued, dequeued, launched.
    """

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @staticmethod
    def pair() -> tuple[socket.socket, socket.socket]:
        return socket.socketpair(type=socket.SOCK_SEQPACKET)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, event: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            data = json.dumps({"event": event, **fields}).encode()
            self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def receive(self) -> Message | None:
        """None once the other side has gone."""
        while True:
            # A peer that left our messages unread resets the link once, ahead of its last words.
            with contextlib.suppress(ConnectionResetError):
                data = self._socket.recv(1 << 18)
                return json.loads(data) if data else None
