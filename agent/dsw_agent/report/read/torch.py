"""Reads a trace of the PyTorch profiler.

A trace can hold paths, the environment and Python frames. Only the fields below are decoded.
"""

import codecs
import gzip
import re
import zlib
from array import array
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Raw, Struct

from dsw_agent.report.inputs import NoTrace, Unreadable
from dsw_agent.report.read.events import Events, Kind, tree_name
from dsw_agent.report.summary.arrays import Integers, Numbering, slices
from dsw_agent.report.summary.segment import Device
from dsw_agent.units import format_size

MAX_BYTES = 3 * 10**9  # the whole file is held in memory

# By `cat`, in its spelling of 2021 and of today.
_WORK = {"Kernel", "kernel", "Memcpy", "gpu_memcpy", "Memset", "gpu_memset"}
_CALLS = {"Runtime", "cuda_runtime", "cuda_driver"}
_RANGES = {"Operator", "cpu_op", "user_annotation"}
_SIDES = {"H": "Host", "D": "Device", "A": "Array", "P": "Peer"}
_YEAR_2001_NS = 10**18


class _Device(Struct, rename="camel"):
    id: int
    name: str = ""
    num_sms: int = 0
    compute_major: int = 0


class _Job(Struct):
    rank: int | None = None


class _Trace(Struct, rename="camel"):
    trace_events: list[Raw] | None = None
    base_time_nanoseconds: int = 0
    device_properties: list[_Device] = []
    distributed_info: _Job | None = None
    host_name: str | None = msgspec.field(default=None, name="host_name")


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: Decimal | None = None  # a double cannot hold the nanoseconds of old traces
    dur: float = 0
    args: Raw = Raw(b"{}")


class _Arguments(Struct, gc=False):
    correlation: int = 0
    device: int = 0
    stream: int = 0
    bytes: int = 0
    grid: tuple[int, int, int] = (0, 0, 0)


def read(path: Path, into: Events) -> None:
    trace = _decode(_content(path))
    rows = _Rows(into.kinds)
    decode = msgspec.json.Decoder(_Event).decode
    raws = trace.trace_events or []
    for number, raw in enumerate(raws):
        try:
            rows.add(decode(raw))
        except (msgspec.DecodeError, ValueError, ArithmeticError) as error:
            raise Unreadable(f"event {number + 1} of traceEvents is broken: {error}") from None
    raws.clear()
    if not (rows.work or rows.calls or rows.ranges):
        raise NoTrace("it is no PyTorch trace: it has no operator, CUDA call or kernel")

    summary = into.summary
    summary.host = trace.host_name
    summary.rank = trace.distributed_info.rank if trace.distributed_info else None
    summary.began_mid_job = summary.ended_mid_job = True
    for each in trace.device_properties:
        into.devices[each.id] = Device(each.name, 0, each.num_sms, each.compute_major)
    first, last = rows.hand_over(into)
    into.recorded, summary.origin_ns, summary.seconds = (first, last), first, (last - first) / 1e9
    if _YEAR_2001_NS < (started_ns := trace.base_time_nanoseconds + first) < 4 * _YEAR_2001_NS:
        summary.started = started_ns / 1e9


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        size = path.stat().st_size
        if file.peek(2)[:2] != b"\x1f\x8b":
            _check_size(size, "it")
            return file.read()
        # The last bytes give the size, unless the file is cut, has several parts or is over 4 GB.
        file.seek(max(size - 4, 0))
        size = int.from_bytes(file.read(), "little")
    try:
        with gzip.open(path) as unzipped:
            content = unzipped.read(size if size <= MAX_BYTES else 0)
            while unzipped.read(1 << 24):
                content = b""
                _check_size(unzipped.tell(), "unzipped, it")
            if not content:
                unzipped.seek(0)
            return content or unzipped.read()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"its gzip data is cut short or damaged ({error})") from None


def _check_size(size: int, subject: str) -> None:
    if size > MAX_BYTES:
        raise Unreadable(
            f"{subject} is over {format_size(MAX_BYTES)}, the limit for a trace. "
            "Record fewer steps, or leave out with_stack=True"
        )


def _decode(content: bytes) -> _Trace:
    skipped = len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8)
    try:
        trace = msgspec.json.decode(memoryview(content)[skipped:], type=_Trace)
    except msgspec.ValidationError as error:
        raise NoTrace(f"it is JSON, but no PyTorch trace ({error})") from None
    except (RecursionError, UnicodeError) as error:
        raise Unreadable(f"its JSON cannot be read ({type(error).__name__})") from None
    except msgspec.DecodeError as error:
        found = re.search(r"\(byte (\d+)\)", str(error))
        line = content.count(b"\n", 0, int(found[1]) + skipped if found else None) + 1
        if found:
            raise Unreadable(f"line {line:,} is broken: {error}") from None
        raise Unreadable(f"it is cut short in line {line:,} (byte {len(content):,})") from None
    if trace.trace_events is None:
        raise NoTrace("it is JSON, but no PyTorch trace: it has no traceEvents")
    return trace


class _Rows:
    """The events as integers, one row after another."""

    def __init__(self, kinds: Numbering[Kind]) -> None:
        self.work: dict[int, array[int]] = defaultdict(lambda: array("q"))  # by GPU
        self.calls: dict[tuple[int | str, ...], array[int]] = defaultdict(lambda: array("q"))
        self.ranges: dict[tuple[int | str, ...], array[int]] = defaultdict(lambda: array("q"))
        self._model_calls: list[tuple[int, int]] = []
        self._operators: set[str] = set()
        self._names = Numbering[str]()
        self._kinds = kinds
        self._arguments = msgspec.json.Decoder(_Arguments).decode

    def add(self, event: _Event) -> None:
        if event.ph != "X" or event.ts is None:
            return
        start = int(event.ts * 1000)
        end = start + round(event.dur * 1000)
        if event.cat in _RANGES:
            if event.cat == "cpu_op":
                self._operators.add(event.name)
            self.ranges[event.pid, event.tid].extend((start, end, self._names[event.name], 0))
        elif event.cat in _CALLS:
            row = start, end, self._names[event.name], self._arguments(event.args).correlation
            self.calls[event.pid, event.tid].extend(row)
        elif event.cat in _WORK:
            args = self._arguments(event.args)
            size = args.bytes or args.grid[0] * args.grid[1] * args.grid[2]
            kind = self._kinds[_kind(event)]
            self.work[args.device].extend((start, end, kind, args.stream, size, args.correlation))
        elif event.name.startswith("nn.Module: "):
            self._model_calls.append((start, end))

    def hand_over(self, into: Events) -> tuple[int, int]:
        """Gives the first and the last moment."""
        work = {gpu: _columns(rows, 6) for gpu, rows in self.work.items()}
        calls = {thread: _columns(rows, 4) for thread, rows in self.calls.items()}
        ranges = {thread: _columns(rows, 4) for thread, rows in self.ranges.items()}
        threads = sorted(ranges | calls, key=lambda each: -len(self.ranges.get(each, ())))
        # A trace is of one process. Its main thread has the process's id, where that is a real id.
        pid = int(found) if threads and (found := str(threads[0][0])).isdecimal() else 1
        own = [thread for thread in threads if str(thread[1]) == str(pid)]
        pid = pid % (1 << 31) or 1
        tids = {thread: pid ^ number for number, thread in enumerate(dict.fromkeys(own + threads))}

        names = list(self._names)
        for gpu, table in work.items():
            for part in slices(table.shape[1]):
                into.add_work(gpu, pid, *table[:, part])
        for thread, (starts, ends, ids, correlations) in calls.items():
            used, places = np.unique(ids, return_inverse=True)
            owners = np.full(len(ids), pid), np.full(len(ids), tids[thread])
            columns = starts, ends, places, *owners, correlations
            into.add_calls("cuda_api", [names[each] for each in used], *columns)
        for thread, table in ranges.items():
            into.add_ranges(pid, tids[thread], names.__getitem__, table)
        into.finish_ranges()
        into.model_calls, into.operators = self._model_calls, set(map(tree_name, self._operators))
        tables = [*work.values(), *calls.values(), *ranges.values()]
        return min(int(t[0].min()) for t in tables), max(int(t[1].max()) for t in tables)


def _columns(rows: "array[int]", width: int) -> Integers:
    table = np.frombuffer(rows, np.int64).reshape(-1, width)
    return table[np.argsort(table[:, 0], kind="stable")].T


def _kind(event: _Event) -> Kind:
    if event.cat in ("Kernel", "kernel"):
        return Kind("kernels", event.name)
    if event.cat in ("Memset", "gpu_memset"):
        return Kind("memory", "[CUDA memset]")
    sides = re.search(r"\b([HDAP])to([HDAP])\b", event.name)
    direction = f"{_SIDES[sides[1]]}-to-{_SIDES[sides[2]]}" if sides else "Unknown"
    return Kind("memory", f"[CUDA memcpy {direction}]", "Pageable" in event.name)
