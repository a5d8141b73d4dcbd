"""`dsw-agent stop`: end a run's recording, and wait until its last report is written."""

import argparse

from dsw_agent.errors import AgentError
from dsw_agent.profiling.on_demand import ended_runs, registry
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="needed if you have several")
    parser.add_argument("--job", action="store_true", help="interrupt its job too, and wait for it")


def main(args: argparse.Namespace) -> int:
    name = ended_runs.choose_live(args.run)
    run = registry.ask(name, {"op": "stop", "job": args.job}, patience=None)
    if run.get("event") == "error":
        raise AgentError(run["message"], run["code"])
    count = f"{run['segments']} segment{'s' * (run['segments'] != 1)}"
    fate = "has ended" if args.job else "continues"
    say(f"run {name} has stopped recording, with {count} in {run['folder']}. Its job {fate}.")
    return 0
