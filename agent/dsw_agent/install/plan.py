"""Works out the steps that install or undo. Nothing changes until a step is carried out."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import dsw_agent
from dsw_agent.errors import AgentError
from dsw_agent.install import running
from dsw_agent.install.running import Daemon
from dsw_agent.install.service import Background, Manager, Service
from dsw_agent.install.supervisord import Supervisord
from dsw_agent.install.systemd import Systemd
from dsw_agent.version import __version__

RELOAD = "reload the config"
_STOP_TIMEOUT = re.compile(rb"^(?:TimeoutStopSec|stopwaitsecs)=\d+$", re.MULTILINE)


class Step(NamedTuple):
    words: str  # in the imperative
    carry_out: Callable[[], object]


def find_manager(service: Service, undoing: bool) -> Manager:
    if os.geteuid() != 0:
        return Background(service)
    if Systemd.is_here():
        return Systemd(service)
    supervisord = Supervisord(service)
    left_files = undoing and any(path.exists() for path in supervisord.files())
    return supervisord if left_files or supervisord.is_here() else Background(service)


def install(manager: Manager, daemon: Daemon | None, new_config: str | None) -> list[Step]:
    """No steps if the daemon already runs as it would be started now.

    A reload can show that a changed key needs a restart, so plan again after one.
    """
    service = manager.service
    files = {service.config_path: new_config} if new_config else {}
    files |= {path: text for path, text in manager.files().items() if not _holds(path, text)}
    writes = [Step(f"write {path}", functools.partial(_write, path, files[path])) for path in files]
    if files.keys() & manager.files().keys():
        manager.check_reread()
        writes.append(Step(f"make {manager.name} read its files again", manager.reread))
    purpose = ""
    if daemon and _can_stay(manager, daemon, files):
        loaded = daemon.status["config"]
        edited = loaded["sha256"] != hashlib.sha256(service.config_path.read_bytes()).hexdigest()
        if edited or (writes and not loaded["needs_restart"]):
            return [*writes, Step(RELOAD, functools.partial(running.reload, daemon.socket))]
        if not loaded["needs_restart"]:
            return []
        purpose = " to change " + " and ".join(f"`{key}`" for key in loaded["needs_restart"])
    return [
        *_stop_running(manager, daemon, purpose),
        *writes,
        Step(f"start the daemon {manager.how}", functools.partial(_start, manager)),
    ]


def undo(manager: Manager, daemon: Daemon | None) -> list[Step]:
    steps = _stop_running(manager, daemon)
    if files := [path for path in manager.files() if path.exists()]:
        manager.check_reread()
        names = " and ".join(map(str, files))
        steps.append(Step(f"remove {names}", functools.partial(_remove, manager, files)))
    return steps


def _stop_running(manager: Manager, daemon: Daemon | None, purpose: str = "") -> list[Step]:
    if not daemon:
        return []
    if not daemon.pid:
        raise AgentError(
            f"the daemon at {daemon.socket} runs in another container.\n"
            "This container can use it already. To change it, run install in the other container."
        )
    if holders := daemon.status["holders"]:
        slots = " and ".join(f"{holder['user']}'s slot {holder['id']}" for holder in holders)
        cancels = " and ".join(f"`dsw-agent cancel {holder['id']}`" for holder in holders)
        raise AgentError(
            f"the daemon must stop{purpose}, which would end {slots}.\n"
            f"Try again when no slot is held, or run {cancels}."
        )

    def stop() -> None:
        if manager.owns(daemon.pid):
            manager.stop()
        if running.find(daemon.socket):  # it was started by hand
            running.terminate(daemon.pid, manager.service.stop_seconds)

    return [Step(f"stop the daemon (process {daemon.pid}){purpose}", stop)]


def _start(manager: Manager) -> None:
    manager.stop()  # one that has failed, or that listens where an earlier config said
    manager.start()


def _remove(manager: Manager, files: list[Path]) -> None:
    manager.stop()
    for path in files:
        path.unlink()
    manager.reread()


def _can_stay(manager: Manager, daemon: Daemon, files: dict[Path, str]) -> bool:
    """Whether the right program runs, with the right config file, under this manager."""
    return (
        manager.owns(daemon.pid)
        and _has_current_code(daemon)
        and daemon.status["config"]["path"] == str(manager.service.config_path)
        and all(_differs_only_in_timeout(path, text) for path, text in files.items())
    )


def _differs_only_in_timeout(path: Path, text: str) -> bool:
    """The time allowed for stopping follows `margin`. That is not worth ending a slot for."""
    wanted = _STOP_TIMEOUT.sub(b"", text.encode())
    return path.exists() and _STOP_TIMEOUT.sub(b"", path.read_bytes()) == wanted


def _has_current_code(daemon: Daemon) -> bool:
    """The socket is as old as the daemon. Two builds from git can have the same version."""
    sources = Path(dsw_agent.__file__).parent.rglob("*.py")
    changed_ns = max(path.stat().st_ctime_ns for path in sources)
    return daemon.status["version"] == __version__ and changed_ns < daemon.socket.stat().st_mtime_ns


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_bytes() == text.encode()


def _write(path: Path, text: str) -> None:
    """Whole or not at all: half a drop-in would keep the platform's own services from starting."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise AgentError(f"cannot write {path}: {error.strerror}.") from None
