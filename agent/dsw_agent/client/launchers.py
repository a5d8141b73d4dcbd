"""The words of a command that choose GPUs whatever CUDA_VISIBLE_DEVICES was."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_GPU = r"(?:[0-9]+|(?:GPU|MIG)-[\w/-]+)"
_ASSIGNMENT = re.compile(rf"(?<!\w)CUDA_VISIBLE_DEVICES=({_GPU}(?:,{_GPU})*)(?![\w$])")
_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
# DeepSpeed's other flags take a value.
_SWITCHES = (
    *("--module", "--no_python", "--no_local_rank", "--no_ssh", "--no_ssh_check", "--force_multi"),
    *("--save_pid", "--elastic_training", "--bind_cores_to_rank", "--quiet", "-q"),
)
_NAMING = ("-o", "--output", "--export", "-n", "--name")  # of nsys, ncu and `conda run`
_SHORT = {"-i": "--include", "-e": "--exclude", "-H": "--hostfile"}


class Pick(NamedTuple):
    words: str  # to show
    gpus: str | None  # what CUDA_VISIBLE_DEVICES becomes; None for all GPUs


def picks(command: Sequence[str], gpu_count: int) -> Iterator[Pick]:
    for words in _simple_commands(command):
        line = " ".join(words)
        yield from (Pick(found[0], found[1]) for found in _ASSIGNMENT.finditer(line))
        if found := re.search(r"\baccelerate launch .*(--gpu[_-]ids[ =]([0-9,]+))", line):
            yield Pick(f"accelerate launch {found[1]}", found[2])
        if pick := _deepspeed_pick(_deepspeed_flags(words) or {}, gpu_count):
            yield pick


def has_deepspeed(command: Sequence[str]) -> bool:
    return any(_deepspeed_flags(words) is not None for words in _simple_commands(command))


def _simple_commands(command: Sequence[str]) -> Iterator[list[str]]:
    """Also those inside `sh -c`. Each ends at its Python script, whose flags are its own."""
    for part in re.split(r"[;&|\n]", " ".join(command).replace("\\\n", " ")):
        words = re.sub("['\"]", "", part).split()
        script = next((n for n, word in enumerate(words) if word.endswith(".py")), len(words))
        yield words[: script + 1]


def _deepspeed_flags(words: list[str]) -> dict[str, str] | None:
    """The launcher's flags, or None if there is no launcher with a script."""
    for start, (before, program) in enumerate(zip(["", *words], words, strict=False)):
        if os.path.basename(program) not in _DEEPSPEED or before in _NAMING:
            continue
        flags: dict[str, str] = {}
        rest = iter(words[start + 1 :])
        for word in rest:
            if not word.startswith("-"):
                return flags
            name, equals, value = word.partition("=")
            if word[:2] in _SHORT:
                name, value = _SHORT[word[:2]], word[2:].removeprefix("=")
            if name not in _SWITCHES:
                flags[name] = value if equals or value else next(rest, "")
    return None


def _deepspeed_pick(flags: dict[str, str], gpu_count: int) -> Pick | None:
    """Flags are known by their start, since argparse takes abbreviations."""
    every, several_hosts = [str(number) for number in range(gpu_count)], None
    for name, value in flags.items():
        words, count = f"deepspeed {name} {value}", int(value[:9]) if value.isdecimal() else 0
        if name.startswith(("--num_g", "--num_a")) and count:
            return Pick(words, ",".join(every[:count]))
        if name.startswith(("--inc", "--exc")) and value:
            # `host:0,2@other`, where a host alone stands for all its GPUs.
            lists = [host.partition(":")[2] or ",".join(every) for host in value.split("@")]
            named, wanted = ",".join(lists).split(","), name.startswith("--inc")
            return Pick(words, ",".join(n for n in every if (n in named) == wanted))
        has_hostfile = name.startswith("--host") and os.path.isfile(value)
        if has_hostfile or (name.startswith("--num_n") and count > 1):
            several_hosts = Pick(words, None)
    return several_hosts
