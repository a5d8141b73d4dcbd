"""What `profile` cannot do with ncu. It is all found before a pause is spent."""

import re
from collections.abc import Mapping

from dsw_agent.client.gpus import Selection
from dsw_agent.errors import UsageError
from dsw_agent.profiling.command import Command, run_suggestion
from dsw_agent.profiling.ncu.line import Line
from dsw_agent.profiling.options import Options
from dsw_agent.units import format_size

_LEAST_DISK_BYTES = 1_000_000  # one launch with `--set full` can take most of this
_CANNOT_DETACH = "ncu cannot start and stop recording while a job runs"
_NSYS_ONLY = {
    "segment": f"{_CANNOT_DETACH}. Use --relaunch, or ncu's --launch-count",
    "every": f"{_CANNOT_DETACH}. Choose launches with ncu's --launch-skip and --launch-count",
    "on_demand": f"{_CANNOT_DETACH}. Choose launches with ncu's --nvtx-include",
    "trace_only": "ncu always needs the counters",
    "name": "`runs`, `capture` and `stop` control nsys runs only. Name the folder with --out",
    "detach": "an ncu run ends with its command line. Start it under nohup or tmux",
}
_STARTS_NO_JOB = ("help", "version", "import", "section-folder-restore", "list-", "query-")

# With any value but the harmless one, a skip would not mean "the launches already recorded".
_ONE_SEQUENCE = {
    "replay-mode": ("kernel", "only kernel replay finishes one launch before the next"),
    "filter-mode": ("global", "ncu then keeps several counts, and takes only one skip"),
    "graph-profiling": ("node", "a result is then a whole graph, and a skip counts launches"),
    "kernel-id": (None, "ncu refuses a skip beside it; filter with --kernel-name"),
    "communicator": ("none", "several processes launch in no fixed order"),
    "mps": ("none", "several processes launch in no fixed order"),
}


def check_options(options: Options) -> None:
    for field, reason in _NSYS_ONLY.items():
        if getattr(options, field) != Options._field_defaults[field]:
            raise UsageError(f"--{field.replace('_', '-')} is for nsys: {reason}.")
    if (most := options.max_disk) is not None and most < _LEAST_DISK_BYTES:
        least = format_size(_LEAST_DISK_BYTES)
        raise UsageError(f"--max-disk {format_size(most)} is too small: give {least} or more.")


def check_line(found: Command, line: Line) -> None:
    for setting in line.settings:
        if setting.name.startswith(_STARTS_NO_JOB) and not setting.name.startswith("import-"):
            raise UsageError(f"ncu --{setting.name} profiles nothing. Run it without dsw-agent.")
        if setting == ("clock-control", "reset"):
            raise UsageError(f"ncu {setting} profiles nothing. Run it without dsw-agent.")
        if setting.name == "mode" and setting.value != "launch-and-attach":
            other = run_suggestion(found.prefix, found.words)
            raise UsageError(f"`profile` does not support {setting}. Use `run`:\n  {other}")
        if setting.name == "open-in-ui":
            raise UsageError("--open-in-ui would hold the slot. Open the report afterwards.")


def check_devices(values: Mapping[str, str | None], gpus: Selection | None) -> None:
    """Inside the slot, CUDA numbers its GPUs from 0."""
    numbers = re.findall(r"[0-9]{1,9}", values.get("devices") or "")
    if gpus and any(int(number) >= len(gpus.devices) for number in numbers):
        raise UsageError(
            f"ncu's --devices={values['devices']} names a GPU that the job will not see. With "
            f"--gpus it sees only {len(gpus.devices)}, numbered from 0.\nLeave out --devices."
        )


def kills(values: Mapping[str, str | None]) -> bool:
    """Whether the line asks ncu to end the job after its last launch."""
    return str(values.get("kill", "no")).lower() not in ("no", "off", "0", "false")


def why_no_relaunch(values: Mapping[str, str | None]) -> str | None:
    for name, (harmless, reason) in _ONE_SEQUENCE.items():
        if values.get(name, harmless) != harmless:
            return f"--relaunch cannot work with --{name}={values[name]}: {reason}."
    if "kill" in values and not kills(values):
        return f"--relaunch ends the job after each range, so remove --kill={values['kill']}."
    return None
