"""A live run's side of `runs`, `capture` and `stop`."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

from dsw_agent.client.connection import ANSWER_SECONDS, Channel
from dsw_agent.errors import AgentError
from dsw_agent.profiling.on_demand.registry import is_owner
from dsw_agent.profiling.run_folder import RunFolder
from dsw_agent.protocol import Message


def serve(listener: socket.socket, answer: Callable[[Message, Channel], Message | None]) -> None:
    """Never returns. Each request has its own thread. With None, `answer` keeps the channel."""

    def converse(channel: Channel) -> None:
        with contextlib.suppress(OSError, AgentError):
            request = channel.receive(time.monotonic() + ANSWER_SECONDS) or {}
            if (message := answer(request, channel)) is None:
                return
            channel.send(message)
        channel.close()

    while True:
        peer, _ = listener.accept()
        if is_owner(peer):
            peer.settimeout(1)  # a client that does not read must not block the run
            # Not a daemon thread: the run stays until a `stop` has had its answer.
            threading.Thread(target=converse, args=(Channel(peer),), daemon=False).start()
        else:
            peer.close()


def status(name: str, folder: RunFolder, state: str, on_demand: bool = False) -> Message:
    """The answer to `status` and `stop`."""
    return {
        "name": name,
        "state": state,
        "on_demand": on_demand,
        "segments": len(folder.manifest.good_segments),
        "started": folder.manifest.started,
        "pid": os.getpid(),
        "folder": str(folder.path),
        "log": str(folder.log),
    }
