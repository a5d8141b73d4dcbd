"""Sums by name and by block, of events that come a part at a time."""

from collections.abc import Callable

import numpy as np

from dsw_agent.report.summary.arrays import Integers, Numbering
from dsw_agent.report.summary.segment import Blocks

MAX_NAMES = 1000  # those with the most time


class Sums:
    def __init__(self, width: int, *columns: str) -> None:
        self._keys = Numbering[int]()
        self._tables = {column: np.zeros((0, width), np.int64) for column in columns}

    def add(self, keys: Integers, places: Integers, **values: Integers | int) -> None:
        rows = self._keys.of_ids(keys, int)
        for column, table in self._tables.items():
            if len(table) < len(self._keys):
                more = np.zeros((len(self._keys) * 5 // 4 - len(table), table.shape[1]), np.int64)
                table = self._tables[column] = np.concatenate([table, more])
            if column in values:
                np.add.at(table.reshape(-1), rows * table.shape[1] + places, values[column])

    def blocks(self, name_of: Callable[[int], str]) -> Blocks:
        totals = self._tables["total"][: len(self._keys)].sum(axis=1)
        rows = np.argsort(-totals, kind="stable")[:MAX_NAMES]
        keys = list(self._keys)
        columns = {column: table[rows] for column, table in self._tables.items()}
        return Blocks([name_of(keys[row]) for row in rows], columns)
