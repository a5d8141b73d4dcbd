"""Sorts events by GPU and process into a temporary file.

The tables have no index and can be larger than memory. So each is read once, and then memory
holds only what one GPU or one process needs.
"""

import tempfile
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsw_agent.host.disk import Space
from dsw_agent.report.read.space import require

IN_MEMORY_BYTES = 1 << 22

_Place = tuple[int, int, np.dtype[Any]]  # in the file: offset, elements and their type


class Spool:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._size = 0
        self._lock = threading.Lock()  # two threads may read
        self._pieces: dict[Hashable, list[dict[str, _Place]]] = {}

    def close(self) -> None:
        self._file.close()

    def add(self, key: Hashable, **columns: NDArray[Any]) -> None:
        if (size := sum(array.nbytes for array in columns.values())) + self._size > IN_MEMORY_BYTES:
            require(self._space, size)
        piece = {}
        with self._lock:
            self._file.seek(self._size)
            for name, array in columns.items():
                piece[name] = self._size, len(array), array.dtype
                self._size += self._file.write(np.ascontiguousarray(array).data.cast("B"))
        self._pieces.setdefault(key, []).append(piece)

    def pieces(self, key: Hashable, *columns: str) -> Iterator[list[NDArray[Any]]]:
        for piece in self._pieces.get(key, []):
            yield [self._read(*piece[name]) for name in columns]

    def in_order(self, key: Hashable, *columns: str) -> Iterator[list[NDArray[Any]]]:
        """The rows sorted by the first column, a part at a time. Exports are almost in order."""
        pieces = self._pieces.get(key, [])
        firsts = sorted((self._read(*p[columns[0]]).min(), n) for n, p in enumerate(pieces))
        waiting: list[NDArray[Any]] = []
        for place, (_, number) in enumerate(firsts, 1):
            table = [self._read(*pieces[number][name]) for name in columns]
            if waiting and len(waiting[0]):
                table = [np.concatenate(pair) for pair in zip(waiting, table, strict=True)]
            if np.any(table[0][1:] < table[0][:-1]):
                order = np.argsort(table[0], kind="stable")
                table = [column.take(order) for column in table]
            ready = len(table[0])
            if place < len(firsts):  # no later piece has anything before its own first row
                ready = int(np.searchsorted(table[0], firsts[place][0]))
            waiting = [column[ready:] for column in table]
            if ready:
                yield [column[:ready] for column in table]

    def load(self, key: Hashable, column: str) -> NDArray[Any]:
        places = [piece[column] for piece in self._pieces.get(key, [])]
        whole = np.empty(sum(place[1] for place in places), places[0][2] if places else np.int64)
        filled = 0
        for place in places:
            whole[filled : filled + place[1]] = self._read(*place)
            filled += place[1]
        return whole

    def _read(self, offset: int, length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(length * dtype.itemsize), dtype)
