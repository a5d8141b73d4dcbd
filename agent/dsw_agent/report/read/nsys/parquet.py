"""Reads an nsys export that is a folder of Parquet tables."""

import contextlib
from collections.abc import Iterator
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from dsw_agent.report.inputs import Unreadable
from dsw_agent.report.read.nsys.export import Column, Export, Filter, decoded
from dsw_agent.report.summary import arrays
from dsw_agent.report.summary.arrays import Integers


class ParquetExport(Export):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tables = {file.stem for file in folder.glob("*.parquet")}

    def close(self) -> None:
        pa.default_memory_pool().release_unused()

    def has_rows(self, table: str) -> bool:
        if table not in self.tables:
            return False
        with self._open(table) as file:
            return bool(file.metadata.num_rows)

    def rows(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        if table not in self.tables:
            return []
        with self._open(table) as file:
            whole = file.read([name for name in columns if name in file.schema_arrow.names])
            absent = [None] * file.metadata.num_rows
            lists = (_listed(whole[c]) if c in whole.column_names else absent for c in columns)
            return list(zip(*lists, strict=True))

    def chunks(
        self, table: str, *columns: Column, only: Filter | None = None
    ) -> Iterator[list[Integers]]:
        if table not in self.tables:
            return
        texts = [column.name for column in columns if column.texts is not None]
        with self._open(table, read_dictionary=texts) as file:
            present = file.schema_arrow.names
            for column in columns:
                if column.default is None and column.name not in present:
                    raise Unreadable(f"its table {table} has no column {column.name}")
            names = {name for column in columns for name in (column.name, *column.times)}
            names = (names | ({only[0]} if only else set())) & set(present)
            size = 2 * arrays.ROWS_PER_CHUNK
            for batch in file.iter_batches(size, columns=sorted(names), use_threads=False):
                chunk = [_product(table, batch, column) for column in columns]
                if only:
                    values = _integers(table, batch, Column(only[0], -1))
                    rows = np.flatnonzero(np.logical_or.reduce([values == v for v in only[1]]))
                    chunk = [array[rows] for array in chunk]
                if len(chunk[0]):
                    yield chunk

    def _string(self, string_id: int) -> str | None:
        return self._strings.get(string_id)

    @cached_property
    def _strings(self) -> dict[int, str]:
        return dict(self.rows("StringIds", "id", "value"))

    @contextlib.contextmanager
    def _open(self, table: str, **options: Any) -> Iterator[Any]:
        try:
            # Python opens it, since Arrow cannot open a name that is not UTF-8. The small buffer
            # keeps memory low even if a whole table is one row group.
            with (self._folder / f"{table}.parquet").open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, **options)
        except (pa.ArrowException, KeyError) as error:
            raise Unreadable(f"its table {table} is truncated or damaged ({error})") from None


def _listed(array: Any) -> list[Any]:
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return list(array.to_pylist())
    # A job's names are any bytes, and nsys writes them as they are.
    binary = pa.binary() if pa.types.is_string(array.type) else pa.large_binary()
    parts = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    raws = (raw for part in parts for raw in part.view(binary).to_pylist())
    return [None if raw is None else decoded(raw) for raw in raws]


def _product(table: str, batch: Any, column: Column) -> Integers:
    factors = column, *(Column(name, 1) for name in column.times)
    product: Integers = reduce(np.multiply, (_integers(table, batch, each) for each in factors))
    return product


def _integers(table: str, batch: Any, column: Column) -> Integers:
    array = batch.column(column.name) if column.name in batch.schema.names else None
    if array is None or array.null_count == len(array):
        fill = column.default if column.texts is None else column.texts[""]
        if fill is not None:
            return np.full(batch.num_rows, fill, np.int64)
    assert array is not None
    if column.texts is not None:
        numbers = column.texts.of([*_listed(array.dictionary), ""])
        places: Integers = array.indices.fill_null(len(numbers) - 1).to_numpy()
        return numbers[places]
    if array.null_count:
        if column.default is None:
            raise Unreadable(f"its table {table} has rows with missing values")
        array = array.cast(pa.int64(), safe=False).fill_null(column.default)
    if not pa.types.is_integer(array.type):
        raise Unreadable(f"its table {table} has no integers in the column {column.name}")
    integers: Integers = array.to_numpy().astype(np.int64, copy=False)
    return integers
