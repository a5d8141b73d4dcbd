"""The tables of an nsys export, whichever format holds them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from dsw_agent.report.summary.arrays import Integers, Numbering

Filter = tuple[str, Collection[int]]  # a column, and the values that it may have


class Column(NamedTuple):
    name: str
    default: int | None = None  # for a null or an absent column; without one, those are errors
    texts: Numbering[str] | None = None  # turns a column of text into numbers, and null into ""
    near: str | None = None  # an earlier column; the short difference is quicker to read
    times: tuple[str, ...] = ()  # columns that multiply it; the product is quicker to read too


class Export(ABC):
    """A table that is absent has no rows, since nsys omits most empty tables."""

    tables: set[str]

    @abstractmethod
    def has_rows(self, table: str) -> bool: ...

    @abstractmethod
    def rows(self, table: str, *columns: str) -> list[tuple[Any, ...]]:
        """All of a small table. An absent column gives None."""

    @abstractmethod
    def chunks(
        self, table: str, *columns: Column, only: Filter | None = None
    ) -> Iterator[list[Integers]]:
        """A large table as arrays, a part at a time."""

    @abstractmethod
    def _string(self, string_id: int) -> str | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def string(self, string_id: int) -> str:
        found = self._string(string_id)
        return f"[string {string_id}]" if found is None else found

    def value(self, table: str, column: str) -> Any:
        return next(iter(self.rows(table, column)), (None,))[0]


def decoded(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def pids_of(global_ids: Integers) -> Integers:
    """The process within a `globalPid` or `globalTid`."""
    return (global_ids >> 24) & 0xFFFFFF


def tids_of(global_ids: Integers) -> Integers:
    return global_ids & 0xFFFFFF
