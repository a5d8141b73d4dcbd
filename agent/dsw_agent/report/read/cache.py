"""Keeps summaries in the user's cache folder, so that a second report reads only what is new.

An entry's name comes from all that its summary depends on: the file, the profiler that exports
it, and this package's source. So an old entry is never found. A checksum detects a damaged one.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import typing
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dsw_agent.host.disk import Space
from dsw_agent.report.inputs import needs_converting, profiler_of
from dsw_agent.report.summary import tally
from dsw_agent.report.summary.segment import Summary

MAX_BYTES = 10**9
_HEAD_BYTES = 1 << 16


def key_of(source: Path, *others: str | None) -> str:
    """`others` is whatever else the summary depends on, such as `--step`."""
    digest = hashlib.sha256(_source_code_digest() + ascii(others).encode())
    for file in sorted(source.glob("*.parquet")) if source.is_dir() else [source]:
        digest.update(_identity(file))
        with file.open("rb") as opened:  # some file systems keep times only to the second
            digest.update(opened.read(_HEAD_BYTES))
            opened.seek(max(0, file.stat().st_size - _HEAD_BYTES))
            digest.update(opened.read(_HEAD_BYTES))
    if needs_converting(source) and (program := shutil.which(profiler_of(source) or "")):
        digest.update(_identity(Path(program)))
    return digest.hexdigest()


def has(key: str) -> bool:
    return os.path.isfile(_folder() / key)


def load(key: str) -> Summary | None:
    try:
        entry = memoryview((_folder() / key).read_bytes())
        if entry[:4] != _checksum(key, entry[4:]):
            return None
        summary = msgspec.msgpack.decode(entry[4:], type=Summary, dec_hook=_decode)
    except (OSError, msgspec.DecodeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(_folder() / key)  # the least recently used go first
    return summary


def store(key: str, summary: Summary) -> None:
    """Does nothing if the folder is read-only or its disk is nearly full."""
    folder = _folder()
    payload = msgspec.msgpack.encode(summary, enc_hook=_encode)
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(payload) > min(MAX_BYTES, Space(folder).left()):
            return
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            draft.writelines([_checksum(key, payload), payload])
        os.replace(draft.name, folder / key)
    with contextlib.suppress(OSError):
        total = 0
        for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
            if (total := total + entry.stat().st_size) > MAX_BYTES:
                os.unlink(entry)


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "dsw-agent", "summaries")


def _identity(file: Path) -> bytes:
    status = file.stat()
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return os.fsencode(f"{file.resolve()} {facts}")


@cache
def _source_code_digest() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _checksum(key: str, payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(4, "big")


def _encode(value: Any) -> Any:
    if isinstance(value, tally.Tally):
        return value.stored()
    return value.dtype.str, value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def _decode(wanted: Any, value: Any) -> Any:
    if (typing.get_origin(wanted) or wanted) is tally.Tally:
        return tally.Tally.restored(msgspec.convert(value, tally.Stored, dec_hook=_decode))
    dtype, shape, raw = value
    return np.frombuffer(raw, dtype).reshape(shape)
