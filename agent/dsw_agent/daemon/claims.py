"""Takes the state folder and the socket for this daemon alone, by locks that die with it."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from dsw_agent import protocol
from dsw_agent.errors import AgentError


@contextlib.contextmanager
def state_folder(path: Path) -> Iterator[None]:
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)  # the folder itself, which works on a full disk
    except OSError as error:
        raise AgentError(f"cannot use {path} as `state_dir`: {error.strerror}.") from None
    with _locked(descriptor, f"another daemon is using the state folder {path}."):
        yield


@contextlib.contextmanager
def listening_socket(path: Path, group_id: int | None) -> Iterator[socket.socket]:
    taken = f"another daemon is listening at {path}."
    if str(path) in protocol.user_sockets() and _answers(protocol.SYSTEM_SOCKET):
        raise AgentError(
            f"the system's daemon is listening at {protocol.SYSTEM_SOCKET}.\n"
            "Use that one: two daemons must not share one AMPerf."
        )
    with contextlib.ExitStack() as stack:
        try:
            # The folder stays at exit, since containers reach the socket by mounting it.
            with _umask(0o022):
                path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.enter_context(_locked(lock, taken))
            if _answers(str(path)):
                raise AgentError(taken)
            listener = stack.enter_context(_bind(path, group_id))
        except OSError as error:
            raise AgentError(f"cannot listen at {path}: {error.strerror}.") from None
        stack.callback(path.unlink, missing_ok=True)
        yield listener


def _bind(path: Path, group_id: int | None) -> socket.socket:
    if path.exists() and not path.is_socket():
        raise AgentError(f"{path} exists and is not a socket. Move it, or set another `socket`.")
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with _umask(0o117):
        listener.bind(str(path))
    if group_id is not None:
        os.chown(path, -1, group_id)
    listener.listen(protocol.MAX_CONNECTIONS)
    return listener


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except (PermissionError, BlockingIOError):
            return os.path.exists(path)  # not for us, or busy: but there it is
        except OSError:
            return False
        return True


@contextlib.contextmanager
def _locked(descriptor: int, taken: str) -> Iterator[None]:
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AgentError(taken) from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _umask(mask: int) -> Iterator[None]:
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)
