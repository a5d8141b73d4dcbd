import argparse
import contextlib
import os
import pwd
import shlex
import sys
from pathlib import Path

from dsw_agent import protocol
from dsw_agent.daemon import config
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.install import plan, running, safety, sample
from dsw_agent.install.service import PROGRAM, Manager, Service
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group", type=_group, metavar="G", help="let this group's members take slots"
    )
    parser.add_argument(
        "--listen",
        type=_listen,
        metavar="ADDRESS",
        help="where to serve /metrics, or off. Default: 127.0.0.1:9839",
    )
    parser.add_argument("--config", metavar="FILE", help="the config to keep, or to create")
    parser.add_argument("--dry-run", action="store_true", help="show the steps, and change nothing")
    parser.add_argument(
        "--undo",
        action="store_true",
        help="stop the daemon and remove its service. The config and the ledger are kept",
    )


def main(args: argparse.Namespace) -> int:
    if args.undo and (args.group or args.listen):
        raise UsageError("--undo takes neither --group nor --listen.")
    # The daemon will not start from this shell, so what is set here must not decide its socket.
    shells_socket = os.environ.pop("DSW_AGENT_SOCKET", None)
    os.umask(0o022)
    path = config.find(args.config) or config.default_path()
    chosen = sample.choose(path, args.group, args.listen)
    service = Service(chosen.config, path)
    for word in service.command:
        if not word.isprintable():
            raise UsageError(f"the path {word!r} contains an unprintable character.")
    manager = plan.find_manager(service, args.undo)
    if args.undo:
        _undo(manager, args.dry_run)
    elif str(chosen.config.socket) in protocol.user_sockets() and running.find(
        protocol.SYSTEM_SOCKET
    ):
        say(f"nothing to do: the system's daemon, at {protocol.SYSTEM_SOCKET}, serves you too.")
    else:
        _install(manager, chosen.new_text, args.dry_run)
        if not args.dry_run:
            _report(manager, shells_socket)
        if problem := chosen.config.amperf.path_problem():
            say(problem)
        _print_startup_line(args, path)
    return 0


def _install(manager: Manager, new_config: str | None, dry_run: bool) -> None:
    service = manager.service
    if os.geteuid() == 0:
        safety.check(manager, Path(_launcher()[0]))
    steps = plan.install(manager, running.find(service.config.socket), new_config)
    if not new_config:
        say(f"keeping {service.config_path}.")
    try:
        _carry_out(steps, dry_run)
    except (AgentError, OSError):
        if new_config:  # so that the next try, with other flags, is a first one again
            with contextlib.suppress(AgentError, OSError):
                service.config_path.unlink(missing_ok=True)
                for step in plan.undo(manager, None):
                    step.carry_out()
        raise
    reloaded = steps and steps[-1].words == plan.RELOAD and not dry_run
    if reloaded and (restart := plan.install(manager, running.find(service.config.socket), None)):
        _carry_out(restart, dry_run)


def _undo(manager: Manager, dry_run: bool) -> None:
    service = manager.service
    steps = plan.undo(manager, running.find(service.config.socket))
    _carry_out(steps, dry_run)
    if steps and not dry_run:
        say(
            f"{service.config_path} and the ledger in {service.config.state_dir} are kept.\n"
            "Also remove dsw-agent from the instance's startup script."
        )


def _carry_out(steps: list[plan.Step], dry_run: bool) -> None:
    if not steps:
        say("nothing to do.")
    for number, step in enumerate(steps, start=1):
        say(f"would {step.words}." if dry_run else f"[{number}/{len(steps)}] {step.words}.")
        if not dry_run:
            step.carry_out()


def _report(manager: Manager, shells_socket: str | None) -> None:
    daemon = running.reach(manager.service.config.socket)
    say(
        f"the daemon runs {manager.how}, as process {daemon.pid}, at {daemon.socket}.\n"
        f"To read its log, run `{manager.log}`. To check this instance, run `dsw-agent doctor`."
    )
    usual = [protocol.SYSTEM_SOCKET, *protocol.user_sockets()]
    if str(daemon.socket) not in ([shells_socket] if shells_socket else usual):
        say(f"clients need `export DSW_AGENT_SOCKET={shlex.quote(str(daemon.socket))}`.")


def _print_startup_line(args: argparse.Namespace, path: Path) -> None:
    """It installs, and does not merely start, since a stop may wipe the system disk."""
    named = None if path == config.SYSTEM_CONFIG else str(path)
    flags = {"--config": named, "--group": args.group, "--listen": args.listen}
    words = [*_launcher(), "install"]
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    if os.geteuid() != 0:
        with contextlib.suppress(KeyError):  # a container's uid may have no name
            words = ["runuser", "-u", pwd.getpwuid(os.geteuid()).pw_name, "--", *words]
    say("to start the daemon with the instance, add this line to its startup script:")
    print(shlex.join(words))


def _launcher() -> list[str]:
    script = os.path.abspath(sys.argv[0])
    return list(PROGRAM) if script.endswith(".py") else [script]


def _group(text: str) -> str:
    if os.geteuid() != 0:
        raise argparse.ArgumentTypeError("only root's daemon can be shared with other users")
    try:
        config.group_id(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _listen(text: str) -> str:
    try:
        return text if text in ("off", "null") else str(config.parse_address(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, or off") from None
