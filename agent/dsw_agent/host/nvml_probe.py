"""Prints what NVML says of the GPUs, as JSON.

This is a program of its own because a call into a sick driver can hang or crash, and because the
daemon should not keep the driver open.

The PyPI package `pynvml` can hide NVIDIA's module of the same name. Its old releases return bytes
and lack the newer functions.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

_Value = TypeVar("_Value")

# By value, not by order: Blackwell is above Hopper, and needs the pause.
_ARCHITECTURES = {
    2: "kepler",
    3: "maxwell",
    4: "pascal",
    5: "volta",
    6: "turing",
    7: "ampere",
    8: "ada",
    9: "hopper",
    10: "blackwell",
    11: "dla",
    12: "dla",
    13: "rubin",
}


def probe() -> dict[str, Any]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return {"problem": f"NVML says: {error}"}
    driver = optional(pynvml.nvmlSystemGetDriverVersion)
    return {"gpus": [_describe(index) for index in range(count)], "driver": driver}


def _describe(index: int) -> dict[str, Any]:
    gpu: dict[str, Any] = {"index": index}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu["uuid"] = optional(lambda: pynvml.nvmlDeviceGetUUID(handle)) or ""
        gpu["name"] = optional(lambda: pynvml.nvmlDeviceGetName(handle)) or ""
        gpu["bus_id"] = optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId) or ""
        gpu["mig"] = bool(optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]))
        gpu["mig_uuids"] = _mig_uuids(handle)
        gpu["minor"] = optional(lambda: pynvml.nvmlDeviceGetMinorNumber(handle))
        users = optional(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle))
        gpu["process_count"] = len(users or ())
        gpu["gpm"] = optional(
            lambda: bool(pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice)
        )
        gpu["architecture"] = _architecture(handle)
    except pynvml.NVMLError as error:
        gpu["problem"] = f"NVML says: {error}"
    return gpu


def _architecture(handle: object) -> str:
    try:
        return _ARCHITECTURES.get(pynvml.nvmlDeviceGetArchitecture(handle), "unknown")
    except (pynvml.NVMLError_FunctionNotFound, AttributeError):  # an old driver or pynvml
        major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return "hopper" if major == 9 else "unknown"


def _mig_uuids(handle: object) -> list[str]:
    uuids = []
    for index in range(optional(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)) or 0):
        with contextlib.suppress(pynvml.NVMLError):  # no instance has this index
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            uuids.append(pynvml.nvmlDeviceGetUUID(instance))
    return uuids


def optional(query: Callable[[], _Value]) -> _Value | None:
    """The answer, or None if the GPU, the driver or pynvml does not have one."""
    with contextlib.suppress(pynvml.NVMLError, AttributeError):
        return query()
    return None


if __name__ == "__main__":
    print(json.dumps(probe(), default=bytes.decode))
