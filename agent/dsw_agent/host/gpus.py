"""Which GPUs there are, whether they need AMPerf paused, and how busy they are."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Callable, Sequence
from subprocess import DEVNULL, PIPE

import msgspec

from dsw_agent.units import format_duration

NVML_TIMEOUT_SECONDS = 20  # a cold driver with eight GPUs takes several seconds

_PROBE = (sys.executable, "-m", f"{__package__}.nvml_probe")
_SAMPLE_SECONDS = 2
_SAMPLER = (sys.executable, "-m", f"{__package__}.nvml_sampler", str(_SAMPLE_SECONDS))
_KILL_SECONDS = 1  # not even SIGKILL ends a process that is stuck in the driver


class Gpu(msgspec.Struct, frozen=True):
    index: int  # NVML's, which nvidia-smi shows
    uuid: str = ""
    name: str = ""
    architecture: str = "unknown"
    gpm: bool | None = None  # Hopper and later have it, so on an older GPU it hints at masking
    problem: str | None = None
    bus_id: str = ""  # such as "00000000:3B:00.0"
    mig: bool = False  # it is in MIG mode, with or without instances
    mig_uuids: tuple[str, ...] = ()
    minor: int | None = None  # the N of /dev/nvidiaN
    process_count: int = 0  # of those that compute on it, in any container


class Inventory(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    problem: str | None = None

    def why_pause(self) -> str | None:
        """None only if all are Hopper. A needless pause costs a gap; a missed one, the profile."""
        if self.problem or not self.gpus:
            return f"the GPUs are unknown ({self.problem or 'NVML lists none'})"
        for gpu in self.gpus:
            if gpu.architecture == "unknown":
                return f"GPU {gpu.index} is not known to be Hopper ({gpu.problem or gpu.name})"
            if gpu.architecture != "hopper":
                return f"GPU {gpu.index} is {gpu.architecture.title()}, not Hopper"
        return None


class Sample(msgspec.Struct, frozen=True):
    """Values by UUID. One that NVML cannot give is left out."""

    utilization_ratio: dict[str, float] = {}
    memory_used_bytes: dict[str, float] = {}
    power_watts: dict[str, float] = {}


def inventory(timeout_seconds: float = NVML_TIMEOUT_SECONDS) -> Inventory:
    """Ask NVML in a child process, and wait. A failure is the result's `problem`."""
    try:
        # `-m` imports from the working folder, which may be anyone's.
        probe = subprocess.Popen(_PROBE, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, cwd="/")
    except OSError as error:
        return _not_started(error)
    try:
        return _read(probe.communicate(timeout=timeout_seconds)[0], probe.returncode)
    except subprocess.TimeoutExpired:
        return _not_answered(timeout_seconds)
    finally:
        if probe.returncode is None:
            probe.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.communicate(timeout=_KILL_SECONDS)


async def detect(timeout_seconds: float = NVML_TIMEOUT_SECONDS) -> Inventory:
    """`inventory` for an event loop. In a thread, a hung driver would delay the daemon's exit."""
    try:
        probe = await _start(*_PROBE)
    except OSError as error:
        return _not_started(error)
    try:
        output, _ = await asyncio.wait_for(probe.communicate(), timeout_seconds)
        return _read(output, probe.returncode)
    except asyncio.TimeoutError:
        return _not_answered(timeout_seconds)
    finally:
        await _kill(probe)


async def watch(uuids: Sequence[str], take: Callable[[Sample], None]) -> str:
    """Pass on samples until cancelled. An empty one ends old values. Returns why NVML failed."""
    try:
        child = await _start(*_SAMPLER, *uuids)
    except OSError as error:
        return f"NVML could not be asked: {error}"
    assert child.stdout
    loop = asyncio.get_running_loop()
    # A timer, since `wait_for` can lose a cancellation before Python 3.12.
    expiry = loop.call_soon(take, Sample())
    try:
        async for line in child.stdout:
            with contextlib.suppress(msgspec.DecodeError):  # the driver's library can print too
                take(msgspec.json.decode(line, type=Sample))
                expiry.cancel()
                expiry = loop.call_later(3 * _SAMPLE_SECONDS, take, Sample())
    finally:
        expiry.cancel()
        await _kill(child)
    take(Sample())
    return "the process that asks NVML has ended"


async def _start(*command: str) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, cwd="/"
    )


async def _kill(child: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError, asyncio.TimeoutError):
        child.kill()
        await asyncio.wait_for(child.communicate(), _KILL_SECONDS)


def _read(output: bytes, exit_code: int | None) -> Inventory:
    try:
        return msgspec.json.decode(output.rstrip().rpartition(b"\n")[2], type=Inventory)
    except msgspec.DecodeError:
        return Inventory(problem=f"the call to NVML crashed with status {exit_code}")


def _not_started(error: OSError) -> Inventory:
    return Inventory(problem=f"NVML could not be asked: {error}")


def _not_answered(timeout_seconds: float) -> Inventory:
    return Inventory(problem=f"NVML did not answer within {format_duration(timeout_seconds)}")
