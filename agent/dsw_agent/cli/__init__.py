"""The command line. Each command is a module with `add_arguments(parser)` and `main(args)`.

Only the chosen command is imported, so that `run` starts on the standard library alone.
"""

import importlib
import os
import signal
import sys
from io import TextIOWrapper

from dsw_agent import exit_codes
from dsw_agent.cli.arguments import Formatter, Parser
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.text import say
from dsw_agent.version import __version__

COMMANDS = {
    "attach": "Find out why a running job is slow, with no restart.",
    "report": "Say why a job is slow, from a run, a Nsight report or a PyTorch trace.",
    "profile": "Profile a long run in segments, with nsys or ncu.",
    "run": "Run any command inside one profiling slot.",
    "runs": "List your runs.",
    "capture": "Record one segment of an --on-demand run.",
    "stop": "End a run's recording.",
    "kernel": "Register a Jupyter kernel that records cells on demand.",
    "status": "Show the GPUs, the monitor, the holders and the queue.",
    "cancel": "End a slot, a waiting request or a lingering window.",
    "hold": "Keep monitoring on: grant no slots for a time, now or later.",
    "reload": "Make the daemon read its config again.",
    "gaps": "List the gaps in monitoring, with who and why.",
    "doctor": "Say whether profiling will work here, and how to fix problems.",
    "install": "Set up the daemon to start with the instance.",
    "serve": "Run the daemon.",
    "demo": "Take a guided tour against a simulated AMPerf.",
}

_WRAPPERS = ("run", "profile")  # these exit with their command's code


def main() -> int:
    name, *words = sys.argv[1:] or ["--help"]
    streams = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, TextIOWrapper)]
    for stream in streams:
        stream.reconfigure(errors="backslashreplace")
    exit_code = _exit_code(name, words)
    for stream in streams:
        _flush_or_discard(stream)
    if name == "run":
        os._exit(exit_code)  # it has nothing to clean up, and Python's own exit is slow
    return exit_code


def _exit_code(name: str, words: list[str]) -> int:
    try:
        exit_code = _dispatch(name, words)
        if sys.stdout is not None and name not in _WRAPPERS:
            sys.stdout.flush()  # their output is their result, so losing it is a failure
        return exit_code
    except AgentError as error:
        say(str(error))
        if name in _WRAPPERS:
            return exit_codes.for_error(error.code)
        return exit_codes.USAGE if isinstance(error, UsageError) else exit_codes.FAILED
    except SystemExit as ending:  # after --help, or from a signal handler
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return exit_codes.for_signal(signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return exit_codes.for_signal(signal.SIGPIPE)
    except OSError as error:
        say(str(error))
        return exit_codes.AGENT_FAILED if name in _WRAPPERS else exit_codes.FAILED


def _flush_or_discard(stream: TextIOWrapper) -> None:
    """Python replaces the exit code with 120 if its own last flush fails."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(name: str, words: list[str]) -> int:
    if name in ("-h", "--help"):
        print("usage: dsw-agent COMMAND [OPTIONS]\n")
        print("Finds out why a GPU job is slow, with AMPerf paused and resumed for you.\n")
        for command, summary in COMMANDS.items():
            print(f"  {command:9}{summary}")
        print("\n`dsw-agent COMMAND --help` lists a command's options.")
        return 0
    if name == "--version":
        print(f"dsw-agent {__version__}")
        return 0
    if name not in COMMANDS:
        raise UsageError(f"{name!r} is not a command.\nThe commands are {', '.join(COMMANDS)}.")
    module = importlib.import_module(f"{__name__}.{name}")
    parser = Parser(
        prog=f"dsw-agent {name}",
        description=COMMANDS[name],
        allow_abbrev=False,
        formatter_class=Formatter,
    )
    module.add_arguments(parser)
    exit_code: int = module.main(parser.parse_args(words))
    return exit_code
