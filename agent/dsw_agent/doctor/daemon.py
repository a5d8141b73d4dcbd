"""Checks of the daemon, its config, its socket and a hold."""

import grp
import os
import shlex
import stat
from collections.abc import Iterator

from dsw_agent.client.messages import hold_in_words
from dsw_agent.doctor.finding import Check, Finding
from dsw_agent.doctor.instance import Instance
from dsw_agent.errors import AgentError
from dsw_agent.install.running import Daemon
from dsw_agent.version import __version__

_DAEMON, _CONFIG, _SOCKET, _HOLD = map(Check, ("daemon", "config", "socket", "hold"))


def check(instance: Instance) -> Iterator[Finding]:
    if instance.daemon:
        yield from _daemon(instance.daemon)
        yield _socket(instance.daemon)
    elif instance.daemon_error:
        yield _unreachable(instance.daemon_error)
    yield from _config(instance)
    if instance.daemon and (hold := instance.daemon.status["monitor"]["hold"]):
        yield _HOLD.warning(
            f"No slot is granted now, because {hold_in_words(hold)}.",
            "Wait, or ask them to run `dsw-agent hold --end`.",
        )


def _config(instance: Instance) -> Iterator[Finding]:
    daemon, path = instance.daemon, instance.config_path
    loaded = daemon.status["config"] if daemon else None
    if instance.config_error:
        remedy = "Fix it, or the daemon will not start again. `dsw-agent serve --check` tests it."
        yield (_CONFIG.warning if daemon else _CONFIG.fault)(str(instance.config_error), remedy)
    elif loaded and instance.is_daemons_config and loaded["sha256"] != instance.config_sha256:
        yield _CONFIG.warning(
            f"{path} has changed, and the daemon has not loaded it yet.",
            "Run `dsw-agent reload` as root or as the daemon's user.",
        )
    elif loaded and loaded["needs_restart"]:
        yield _CONFIG.warning(
            f"The daemon still uses the old value of {', '.join(loaded['needs_restart'])}.",
            "That change needs a restart. Run `dsw-agent install` when no slot is held.",
        )
    elif path:
        yield _CONFIG.ok(f"{path} is valid.")


def _unreachable(error: AgentError) -> Finding:
    message, _, remedy = str(error).partition("\n")
    message = message[0].upper() + message[1:]
    if error.code == "forbidden":
        return _SOCKET.fault(message, f"{remedy} After joining a group, log in again.")
    if error.code == "silent":
        remedy = "Resume it with `kill -CONT PID`, or end it and run `dsw-agent install`."
    return _DAEMON.fault(message, remedy or "Check $DSW_AGENT_SOCKET, and the daemon's log.")


def _daemon(daemon: Daemon) -> Iterator[Finding]:
    version = daemon.status["version"]
    where = f"as process {daemon.pid}" if daemon.pid else "in another container"
    if version == __version__:
        yield _DAEMON.ok(f"Version {version} runs {where}.")
    else:
        yield _DAEMON.warning(
            f"Version {version} runs {where}, and this command is version {__version__}.",
            "Upgrade the older one. `dsw-agent install` then restarts the daemon.",
        )
    yield from map(_problem, daemon.status["problems"])


def _problem(problem: str) -> Finding:
    message = f"The daemon says: {problem}."
    if problem.startswith("cannot write"):
        remedy = "Free some space on its disk, or fix the permissions. No restart is needed."
        return _DAEMON.fault(message, remedy)
    if is_failed_resume(problem):
        remedy = "The daemon's log has amperfd's output. The pause will expire by itself."
        return _DAEMON.fault(message, remedy)
    return _DAEMON.warning(message, "Profiling still works. See the daemon's log.")


def is_failed_resume(problem: str) -> bool:
    return problem.startswith("AMPerf has not resumed")


def _socket(daemon: Daemon) -> Finding:
    path, info, folder = daemon.socket, daemon.socket.stat(), daemon.socket.parent.stat()
    if info.st_mode & stat.S_IWOTH:
        return _SOCKET.warning(
            f"Anyone may use {path}, and so pause monitoring.",
            f"Run `chmod 660 {shlex.quote(str(path))}`, and share it through `socket_group`.",
        )
    if folder.st_mode & stat.S_IWOTH and not folder.st_mode & stat.S_ISVTX:
        return _SOCKET.warning(
            f"Anyone may replace {path}, because everyone can write to its folder.",
            f"Run `chmod o-w {shlex.quote(os.fspath(path.parent))}`.",
        )
    try:
        group = grp.getgrgid(info.st_gid).gr_name
    except KeyError:
        group = str(info.st_gid)
    return _SOCKET.ok(f"{path} can be used by uid {info.st_uid} and the group {group}.")
