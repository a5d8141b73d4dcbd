"""The flags for GPU metrics: the only part of an nsys line that needs the counters."""

from collections.abc import Mapping

from dsw_agent.client.gpus import Selection
from dsw_agent.errors import AgentError, UsageError
from dsw_agent.host.nsys.call import one_line
from dsw_agent.profiling import command, failures
from dsw_agent.profiling.nsys.binary import Nsys, is_complaint, pci_address
from dsw_agent.profiling.nsys.line import Line, Option, split
from dsw_agent.text import say


def is_about_them(option: Option) -> bool:
    return option.name.startswith("gpu-metrics")


def are_wanted(nsys: Nsys, line: Line) -> bool:
    return line.value(nsys.gpu_metrics_flag, "none") != "none"


def check(nsys: Nsys, line: Line) -> None:
    """Refuse only what no pause can fix. Before the pause, busy counters are normal."""
    output = nsys.rehearse([str(option) for option in line.options if is_about_them(option)])
    failure = failures.explain(output)
    if failure and failure.kind == "permission":
        raise AgentError(f"{failure}\nnsys said: {one_line(output)}.")
    if is_complaint(output) and not failure and nsys.finds_no_gpu():
        raise UsageError(f"nsys finds no GPU for --{nsys.gpu_metrics_flag}. Leave that flag out.")


def narrowed(nsys: Nsys, line: Line, gpus: Selection) -> Line:
    """The line with metrics from the slot's GPUs alone, since the others may be someone else's."""
    flag = nsys.gpu_metrics_flag
    asked = line.value(flag, "none")
    if asked in ("none", "cuda-visible") or (value := within(nsys, asked, gpus)) == asked:
        return line
    say(f"--{flag}={asked} becomes --{flag}={value}, so that it takes only this slot's GPUs.")
    others = [option for option in line.options if option.name != flag]
    return line._replace(options=[*others, Option(flag, value)])


def narrowed_command(
    words: list[str], environment: Mapping[str, str], gpus: Selection
) -> list[str]:
    """The same for a command of `run`. Any command but an nsys line with metrics stays as it is."""
    if not any(word.startswith("--gpu-metrics-d") for word in words):
        return words
    try:
        found = command.find(words, {**environment, **gpus.environment})
    except UsageError:
        say("warning: GPU metrics from GPUs outside --gpus can break other people's profiles.")
        return words
    if found.profiler != "nsys" or found.words[1:2] not in (["profile"], ["start"]):
        return words
    nsys = Nsys.find(found.words[0], found.environment)
    line = split(found.words[2:], nsys)
    if (narrow := narrowed(nsys, line, gpus)) == line:
        return words
    return [*found.prefix, *found.words[:2], *map(str, narrow.options), *line.job]


def within(nsys: Nsys, asked: str, gpus: Selection) -> str:
    flag, listed = nsys.gpu_metrics_flag, nsys.gpu_numbers()
    ours = [listed.get(pci_address(bus_id), "") for bus_id in gpus.pci_bus_ids if bus_id]
    if ours and all(ours):
        if asked != "all" and not set(asked.split(",")) <= set(ours):
            raise UsageError(
                f"--{flag}={asked} names a GPU outside --gpus. nsys has its own numbers, and "
                f"for these GPUs they are {','.join(ours)}.\nUse those, or --{flag}=all."
            )
        return ",".join(ours) if asked == "all" else asked
    if nsys.knows_cuda_visible:
        return "cuda-visible"
    raise AgentError(
        f"`nsys profile --{flag}=help` does not list the GPUs of --gpus, so their metrics "
        f"cannot be chosen.\nLeave out --gpus or --{flag}."
    )
