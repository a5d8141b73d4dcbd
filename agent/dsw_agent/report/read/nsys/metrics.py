"""Reads the GPU metrics, in either form that nsys has stored them in."""

import json
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dsw_agent.report.inputs import Unreadable
from dsw_agent.report.model import BUSY, METRICS, PCIE
from dsw_agent.report.read.nsys.export import Column, Export
from dsw_agent.report.read.spool import Spool
from dsw_agent.report.summary.arrays import Integers, groups
from dsw_agent.report.summary.samples import Samples

_DRAM = "(?:DRAM|VRAM|GPU Memory) {} (?:Throughput|Bandwidth)"
_TENSOR = "Tensor Active(?: / FP16 Active)?|SM Tensor Pipe Active"
_NAMES = ("SMs? Active", f"(?:{_TENSOR})", _DRAM.format("Read"), _DRAM.format("Write"))
_NAMES_IF_ALONE = ("GR Active", "PCIe RX Throughput", "PCIe TX Throughput")
# The same names with another unit in brackets are not percentages, and must not match.
_PATTERNS = {
    metric: re.compile(rf"{name}(?: \[Throughput %\])?", re.IGNORECASE)
    for metric, name in zip((*METRICS, BUSY, *PCIE), _NAMES + _NAMES_IF_ALONE, strict=True)
}
_LOST = -1


class Metrics:
    def __init__(self, export: Export, spool: Spool, alone: bool) -> None:
        """`alone` says that there are no kernels and copies, so that more metrics are needed."""
        self._spool = spool
        # By type, then by metric: its id, or its JSON key in the old form. Ids differ from one
        # recording to the next, so only the names can tell.
        self._keys: dict[int, dict[str, int | str]] = {}
        for type_id, key, name in _metric_names(export):
            for metric, pattern in _PATTERNS.items():
                if (alone or metric in METRICS) and pattern.fullmatch(name or ""):
                    self._keys.setdefault(type_id, {})[metric] = key
        self._types = {type_id & 0xFF: type_id for type_id in self._keys}
        if self._keys:
            (self._scan if "GPU_METRICS" in export.tables else self._scan_json)(export)

    @property
    def gpus(self) -> list[int]:
        return sorted(self._types)

    def load(self, gpu: int) -> Samples | None:
        if (type_id := self._types.get(gpu)) is None:
            return None
        key = "samples", type_id
        times = self._spool.load(key, "time")
        if not len(times):
            return None
        # They come out of order, and a sample's metrics can be in different records.
        order = np.argsort(times, kind="stable")
        times = times[order]
        first = np.flatnonzero(np.concatenate([[True], times[1:] != times[:-1]]))
        values = {
            metric: np.maximum.reduceat(self._spool.load(key, metric)[order], first)
            for metric in self._keys[type_id]
        }
        del order
        values = {metric: column for metric, column in values.items() if column.max() != _LOST}
        whole = np.logical_and.reduce([column != _LOST for column in values.values()])
        if np.count_nonzero(whole) < 2:
            return None
        return Samples(times[first[whole]], {m: column[whole] for m, column in values.items()})

    def _scan(self, export: Export) -> None:
        wanted = {int(key) for keys in self._keys.values() for key in keys.values()}
        columns = map(Column, ("typeId", "metricId", "timestamp", "value"))
        for types, *rest in export.chunks("GPU_METRICS", *columns, only=("metricId", wanted)):
            for type_id, rows in groups(types):
                if type_id in self._keys:
                    self._add(type_id, *(column[rows] for column in rest))

    def _add(self, type_id: int, ids: Integers, times: Integers, values: Integers) -> None:
        """Turn rows of one value each into rows of one time each."""
        new = np.concatenate([[True], times[1:] != times[:-1]])
        places = np.cumsum(new) - 1
        columns = {}
        for metric, metric_id in self._keys[type_id].items():
            rows = np.flatnonzero(ids == metric_id)
            columns[metric] = np.full(places[-1] + 1, _LOST, np.int16)
            columns[metric][places[rows]] = _percents(values[rows])
        self._spool.add(("samples", type_id), time=times[new], **columns)

    def _scan_json(self, export: Export) -> None:
        for type_id, keys in self._keys.items():
            # Only SQLite exports are this old. The keys matched `_PATTERNS`, so they hold no quote.
            columns = [Column(f"""json_extract(data, '$."{key}"')""") for key in keys.values()]
            for times, *values in export.chunks(
                "GENERIC_EVENTS", Column("rawTimestamp"), *columns, only=("typeId", [type_id])
            ):
                percents = dict(zip(keys, map(_percents, values), strict=True))
                self._spool.add(("samples", type_id), time=times, **percents)


def _percents(values: Integers) -> NDArray[np.int16]:
    return values.clip(0, np.iinfo(np.int16).max).astype(np.int16)


def _metric_names(export: Export) -> Iterator[tuple[int, int | str, str]]:
    if "GPU_METRICS" in export.tables:
        yield from export.rows("TARGET_INFO_GPU_METRICS", "typeId", "metricId", "metricName")
    elif "GENERIC_EVENTS" in export.tables:
        for type_id, data in export.rows("GENERIC_EVENT_TYPES", "typeId", "data"):
            try:
                names = [field["Name"] for field in json.loads(data or "{}").get("Fields", [])]
            except (ValueError, LookupError, AttributeError, TypeError):
                raise Unreadable("its table GENERIC_EVENT_TYPES is damaged") from None
            yield from ((type_id, name, name) for name in names)
