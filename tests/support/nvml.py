"""Builds the stub NVML library. Tests that use it need gcc."""

import subprocess
from pathlib import Path
from typing import NamedTuple

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 15, 18
HANGS = -1000


class Gpu(NamedTuple):
    name: str
    architecture: int
    major: int = 0
    gpm: int = 0
    handle_error: int = 0
    mig_instances: int = 0
    number: int | None = None  # in its ids; by default its index, which differs in a container
    # Each of these can also be HANGS, or an error code with a minus sign.
    utilization_percent: int = 80
    memory_used_bytes: int = 2**30
    power_milliwatts: int = 250_000
    process_count: int = 0


A100 = Gpu("NVIDIA A100", 7, 8)
H20 = Gpu("NVIDIA H20", 9, 9, gpm=1)
EIGHT = (A100,) * 8


def uuid(number):
    return f"GPU-{number:x}0c0ffee-1111-2222-3333-444444444444"


def mig_uuid(number, instance):
    return f"MIG-{number:x}{instance:x}c0ffee-5555-6666-7777-888888888888"


def bus_id(number):
    return f"00000000:{0x1A + 0x10 * number:02X}:00.0"


def stub_nvml(folder, *gpus, init=0, old_driver=False):
    """The environment in which pynvml finds these GPUs. `init` is an error, "hang" or "crash"."""
    source, library = Path(__file__).with_name("nvml_stub.c"), folder / "libnvidia-ml.so.1"
    flags = ["-DOLD_DRIVER"] if old_driver else []
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    gpus = [gpu._replace(number=i) if gpu.number is None else gpu for i, gpu in enumerate(gpus)]
    return {
        "LD_LIBRARY_PATH": str(folder),
        "STUB_GPUS": ";".join(":".join(map(str, gpu)) for gpu in gpus),
        "STUB_INIT": str(init),
    }
