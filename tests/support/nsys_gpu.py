"""Stands in front of a real nsys, and answers for GPUs whose counters AMPerf holds unless paused.

The busy answers are nsys's own, from a real GPU and from the binaries. Everything else is done by
the real nsys. An export of a segment that was started with GPU metrics gains a table of them.

It is run as `nsys_gpu.py FOLDER REAL_NSYS WORDS...`, by the script that `install` writes.
"""

import contextlib
import json
import os
import shlex
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

BUSY_BEFORE_2025 = "GPU Metrics [0]: The sampling hardware unit is already in use."
BUSY = """\
Illegal --gpu-metrics-devices usage.
None of the installed GPUs are supported:

usage: nsys {command} [<args>] [application] [<application args>]
Try 'nsys {command} --help' for more information.
\tAmpere GA100 | NVIDIA A100 PCI[0000:00:06.0] - Already under profiling
See the user guide: https://docs.nvidia.com/nsight-systems/UserGuide/index.html#gpu-metrics"""


def install(
    folder, real, amperf, bus_ids=("00000000:00:06.0",), drops_metrics=False, held_by_amperf=True
):
    """Returns the path of `folder/nsys`. `bus_ids` are the GPUs, in nsys's own order."""
    folder.mkdir(exist_ok=True)
    start_help = subprocess.check_output([real, "start", "--help"], text=True)
    settings = {
        "amperf": str(amperf.folder),
        "bus_ids": bus_ids,
        "drops_metrics": drops_metrics,
        "held_by_amperf": held_by_amperf,
        "old": "--gpu-metrics-devices" not in start_help,
    }
    (folder / "gpu.json").write_text(json.dumps(settings))
    stand_in = shlex.join([sys.executable, "-IS", __file__, str(folder), str(real)])
    (script := folder / "nsys").write_text(
        '#!/bin/sh\ncase "$*" in *--help) ;;\n'
        f'  start*|export*|*--gpu-metrics*) exec {stand_in} "$@"\n'
        f'esac\nexec {shlex.quote(str(real))} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def starts(folder):
    """Each collection that began: its `time`, its `devices` or None, and its `stem` if jobless."""
    path = folder / "starts.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _is_paused(settings):
    pauses = json.loads(Path(settings["amperf"], "record.json").read_text())["pauses"]
    return any(p["ended"] is None and time.time() < p["started"] + p["seconds"] for p in pauses)


def _list_gpus(settings, busy):
    gpus = [
        f"Ampere GA100 | NVIDIA A100 PCI[{bus_id[4:].lower()}]" for bus_id in settings["bus_ids"]
    ]
    if busy and not settings["old"]:
        print("GPU Metrics: None of the installed GPUs are supported:")
        print(*(f"\t{gpu} - Already under profiling" for gpu in gpus), sep="\n")
    else:
        print(f"Possible --gpu-metrics-device{'' if settings['old'] else 's'} values are:")
        print(*(f"\t{number}: {gpu}" for number, gpu in enumerate(gpus)), sep="\n")
        print("\tall: Select all supported GPUs\n\tnone: Disable GPU Metrics [Default]")


def _export(folder, real, words):
    exit_code = subprocess.run([real, *words]).returncode
    output = next((word.partition("=")[2] for word in words if word.startswith("--output=")), None)
    if exit_code or not output or "--type=sqlite" not in words:
        return exit_code
    with contextlib.closing(sqlite3.connect(output)) as database, database:
        query = "SELECT utcEpochNs / 1e9 FROM TARGET_INFO_SESSION_START_TIME"
        (began,) = database.execute(query).fetchone()
        earlier = [start for start in starts(folder) if start["time"] <= began]
        jobless = [start for start in earlier if start["stem"] == Path(words[-1]).stem]
        earlier = jobless or [start for start in earlier if not start["stem"]]
        if earlier and earlier[-1]["devices"]:
            columns = "(rawTimestamp, timestamp, typeId, metricId, value)"
            database.execute(f"CREATE TABLE IF NOT EXISTS GPU_METRICS {columns}")
            database.execute("INSERT INTO GPU_METRICS VALUES (0, 0, 0, 0, 0)")
    return 0


def _main(folder, real, words):
    settings = json.loads((folder / "gpu.json").read_text())
    if words[0] == "export":
        return _export(folder, real, words)
    asked = (word.partition("=")[2] for word in words if word.startswith("--gpu-metrics-device"))
    devices, busy = next(asked, None), settings["held_by_amperf"] and not _is_paused(settings)
    if devices == "help":
        return _list_gpus(settings, busy)
    if devices not in (None, "none") and busy:
        return BUSY_BEFORE_2025 if settings["old"] else BUSY.format(command=words[0])
    if words[0] == "start" or "--trace=none" in words:
        start = {"time": time.time(), "devices": None if settings["drops_metrics"] else devices}
        output = next((word for word in words if word.startswith("--output=")), "")
        start["stem"] = None if words[0] == "start" else Path(output).name
        with (folder / "starts.jsonl").open("a") as file:
            file.write(json.dumps(start) + "\n")
    return os.execv(real, [real, *(w for w in words if not w.startswith("--gpu-metrics"))])


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
