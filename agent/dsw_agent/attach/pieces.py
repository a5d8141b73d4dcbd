"""`piece-N.json.gz`: what was seen in up to a minute. Users keep these, so fields are only added.

A piece holds no command line, environment, variable or thread name. Times are Unix times.
"""

import gzip
import os
import zlib
from pathlib import Path

import msgspec

from dsw_agent.errors import UsageError

FORMAT = 1
UNKNOWN = -1  # for a stack: the thread could not be read, or runs no Python
ROOT = -1  # the caller of an outermost frame

_LARGEST_BYTES = 1 << 27


class Frame(msgspec.Struct, frozen=True, array_like=True):
    function: str
    file: str  # short: `train.py`, or `torch/nn/modules/module.py`
    line: int
    own: bool  # the user's code, and not a library's


class Process(msgspec.Struct, frozen=True):
    pid: int
    rank: int | None = None  # a helper has that of the process that it works for
    gpus: tuple[int, ...] = ()  # those that it may use, as nvidia-smi numbers them; () if unknown
    is_helper: bool = False  # a loader's worker, a launcher and the like


class Thread(msgspec.Struct):
    """From `times_us[i]` after `started`, it was seen in `stacks[i]`. The last is UNKNOWN."""

    pid: int
    number: int  # 0 for the main thread
    rate: int  # samples a second, at random moments
    started: float
    times_us: list[int]
    stacks: list[int]


class Gpu(msgspec.Struct):
    """NVML's readings. None where it gave none."""

    number: int
    uuid: str = ""
    bus_id: str = ""
    name: str = ""
    utilization_percent: list[int | None] = []
    memory_mib: list[int | None] = []
    power_watts: list[int | None] = []


class Piece(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    started: float
    ended: float
    processes: list[Process] = []
    reading_times: list[float] = []
    gpus: list[Gpu] = []
    frames: list[Frame] = []
    # Stack i is the frame `innermost[i]`, called from the earlier stack `callers[i]`.
    innermost: list[int] = []
    callers: list[int] = []
    threads: list[Thread] = []


class _Header(msgspec.Struct):
    format: int


def paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("piece-*.json.gz"))


def encode(piece: Piece) -> bytes:
    return gzip.compress(msgspec.json.encode(piece), compresslevel=6, mtime=0)


def save(folder: Path, number: int, data: bytes) -> None:
    """Atomically, since `report` may be reading the run."""
    name = f"piece-{number:06}.json.gz"
    draft = folder / f".{name}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> Piece:
    try:
        with gzip.open(path) as file:
            text = file.read(_LARGEST_BYTES)
        if (found := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            message = f"{path} has format {found}, from a newer dsw-agent. Upgrade this one."
            raise UsageError(message, "too_new")
        piece = msgspec.json.decode(text, type=Piece)
    except (OSError, EOFError, zlib.error, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not _is_whole(piece):
        raise UsageError(f"cannot read {path}: its parts do not fit together")
    return piece


def _is_whole(piece: Piece) -> bool:
    readings = [(gpu.utilization_percent, gpu.memory_mib, gpu.power_watts) for gpu in piece.gpus]
    pids, count = {process.pid for process in piece.processes}, len(piece.callers)
    return (
        all(len(values) == len(piece.reading_times) for gpu in readings for values in gpu)
        and len(piece.innermost) == count
        and all(0 <= frame < len(piece.frames) for frame in piece.innermost)
        and all(ROOT <= caller < stack for stack, caller in enumerate(piece.callers))
        and all(
            thread.pid in pids
            and thread.rate > 0
            and len(thread.times_us) == len(thread.stacks) > 0
            and UNKNOWN <= min(thread.stacks) <= max(thread.stacks) < count
            for thread in piece.threads
        )
    )
