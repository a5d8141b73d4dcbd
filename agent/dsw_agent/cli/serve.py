import argparse
import signal

from dsw_agent.daemon import config, detach
from dsw_agent.errors import UsageError
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help=f"default: $DSW_AGENT_CONFIG, else {config.default_path()} if it exists".replace(
            "%", "%%"
        ),
    )
    parser.add_argument(
        "--detach", action="store_true", help="run in the background, and return once it answers"
    )
    parser.add_argument("--check", action="store_true", help="only check the config")


def main(args: argparse.Namespace) -> int:
    loaded = config.load_with_source(config.find(args.config))
    settings, source = loaded.config, loaded.path
    if args.check:
        if problem := settings.amperf.path_problem():
            raise UsageError(f"{source}: {problem}")
        say(f"{source} is valid." if source else "there is no config file, so the defaults apply.")
    elif args.detach:
        pid, log = detach.start(settings, source)
        say(f"the daemon is listening at {settings.socket}, as process {pid}. Its log is {log}.")
        if problem := settings.amperf.path_problem():
            say(problem)
    else:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon can reload
        from dsw_agent.daemon.service import serve  # heavy, and only needed here

        serve(loaded)
    return 0
