"""Reads what ran on the GPUs and what the CPU called."""

from functools import cache, partial

import numpy as np

from dsw_agent.report.read.events import Events, Kind
from dsw_agent.report.read.nsys import tables
from dsw_agent.report.read.nsys.export import Column, Export, pids_of, tids_of
from dsw_agent.report.summary.arrays import distinct, groups

_TIMES = Column("start"), Column("end", near="start")


def read(export: Export, into: Events) -> None:
    for work in tables.WORK:
        _read_work(export, work, into)
    for calls in tables.CALLS:
        _read_calls(export, calls, into)


def _read_work(export: Export, work: tables.Work, into: Events) -> None:
    listed = export.rows("TARGET_INFO_CUDA_DEVICE", "pid", "cudaId", "gpuId")
    gpu_of = {(pid, device): gpu for pid, device, gpu in listed}
    known = set(into.devices or into.samples)

    @cache
    def kind_of(key: int) -> Kind:
        return work.kind(export, key >> 1)._replace(pageable=bool(key & 1))

    columns = [*_TIMES, work.key]
    columns += [Column(name, 0) for name in ("globalPid", "deviceId", "streamId", "correlationId")]
    for starts, ends, keys, processes, devices, streams, ids, sizes, *memories in export.chunks(
        work.table, *columns, work.size, *work.memories
    ):
        pageable = np.any([memory == 0 for memory in memories], axis=0)
        kinds = into.kinds.of_ids(keys << 1 | pageable, kind_of)
        for key, rows in groups(pids_of(processes) << 16 | devices & 0xFFFF):
            pid, device = divmod(key, 1 << 16)
            # Events name a process's CUDA device, and metrics name the GPU. The two are the same
            # only if CUDA_VISIBLE_DEVICES and CUDA's own order change nothing.
            gpu = gpu_of.get((pid, device), min(known) if len(known) == 1 else None)
            into.gpus_guessed |= gpu is None and work.kind(export, 0).table != "memory"
            table = (column[rows] for column in (starts, ends, kinds, streams, sizes, ids))
            into.add_work(device if gpu is None else gpu, pid, *table)


def _read_calls(export: Export, calls: tables.Calls, into: Events) -> None:
    name_of = cache(partial(tables.call_name, export))
    columns = *_TIMES, Column("nameId"), Column("globalTid", 0), Column("correlationId", 0)
    for starts, ends, names, threads, ids in export.chunks(calls.table, *columns, only=calls.only):
        present, places = distinct(names)
        table = starts, ends, places, pids_of(threads), tids_of(threads), ids
        into.add_calls(calls.counted_in, list(map(name_of, present)), *table)
