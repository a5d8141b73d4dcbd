"""The tables of timed events in an nsys export, named as `nsys stats` names them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from dsw_agent.report.read.events import Kind
from dsw_agent.report.read.nsys.export import Column, Export, Filter

# By `copyKind`. Old exports lack the table that says this.
_DIRECTIONS = dict(
    enumerate(
        (
            "Unknown",
            "Host-to-Device",
            "Device-to-Host",
            "Host-to-Array",
            "Array-to-Host",
            "Array-to-Array",
            "Array-to-Device",
            "Device-to-Array",
            "Device-to-Device",
            "Host-to-Host",
            "Peer-to-Peer",
            "Unified Host-to-Device",
            "Unified Device-to-Host",
            "Unified Device-to-Device",
        )
    )
)


class Work(NamedTuple):
    table: str
    key: Column  # the integer that tells one name from another
    kind: Callable[[Export, int], Kind]
    size: Column = Column("bytes", 0)
    memories: tuple[Column, ...] = ()  # 0 in one of them is pageable memory


class Calls(NamedTuple):
    table: str
    counted_in: str  # the report's table
    only: Filter | None = None


def call_name(export: Export, string_id: int) -> str:
    return re.sub(r"_v\d{4}$", "", export.string(string_id))


def _copy(_: Export, kind: int) -> Kind:
    return Kind("memory", f"[CUDA memcpy {_DIRECTIONS.get(kind, f'kind {kind}')}]")


WORK = (
    Work(
        "CUPTI_ACTIVITY_KIND_KERNEL",
        Column("demangledName"),
        lambda export, key: Kind("kernels", export.string(key)),
        Column("gridX", 0, times=("gridY", "gridZ")),
    ),
    Work(
        "CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
        Column("graphId"),
        lambda _, key: Kind("graphs", f"[CUDA graph {key}]"),
    ),
    Work(
        "CUPTI_ACTIVITY_KIND_MEMCPY",
        Column("copyKind"),
        _copy,
        Column("bytes"),
        (Column("srcKind", -1), Column("dstKind", -1)),
    ),
    Work(
        "CUPTI_ACTIVITY_KIND_MEMSET",
        Column("value", 0),
        lambda *_: Kind("memory", "[CUDA memset]"),
        Column("bytes"),
    ),
)
CALLS = (
    Calls("CUPTI_ACTIVITY_KIND_RUNTIME", "cuda_api"),
    # The other classes mark where tracing began and ended.
    Calls("OSRT_API", "osrt", ("eventClass", [27])),
)
