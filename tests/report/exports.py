"""Writes nsys exports whose right answers are known, for the tests and the benchmark."""

import contextlib
import itertools
import json
import sqlite3
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

EPOCH = 1_780_000_000
PEAK = 2_000_000_000_000
PERIOD_NS = 100_000
METRIC_NAMES = ("DRAM Read Bandwidth [Throughput %]", "DRAM Write Bandwidth [Throughput %]")
KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
MS = 1_000_000


class Export:
    """Makes each table on first use, as nsys does. An existing table keeps its own schema."""

    def __init__(self, path, *, started=EPOCH, seconds=10):
        self.path = path
        self._launches = 0
        self.connection = sqlite3.connect(path, isolation_level=None)
        self.connection.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN;"
            "CREATE TABLE IF NOT EXISTS StringIds (id INTEGER PRIMARY KEY, value TEXT);"
            "DROP TABLE IF EXISTS ANALYSIS_DETAILS;"
            "DROP TABLE IF EXISTS TARGET_INFO_SESSION_START_TIME;"
        )
        self.add("ANALYSIS_DETAILS", duration=round(seconds * 1e9))
        if started is not None:
            self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=round(started * 1e9))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.commit()
        self.connection.close()

    def add(self, table, **columns):
        """Insert rows. Each column is an array, or one value for all rows."""
        self.connection.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(columns)})")
        for _, name, _, required, _, _ in self.connection.execute(f"PRAGMA table_info({table})"):
            if required:
                columns.setdefault(name, 1)
        size = max((len(value) for value in columns.values() if np.ndim(value)), default=1)
        cells = (
            np.asarray(value).tolist() if np.ndim(value) else itertools.repeat(value, size)
            for value in columns.values()
        )
        marks = ", ".join("?" * len(columns))
        self.connection.executemany(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})",
            zip(*cells, strict=True),
        )

    def string(self, text):
        query = self.connection.execute
        known = query("SELECT id FROM StringIds WHERE value = ?", [text]).fetchone()
        return (
            known[0] if known else query("INSERT INTO StringIds VALUES (NULL, ?)", [text]).lastrowid
        )

    def strings(self, texts):
        if isinstance(texts, str):
            return self.string(texts)
        ids = {text: self.string(text) for text in dict.fromkeys(texts)}
        return np.array([ids[text] for text in texts])

    def on_gpu(self, table, starts, durations, *, device=0, pid=100, **columns):
        ends = np.add(starts, durations).tolist()
        self.add(table, start=starts, end=ends, deviceId=device, globalPid=pid << 24, **columns)

    def kernels(self, names, starts, durations, **where):
        ids = self.strings(names)
        self.on_gpu(KERNELS, starts, durations, demangledName=ids, shortName=ids, **where)

    def copies(self, kind, starts, durations, size, **where):
        table = "CUPTI_ACTIVITY_KIND_MEMCPY"
        self.on_gpu(table, starts, durations, copyKind=kind, bytes=size, **where)

    def calls(self, table, names, starts, durations, event_class=27, *, pid=100, tid=None, **more):
        ends = np.add(starts, durations).tolist()
        thread = pid << 24 | (tid or pid)
        ids = self.strings(names)
        self.add(
            table,
            start=starts,
            end=ends,
            nameId=ids,
            eventClass=event_class,
            globalTid=thread,
            **more,
        )

    def launch(self, names, times, starts, durations, *, pid=100, tid=None, device=0):
        """Kernels, with the calls that launched them at `times`."""
        ids = self._launches + 1 + np.arange(np.size(times))
        self._launches += len(ids)
        self.calls(
            CALLS, "cudaLaunchKernel_v7000", times, 1, 1, pid=pid, tid=tid, correlationId=ids
        )
        self.kernels(names, starts, durations, pid=pid, device=device, correlationId=ids)

    def nvtx(self, text, start, end, *, kind=59, domain=0, pid=100, tid=None, registered=False):
        self.add(
            "NVTX_EVENTS",
            start=start,
            end=end,
            eventType=kind,
            text=None if registered else text,
            textId=self.string(text) if registered else None,
            domainId=domain,
            globalTid=pid << 24 | (tid or pid),
        )

    def origin(self, *, host=None, rank=None, session=None):
        variables = ['TOKEN="secret"', *[f'RANK="{rank}"'] * (rank is not None)]
        self.add("META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=variables)
        if session:
            self.add("META_DATA_CAPTURE", name="PROFILING_SESSION_UUID", value=session)
        if host:
            self.add("TARGET_INFO_SYSTEM_ENV", name="Hostname", value=host)

    def gpu(self, number, *, seen_as=None, pid=100):
        self.add("TARGET_INFO_GPU", id=number, memoryBandwidth=PEAK)
        if seen_as is not None:
            self.add("TARGET_INFO_CUDA_DEVICE", gpuId=number, cudaId=seen_as, pid=pid)

    def metrics(self, gpu, times, series):
        """`series` maps each metric's name to its values."""
        type_id = 0x1000100000000 | gpu
        ids = np.roll(np.arange(len(series)), gpu + 1)  # they differ from one GPU to the next
        self.add("TARGET_INFO_GPU_METRICS", typeId=type_id, metricId=ids, metricName=list(series))
        for first in range(0, len(times), 50_000):
            part = slice(first, first + 50_000)
            values = np.column_stack([column[part] for column in series.values()])
            self.add(
                "GPU_METRICS",
                timestamp=np.repeat(times[part], len(ids)),
                typeId=type_id,
                metricId=np.tile(ids, len(values)),
                value=values.ravel(),
            )

    def old_metrics(self, gpu, times, series):
        type_id = 0x1000100000000 | gpu
        fields = json.dumps({"Fields": [{"Name": name} for name in series]})
        self.add("GENERIC_EVENT_TYPES", typeId=type_id, data=fields)
        rows = zip(*series.values(), strict=True)
        data = [json.dumps(dict(zip(series, map(str, row), strict=True))) for row in rows]
        self.add("GENERIC_EVENTS", rawTimestamp=times, timestamp=None, typeId=type_id, data=data)


class Phase(NamedTuple):
    """One part of a training step."""

    ms: object  # one length, or one for each step
    kernels: tuple = ()  # launched in turn; the GPU runs each at once
    launches: int = 10
    busy: float = 0.98  # the share of the phase in which they run
    tid: int | None = None  # launches from this thread, as PyTorch's backward pass does


def train(export, steps, phases, *, seed=0, jitter=0.01, step="step {}", start=MS, **where):
    """Record steps that consist of `phases`, by name. A name that begins with _ has no range."""
    random = np.random.default_rng(seed)
    lengths = np.column_stack([np.broadcast_to(phase.ms, steps) * MS for phase in phases.values()])
    lengths = (lengths * random.lognormal(0, jitter, lengths.shape)).astype(np.int64)
    ends = start + np.cumsum(lengths).reshape(lengths.shape)
    starts = ends - lengths
    pid = where.get("pid", 100)
    if step:
        export.nvtx([step.format(n) for n in range(steps)], starts[:, 0], ends[:, -1], pid=pid)
    for (name, phase), opens, length in zip(phases.items(), starts.T, lengths.T, strict=True):
        if not name.startswith("_"):
            export.nvtx(name, opens + 1, opens + length - 1, pid=pid)
        if phase.kernels:
            each = np.repeat(length // phase.launches, phase.launches)
            times = (
                np.repeat(opens, phase.launches) + np.tile(np.arange(phase.launches), steps) * each
            )
            names = np.tile(np.resize(np.array(phase.kernels, object), phase.launches), steps)
            durations = (each * phase.busy).astype(np.int64)
            export.launch(names, times + 2, times + 4, durations, tid=phase.tid, **where)


def pretend_exported(database, report):
    """Write a report that holds what shows the database to be its export."""
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        for column, value in (("startTime", 1), ("stopTime", 1 << 35)):
            connection.execute(f"ALTER TABLE ANALYSIS_DETAILS ADD {column} DEFAULT {value}")
    report.write_bytes(b"\x08\x01\x10\x80\x80\x80\x80\x80\x01")


def to_parquet(database, folder):
    """The same tables as a folder of Parquet files."""
    folder.mkdir()
    connection = sqlite3.connect(database)
    for (table,) in connection.execute("SELECT name FROM sqlite_master").fetchall():
        rows = connection.execute(f"SELECT * FROM {table}")
        names = [column[0] for column in rows.description]
        parquet.write_table(
            pa.table(list(zip(*rows, strict=True)), names), folder / f"{table}.parquet"
        )
    connection.close()
    return folder


def stream(random, names, until_ns, *, lengths_ns=(5_000, 80_000), pause_ns=30_000):
    """Launches of random kernels, one after another: their names, starts and durations."""
    count = int(until_ns / (sum(lengths_ns) + pause_ns) * 2)
    durations = random.integers(*lengths_ns, count)
    starts = np.cumsum(durations + random.integers(0, pause_ns, count)) - durations
    fits = starts + durations < until_ns
    return random.choice(np.array(names, object), count)[fits], starts[fits], durations[fits]


def sample(random, streams, rates, until_ns, *, metric_names=METRIC_NAMES, periods=(1.02, 2.2)):
    """What a GPU would report, as (times, series), given each name's (read, write) percent."""
    lengths = random.choice(periods, until_ns // PERIOD_NS + 6, p=(0.9, 0.1)) * PERIOD_NS
    edges = np.cumsum(lengths).astype(np.int64) - 3 * PERIOD_NS
    edges = edges[edges < until_ns + 3 * PERIOD_NS]
    series = {}
    for direction, metric in enumerate(metric_names):
        moved = np.zeros(len(edges))
        for names, starts, durations in streams:
            amounts = np.array([rates[name][direction] for name in names]) * durations
            done = np.cumsum(amounts)
            moments = np.column_stack([starts, starts + durations]).ravel()
            moved += np.interp(edges, moments, np.column_stack([done - amounts, done]).ravel())
        exact = np.diff(moved) / np.diff(edges)
        noisy = exact + random.normal(0, 0.5, len(exact)) * (exact > 0)
        series[metric] = noisy.round().clip(0).astype(np.int64)
    return edges[:-1], series
