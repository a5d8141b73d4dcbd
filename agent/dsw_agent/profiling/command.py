"""Finds the profiler on the user's line, and refuses what would stand between it and the agent."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from dsw_agent.errors import UsageError
from dsw_agent.host.programs import find_program
from dsw_agent.profiling.manifest import RANK_VARIABLES

_PROFILER = re.compile(r"(nsys|ncu)(-[0-9][0-9.]*)?")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_LAUNCHER = re.compile(
    r"mpirun|mpiexec|srun|torchrun|torch\.distributed\.\w+|deepspeed|accelerate|horovodrun"
)

# Per launcher: a variable that only a rank has, then those that count the ranks, local ones first.
_SIGNS_OF_A_RANK = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE", "PMI_SIZE"),
    ("SLURM_STEP_ID", "SLURM_STEP_TASKS_PER_NODE"),
)


class Command(NamedTuple):
    profiler: str  # "nsys" or "ncu"
    words: list[str]  # from the profiler's name on
    environment: dict[str, str]  # with `env` and `VAR=x` applied
    prefix: list[str]  # those words, as typed


class LauncherError(UsageError):
    """A launcher in front of the profiler would start one for each rank."""

    def __init__(self, launcher: list[str], command: Command) -> None:
        super().__init__(
            f"`{shlex.join(launcher)}` would start one {command.profiler} per rank, "
            "and only one can hold the counters."
        )
        self.launcher = launcher
        self.command = command

    def suggest(self, profiler: list[str], job: list[str]) -> UsageError:
        """The error with a line that works. `profiler` is its name and its flags."""
        prefix = self.command.prefix
        if os.path.basename(self.launcher[0]) == "srun":  # its tasks are not its children
            line = f"{shlex.join(self.launcher)} {suggestion(prefix + self.command.words)}"
            return UsageError(f"{self}\nPut srun first:\n  {line}")

        def for_all_ranks(pattern: re.Match[str]) -> str:
            """The launcher sets RANK and its like only later."""
            return pattern[0] if pattern[1] in self.command.environment else "all"

        profiler = [re.sub(r"%q\{([^}]*)\}", for_all_ranks, word) for word in profiler]
        line = suggestion([*prefix, *profiler, *self.launcher, *job])
        return UsageError(f"{self}\nPut the launcher after the profiler's flags:\n  {line}")


def find(words: list[str], environment: Mapping[str, str]) -> Command:
    environment = dict(environment)
    start = _apply_prefix(words, environment)
    for index in range(start, len(words)):
        if match := _PROFILER.fullmatch(os.path.basename(words[index])):
            break
    else:
        prefix, job = words[:start], words[start:]
        raise UsageError(
            "`profile` takes a line that starts with `nsys profile` or `ncu`.\n"
            "If the command does not start a profiler itself, let nsys record it:\n"
            f"  {suggestion([*prefix, 'nsys', 'profile', *job])}\n"
            "If it starts nsys or ncu itself, as some scripts and Ray do, run it in one slot:\n"
            f"  {run_suggestion(prefix, job)}"
        )
    command = Command(match[1], words[index:], environment, words[:start])
    if wrapper := words[start:index]:
        if any(_LAUNCHER.fullmatch(os.path.basename(word)) for word in wrapper):
            raise LauncherError(wrapper, command)
        raise UsageError(
            f"`{shlex.join(wrapper)}` cannot go between dsw-agent and {match[1]}. "
            f"Put it first:\n  {shlex.join(wrapper)} {suggestion(command.prefix + command.words)}"
        )
    return command


def suggestion(words: list[str]) -> str:
    return shlex.join(["dsw-agent", "profile", "--", *words])


def run_suggestion(prefix: list[str], words: list[str], *flags: str) -> str:
    """`run` takes `VAR=x` only after `env`."""
    env = ["env"] if prefix and _ASSIGNMENT.match(prefix[0]) else []
    return shlex.join(["dsw-agent", "run", *flags, "--", *env, *prefix, *words])


def locate(program: str, environment: Mapping[str, str]) -> str:
    """The program's absolute path, or the error that a shell would give."""
    return os.path.abspath(find_program(program, environment))


def rank_evidence(environment: Mapping[str, str]) -> str | None:
    """`NAME=value` if this process is one of several ranks on this machine."""
    for rank, *sizes in _SIGNS_OF_A_RANK:
        size = next((name for name in sizes if name in environment), None)
        if rank in environment and size:
            count = re.match(r"[0-9]{1,9}", environment[size])  # Slurm writes 8(x2)
            if count and int(count[0]) > 1:
                return f"{size}={environment[size]}"
    return None


def rank(environment: Mapping[str, str], job: list[str]) -> int | None:
    """The job's rank among all hosts, if it is one of several and starts no ranks itself."""
    if not any(_LAUNCHER.fullmatch(os.path.basename(word)) for word in job):
        for names in RANK_VARIABLES.items():
            number, size = (environment.get(name, "") for name in names)
            if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{number} {size}") and int(size) > 1:
                return int(number)
    return None


def _apply_prefix(words: list[str], environment: dict[str, str]) -> int:
    """Apply `env` and `VAR=x`, and return the index of the first word after them."""
    index, after_env = 0, False
    while index < len(words):
        word = words[index]
        if _ASSIGNMENT.match(word):
            name, _, environment[name] = word.partition("=")
        elif os.path.basename(word) == "env":
            after_env = True
        elif after_env and word in ("-i", "-", "--ignore-environment"):
            environment.clear()
        elif after_env and word in ("-u", "--unset") and index + 1 < len(words):
            index += 1
            environment.pop(words[index], None)
        elif after_env and (unset := re.fullmatch(r"(?:-u|--unset=)(.+)", word)):
            environment.pop(unset[1], None)
        elif not (after_env and word == "--"):
            return 0 if after_env and word.startswith("-") else index
        index += 1
    return index
