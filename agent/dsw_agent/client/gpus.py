"""The GPUs that a user names: UUIDs for the daemon, and numbers for the job where they are safe.

The daemon needs UUIDs, since each container numbers its GPUs differently. The job gets numbers,
since DeepSpeed and older vLLM read CUDA_VISIBLE_DEVICES as integers.

NVML is asked only when GPUs are named, so that a plain `run` starts on the standard library alone.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dsw_agent.errors import AgentError, UsageError

if TYPE_CHECKING:
    from dsw_agent.host.gpus import Gpu

VARIABLE = "DSW_AGENT_GPUS"
VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_BY_BUS = "PCI_BUS_ID"

_Devices = dict[str, "Gpu"]  # the whole GPU for each UUID or `MIG-` id


class Selection(NamedTuple):
    """Whole GPUs, each once, in the order in which they were named."""

    uuids: tuple[str, ...]  # for the request
    numbers: tuple[int, ...]  # as nvidia-smi shows them here
    pci_bus_ids: tuple[str, ...]
    names: tuple[str, ...]
    devices: tuple[str, ...]  # for --gpus: the numbers, or the `MIG-` ids that were named
    environment: dict[str, str]  # for the command; a `run` inside it asks for the GPUs that it sees


def choose(
    text: str | None,
    environment: Mapping[str, str],
    option: str = "--gpus",
    command: Sequence[str] = (),
) -> Selection | None:
    """The GPUs that `text` names, else those of DSW_AGENT_GPUS. None stands for all GPUs.

    Refuses GPUs that CUDA_VISIBLE_DEVICES hides, and a `command` that picks other GPUs itself.
    """
    if text is None:
        option, text = VARIABLE, environment.get(VARIABLE)
        if not text:
            return None
    if text.strip() == "all":
        return None
    gpus = _installed(option)
    given = cuda_devices(environment.get(VISIBLE), gpus, environment, f"{option}: {VISIBLE}")
    if not given:
        raise UsageError(
            f"{option}: {VISIBLE} is {environment[VISIBLE]!r}, so the command would see no GPU. "
            f"{_listed(gpus)}"
        )
    if text.strip() == "visible":
        devices = given
        variables = {name: environment[name] for name in (ORDER, VISIBLE) if name in environment}
    else:
        devices = dict(_find(word.strip(), gpus, option) for word in text.split(","))
        if hidden := _outside(devices, given):
            raise UsageError(
                f"{option} names GPU {hidden}, which {VISIBLE}={environment[VISIBLE]} hides. "
                "The numbers are those of nvidia-smi.\n"
                f"Give `visible` for the GPUs that you have, or unset {VISIBLE}."
            )
        variables = _variables(devices, gpus, environment)
    _check_command(command, devices, gpus, {**environment, **variables}, option)
    chosen = list(dict.fromkeys(devices.values()))
    return Selection(
        uuids=tuple(gpu.uuid for gpu in chosen),
        numbers=tuple(gpu.index for gpu in chosen),
        pci_bus_ids=tuple(gpu.bus_id for gpu in chosen),
        names=tuple(gpu.name for gpu in chosen),
        devices=_words(devices),
        environment=variables | {VARIABLE: "visible"},
    )


def _installed(option: str) -> Sequence["Gpu"]:
    from dsw_agent.host import gpus

    inventory = gpus.inventory()
    if not any(gpu.uuid for gpu in inventory.gpus):
        problems = [inventory.problem, *(gpu.problem for gpu in inventory.gpus), "NVML lists none"]
        raise AgentError(
            f"{option}: cannot list the GPUs ({next(filter(None, problems))}).\n"
            f"Without {option}, the slot has all GPUs."
        )
    return inventory.gpus


def _why_numbers_differ(gpus: Sequence["Gpu"], environment: Mapping[str, str]) -> str | None:
    """Why CUDA may not number the GPUs as NVML does, in a process with this environment."""
    for gpu in gpus:
        if gpu.problem or not gpu.bus_id:
            return f"NVML cannot open GPU {gpu.index}"
        if gpu.mig:
            return f"GPU {gpu.index} is in MIG mode"
    if (bus_ids := [gpu.bus_id.upper() for gpu in gpus]) != sorted(bus_ids):
        return "NVML does not list the GPUs in the order of their bus ids"
    pipes = environment.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    if os.path.exists(os.path.join(pipes, "control")):
        return "an MPS server can renumber the GPUs"
    if len({gpu.name for gpu in gpus}) > 1 and environment.get(ORDER) != _BY_BUS:
        return f"the GPUs are of different models, and {ORDER} is not {_BY_BUS}"
    return None


def _variables(
    devices: _Devices, gpus: Sequence["Gpu"], environment: Mapping[str, str]
) -> dict[str, str]:
    if _why_numbers_differ(gpus, {**environment, ORDER: _BY_BUS}):
        return {VISIBLE: ",".join(devices)}
    return {ORDER: _BY_BUS, VISIBLE: ",".join(_words(devices))}


def cuda_devices(
    text: str | None, gpus: Sequence["Gpu"], environment: Mapping[str, str], source: str
) -> _Devices:
    """What CUDA makes of this value of CUDA_VISIBLE_DEVICES. It stops at the first wrong word."""
    usable = {gpu.uuid: gpu for gpu in gpus if gpu.uuid}
    if text is None:
        return usable
    words = [word.strip() for word in text.split(",")]
    devices: _Devices = {}
    for word in words:
        if len(found := _matches(word, gpus)) != 1:
            break
        if word.isdecimal() and (why := _why_numbers_differ(gpus, environment)):
            if set(words) >= set(map(str, range(len(usable)))):  # all, in whichever order
                return usable
            raise UsageError(
                f"{source} is ambiguous: CUDA may number the GPUs differently from nvidia-smi, "
                f"because {why}.\nName the GPUs by their UUIDs there. {_listed(gpus)}"
            )
        devices.update(found)
    return devices


def _check_command(
    command: Sequence[str],
    devices: _Devices,
    gpus: Sequence["Gpu"],
    environment: Mapping[str, str],
    option: str,
) -> None:
    from dsw_agent.client import launchers

    for pick in launchers.picks(command, len(gpus)):
        picked = cuda_devices(pick.gpus, gpus, environment, f"`{pick.words}`")
        if others := _outside(picked, devices):
            raise UsageError(
                f"`{pick.words}` puts the job on GPU {others}, outside the slot: {option} gives "
                f"it GPU {','.join(_words(devices))}.\n"
                f"Take that off the command, or name the same GPUs in {option}."
            )
    if launchers.has_deepspeed(command) and "-" in environment.get(VISIBLE, ""):
        why = _why_numbers_differ(gpus, {**environment, ORDER: _BY_BUS}) or f"{VISIBLE} has them"
        raise UsageError(
            f"DeepSpeed cannot read UUIDs in {VISIBLE}, and the job would get UUIDs because {why}."
            "\nUse `--gpus all`, and choose the GPUs with DeepSpeed's --include."
        )


def _outside(devices: _Devices, allowed: _Devices) -> str:
    """A whole GPU allows its MIG instances, but an instance allows only itself."""
    others = {name: gpu for name, gpu in devices.items() if not {name, gpu.uuid} & set(allowed)}
    return ",".join(_words(others))


def _words(devices: _Devices) -> tuple[str, ...]:
    return tuple(str(gpu.index) if name == gpu.uuid else name for name, gpu in devices.items())


def _matches(word: str, gpus: Sequence["Gpu"]) -> list[tuple[str, "Gpu"]]:
    """The id to give to CUDA, and the whole GPU. As in CUDA, the start of a UUID is enough."""
    if word.startswith("MIG-GPU-"):  # the form of drivers before 470: MIG-GPU-UUID/1/0
        return [(word, gpu) for gpu in gpus if word.startswith(f"MIG-{gpu.uuid}/")]
    if word.upper().startswith(("GPU-", "MIG-")):
        ids = [(uuid, gpu) for gpu in gpus for uuid in (gpu.uuid, *gpu.mig_uuids)]
        return [(uuid, gpu) for uuid, gpu in ids if uuid.lower().startswith(word.lower())]
    return [(gpu.uuid, gpu) for gpu in gpus if str(gpu.index) == word]


def _find(word: str, gpus: Sequence["Gpu"], option: str) -> tuple[str, "Gpu"]:
    if not (word.isdecimal() or word.upper().startswith(("GPU-", "MIG-"))):
        raise UsageError(
            f"{option}: {word!r} is not a GPU number or UUID. Give a list such as 0,1. "
            f"{_listed(gpus)}"
        )
    if not (found := _matches(word, gpus)):
        raise UsageError(f"{option}: there is no GPU {word}. {_listed(gpus)}")
    if len(found) > 1:
        raise UsageError(f"{option}: {word} matches more than one GPU. {_listed(gpus)}")
    if not (gpu := found[0][1]).uuid:
        raise AgentError(f"{option}: GPU {word} has no UUID ({gpu.problem or 'NVML gives none'}).")
    return found[0]


def _listed(gpus: Sequence["Gpu"]) -> str:
    rows = (f"  {gpu.index}  {gpu.uuid}  {gpu.name or gpu.problem}" for gpu in gpus)
    return "\n".join(["The GPUs here are:", *rows])
