"""Reads an nsys export in SQLite, without writing to it or beside it."""

import contextlib
import itertools
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dsw_agent.report.inputs import Unreadable
from dsw_agent.report.read.nsys.export import Column, Export, Filter, decoded
from dsw_agent.report.summary import arrays
from dsw_agent.report.summary.arrays import Integers

THREADS = 2  # SQLite works without Python's lock, so they read ahead while a chunk is summed


class SqliteExport(Export):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection = self._connect(decoded)
        self._readers = [self._connect(bytes) for _ in range(THREADS + 1)]  # one for each chunk
        self.tables = {name for (name,) in self._query("SELECT name FROM sqlite_master")}
        # SQLite notices missing pages by itself, but reads a cut last page as zeros.
        ((page_size,),) = self._query("PRAGMA page_size")
        if path.stat().st_size % page_size:
            raise Unreadable("the database is truncated")

    def close(self) -> None:
        for connection in (self._connection, *self._readers):
            connection.close()

    def has_rows(self, table: str) -> bool:
        return table in self.tables and bool(self._query(f"SELECT 1 FROM {table} LIMIT 1"))

    def rows(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        if table not in self.tables:
            return []
        present = self._columns(table)
        listed = ", ".join(name if name in present else "NULL" for name in columns)
        return self._query(f"SELECT {listed} FROM {table}")

    def chunks(
        self, table: str, *columns: Column, only: Filter | None = None
    ) -> Iterator[list[Integers]]:
        if table not in self.tables:
            return
        present = self._columns(table)
        # A list as text is parsed three times as fast as one Python object for each cell.
        asked = [c for c in columns if c.texts is None and (c.name in present or c.default is None)]
        lists = ", ".join(f"group_concat({_integer(c, present)})" for c in asked)
        wanted = " OR ".join(f"{only[0]} = {int(value)}" for value in only[1]) if only else "1"
        sources = (f"FROM {table} WHERE {span} AND ({wanted})" for span in self._spans(table))
        with ThreadPoolExecutor(THREADS) as pool:
            ahead: deque[tuple[str, Future[list[Integers]]]] = deque()
            for source, reader in zip(sources, itertools.cycle(self._readers)):
                query = f"SELECT {lists} {source}"
                ahead.append((source, pool.submit(_integers, reader, table, query)))
                if len(ahead) > THREADS:
                    yield from self._completed(columns, asked, *ahead.popleft())
            while ahead:
                yield from self._completed(columns, asked, *ahead.popleft())

    def _completed(
        self,
        columns: tuple[Column, ...],
        asked: list[Column],
        source: str,
        integers: Future[list[Integers]],
    ) -> Iterator[list[Integers]]:
        """With the columns of text, and those that the table lacks."""
        found = dict(zip((column.name for column in asked), integers.result(), strict=True))
        if not (size := len(found[asked[0].name])):
            return
        for name, default, texts, near, _ in columns:
            if texts is not None:
                rows = self._query(f"SELECT coalesce(CAST({name} AS TEXT), '') {source}")
                found[name] = texts.of(text for (text,) in rows)
            elif name not in found:
                found[name] = np.full(size, default)
            elif near:
                found[name] += found[near]
        yield [found[column.name] for column in columns]

    def _spans(self, table: str) -> Iterator[str]:
        ((first,),) = self._query(f"SELECT min(rowid) FROM {table}")
        while first is not None:
            after = first + arrays.ROWS_PER_CHUNK
            yield f"rowid >= {first} AND rowid < {after}"
            ((first,),) = self._query(f"SELECT min(rowid) FROM {table} WHERE rowid >= {after}")

    def _string(self, string_id: int) -> str | None:
        found = self._query(f"SELECT value FROM StringIds WHERE id = {int(string_id)}")
        return found[0][0] if found else None

    def _columns(self, table: str) -> dict[str, tuple[bool, bool]]:
        """With whether the schema promises integers, and a value in every row."""
        listed = self._query(f"PRAGMA table_info({table})")
        return {name: (kind == "INTEGER", bool(required)) for _, name, kind, required, *_ in listed}

    def _query(self, query: str) -> list[Any]:
        return _run(self._connection, query)

    def _connect(self, text_factory: Callable[[bytes], object]) -> sqlite3.Connection:
        # `immutable` takes no lock and makes no journal, so read-only and network folders work.
        self._path.open("rb").close()  # for an error that names the cause
        uri = f"{self._path.as_uri()}?mode=ro&immutable=1"
        connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
        connection.text_factory = text_factory
        return connection


def _integers(connection: sqlite3.Connection, table: str, query: str) -> list[Integers]:
    (texts,) = _run(connection, query)
    with contextlib.suppress(ValueError):
        parsed = [_parsed(text or b"") for text in texts]
        if len(set(map(len, parsed))) == 1:  # a list leaves a null out
            return parsed
    raise Unreadable(f"its table {table} has rows with missing values")


def _parsed(text: bytes) -> Integers:
    """A process, a GPU or a stream is often the same in all rows, and then the text repeats."""
    width = text.find(b",") + 1
    if width and (len(text) + 1) % width == 0 and text.startswith(memoryview(text)[width:]):
        return np.full((len(text) + 1) // width, int(text[: width - 1]))
    return np.fromstring(text, np.int64, sep=",")


def _integer(column: Column, promises: dict[str, tuple[bool, bool]]) -> str:
    """Each function costs as much as reading the value, so only those that are needed."""
    is_integer, is_required = promises.get(column.name, (False, False))
    value = column.name if is_integer else f"CAST({column.name} AS INTEGER)"
    if not is_required and column.default is not None:
        value = f"coalesce({value}, {column.default})"
    for factor in promises.keys() & column.times:
        value += f" * {_integer(Column(factor, 1), promises)}"
    return f"{value} - {_integer(Column(column.near), promises)}" if column.near else value


def _run(connection: sqlite3.Connection, query: str) -> list[Any]:
    try:
        return connection.execute(query).fetchall()
    except sqlite3.OperationalError as error:
        raise Unreadable(f"cannot read it as an nsys export ({error})") from None
    except sqlite3.DatabaseError as error:
        raise Unreadable(f"it is truncated, damaged or no SQLite export ({error})") from None
