"""Spots commands that do not suit `run`, and writes the better line."""

import os
import re
import shlex
import sys
from collections.abc import Iterator

NCU_WITHOUT_KILL = (
    "This line has -c and no --kill, so the job keeps the slot after its last profiled launch. "
    "Add `--kill yes` to end it there."
)
_SUDO_OPTIONS_WITH_A_VALUE = (
    *("-C", "-D", "-g", "-h", "-p", "-R", "-r", "-T", "-t", "-U", "-u"),
    *("--chdir", "--group", "--prompt", "--user"),
)


def warnings(command: list[str], has_time: bool, has_gpus: bool) -> Iterator[str]:
    if has_gpus and any(word.startswith("CUDA_VISIBLE_DEVICES=") for word in command):
        yield (
            "the command sets CUDA_VISIBLE_DEVICES itself, so it may use GPUs outside its slot.\n"
            "Set the variable in front of `dsw-agent`, and use `--gpus visible`."
        )
    sudo, inner = _split_sudo(command)
    # sudo has its own PATH, so it needs our full path.
    agent = [*sudo, os.path.abspath(sys.argv[0])] if sudo else ["dsw-agent"]
    if sudo and inner:
        own_words = sys.argv[1 : -len(command)]
        yield (
            "a command under sudo cannot be stopped when its slot ends. Put sudo outside:\n"
            f"  {shlex.join([*agent, *own_words, *inner])}"
        )
    names = [os.path.basename(word) for word in inner]
    line = " ".join(inner)
    if "ncu" in names and re.search(r" (-c ?|--launch-count[ =])\d", line) and "--kill" not in line:
        yield NCU_WITHOUT_KILL
    if not has_time and ("nsys", "profile") in zip(names, inner[1:], strict=False):
        yield (
            "`run` interrupts this job when its slot ends. With `profile` the job continues:\n"
            f"  {shlex.join([*agent, 'profile', '--', *inner])}"
        )


def ends_collection(command: list[str]) -> bool:
    """In the queue, it would wait for the slot that `run -- nsys start` keeps until it has run."""
    is_nsys = os.path.basename(command[0]) == "nsys"
    return is_nsys and command[1:2] in (["stop"], ["cancel"], ["shutdown"])


def _split_sudo(command: list[str]) -> tuple[list[str], list[str]]:
    if os.path.basename(command[0]) != "sudo":
        return [], command
    end = 1
    while end < len(command) and (command[end].startswith("-") or "=" in command[end]):
        end += 2 if command[end] in _SUDO_OPTIONS_WITH_A_VALUE else 1
    return command[:end], command[end:]
