"""One connection to the daemon's socket."""

import json
import os
import select
import socket
import time
from collections.abc import Mapping, Sequence

from dsw_agent import protocol
from dsw_agent.errors import AgentError
from dsw_agent.protocol import Message

ANSWER_SECONDS = 30


def readable(descriptors: Sequence[int], until: float | None) -> list[int]:
    """Those that can be read, waiting up to the monotonic instant `until`."""
    poller = select.poll()  # select() fails on the high descriptors of a big training process
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    while True:
        left = 3600 if until is None else max(0.0, until - time.monotonic())
        ready = poller.poll(min(left, 3600) * 1000)
        if ready or left < 3600:
            return [descriptor for descriptor, _ in ready]


class Channel:
    """Messages over a connected socket."""

    def __init__(self, peer: socket.socket) -> None:
        self._socket = peer
        self._buffer = bytearray()
        self._searched = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *messages: Mapping[str, object]) -> None:
        """A peer that has gone shows up in `receive`, after whatever it had to say."""
        try:
            self._socket.sendall(b"".join(map(protocol.encode, messages)), socket.MSG_NOSIGNAL)
        except ConnectionError:
            return

    def has_room(self) -> bool:
        """False while the peer leaves much unread. A few more messages still fit then."""
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        return bool(poller.poll(0))

    def receive(self, until: float | None = None, wake_on: Sequence[int] = ()) -> Message | None:
        """The next message, or None at `until` or once one of `wake_on` can be read.

        Raises ConnectionError when the peer has gone.
        """
        while (end := self._buffer.find(b"\n", self._searched)) < 0:
            self._searched = len(self._buffer)
            if self.fileno() not in readable([self.fileno(), *wake_on], until):
                return None
            if not (data := self._socket.recv(1 << 20)):
                raise ConnectionResetError
            self._buffer += data
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        self._searched = 0
        try:
            message: Message = json.loads(line)
        except ValueError:
            raise AgentError("the program on the socket is not a dsw-agent daemon.") from None
        return message

    def close(self) -> None:
        self._socket.close()


class Connection(Channel):
    """A channel to the daemon: at `path`, else where the environment or the defaults say."""

    def __init__(self, path: str | None = None) -> None:
        chosen = path or os.environ.get("DSW_AGENT_SOCKET")
        paths = [chosen] if chosen else [protocol.SYSTEM_SOCKET, *protocol.user_sockets()]
        errors = []
        for self.path in paths:
            peer = socket.socket(socket.AF_UNIX)
            peer.settimeout(ANSWER_SECONDS)
            try:
                peer.connect(self.path)
            except OSError as error:
                peer.close()
                errors.append(error)
            else:
                super().__init__(peer)
                return
        raise _unreachable(paths, errors)


def _unreachable(paths: list[str], errors: list[OSError]) -> AgentError:
    for path, error in zip(paths, errors, strict=True):
        if isinstance(error, PermissionError):
            return AgentError(
                f"you may not use the daemon's socket, {path}.\n"
                "Ask root to set `socket_group` in its config to one of your groups.",
                "forbidden",
            )
        if not isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return AgentError(f"cannot connect to {path}: {error.strerror or error}.", "no_daemon")
    return AgentError(
        f"no daemon is listening at {' or '.join(paths)}.\n"
        "Start one with `dsw-agent serve --detach`, or permanently with `dsw-agent install`.",
        "no_daemon",
    )


def silence(path: str) -> AgentError:
    return AgentError(f"the daemon at {path} does not answer. Is it suspended?", "no_daemon")


def ask(question: Mapping[str, object]) -> Message:
    """Send one message and return the answer. An error from the daemon is raised."""
    connection = Connection()
    try:
        connection.send(question)
        answer = connection.receive(time.monotonic() + ANSWER_SECONDS)
    except ConnectionError:
        raise AgentError(
            "the daemon closed the connection before it answered.", "no_daemon"
        ) from None
    finally:
        connection.close()
    if answer is None:
        raise silence(connection.path)
    if answer.get("event") == "error":
        raise refusal(answer)
    require_whole(answer)
    return answer


def require_whole(answer: Message) -> None:
    kind = protocol.ANSWERS.get(answer.get("event", ""))
    if kind and (missing := kind.__required_keys__ - answer.keys()):
        raise _too_old(f"its answer has no `{min(missing)}`")


def refusal(error: Message) -> AgentError:
    text = error["message"]
    if error["code"] == "bad_request" and ("unknown field" in text or "$.op" in text):
        return _too_old(text)
    return AgentError(text, error["code"])


def _too_old(sign: str) -> AgentError:
    return AgentError(
        f"the daemon is too old for this command or option ({sign.removesuffix('.')}).\n"
        "Its owner can upgrade it with `dsw-agent install`.",
        "bad_request",
    )
