"""Array helpers that the whole summary uses."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Name = TypeVar("Name", bound=Hashable)
Part = TypeVar("Part")

ROWS_PER_CHUNK = 1 << 16


class Numbering(dict[Name, int]):
    """Numbers names 0, 1, 2... as they are first asked for, so that arrays can refer to them."""

    def __missing__(self, name: Name) -> int:
        self[name] = len(self)
        return self[name]

    def of(self, names: Iterable[Name]) -> Integers:
        return np.fromiter(map(self.__getitem__, names), np.int64)

    def of_ids(self, ids: Integers, name_of: Callable[[int], Name]) -> Integers:
        """The same for an export's own ids, which mean something else in the next export."""
        values, positions = distinct(ids)
        return self.of(map(name_of, values))[positions]


def distinct(values: Integers) -> tuple[list[int], Integers]:
    """The distinct values in order, and each element's position among them."""
    least, most = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if len(values) and least == most:
        return [least], np.zeros(len(values), np.int64)
    if most - least < 4 * len(values):
        offsets = np.subtract(values, least, dtype=np.int64)  # ids lie close, so no sort is needed
        present = np.zeros(most - least + 1, bool)
        present[offsets] = True
        return (np.flatnonzero(present) + least).tolist(), (np.cumsum(present) - 1)[offsets]
    found, positions = np.unique(values, return_inverse=True)
    return found.tolist(), positions


def order_by(groups: Integers, values: Integers) -> Integers:
    """The order that sorts by group, then by value. It is fast where long runs are in order."""
    if (packed := _packed(groups, values)) is None:
        return np.lexsort((values, groups))
    return np.argsort(packed[0], kind="stable")


def sorted_by(groups: Integers, values: Integers) -> tuple[Integers, Integers]:
    """Both arrays in that order. It is fast however they lie."""
    if (packed := _packed(groups, values)) is None:
        order = np.lexsort((values, groups))
        return groups[order], values[order]
    keys, bits, least = packed
    keys.sort()
    return keys >> bits, (keys & (1 << bits) - 1) + least


def _packed(groups: Integers, values: Integers) -> tuple[Integers, int, int] | None:
    """One key sorts several times as fast as two. With it, the values' bits and their minimum."""
    if not len(values):
        return None
    least = int(values.min())
    bits = (int(values.max()) - least).bit_length()
    if int(groups.max()).bit_length() + bits > 62:
        return None
    keys = np.left_shift(groups, bits, dtype=np.int64)
    keys += values
    keys -= least
    return keys, bits, least


def sums_by(groups: Integers, values: Integers, size: int) -> Integers:
    """Exact sums, which `bincount` with its floats does not give."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values)
    return sums


def running_total(values: Integers) -> Integers:
    """The sum before each element, and last the sum of all."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals


def slices(length: int) -> Iterator[slice]:
    """Parts of a long array, so that the temporary arrays of a calculation stay small."""
    return (slice(first, first + ROWS_PER_CHUNK) for first in range(0, length, ROWS_PER_CHUNK))


def groups(keys: Integers) -> Iterator[tuple[int, Integers | slice]]:
    """Each distinct key, with the rows that have it."""
    values, places = distinct(keys)
    if len(values) == 1:
        yield values[0], slice(None)
    elif values:
        order = np.argsort(places.astype(np.min_scalar_type(len(values))), kind="stable")
        yield from zip(values, np.split(order, np.cumsum(np.bincount(places))[:-1]), strict=True)


def places_among(edges: Integers, moments: Integers) -> Integers:
    """How many edges lie at or before each moment. It is fast where the moments lie close."""
    if not len(moments):
        return np.empty(0, np.int64)
    first, after = np.searchsorted(edges, [moments.min(), moments.max()], side="right")
    places: Integers = first + np.searchsorted(edges[first:after], moments, side="right")
    return places


def made_ahead(parts: Iterator[Part]) -> Iterator[Part]:
    """A second thread makes each part while the one before is used."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = pool.submit(next, parts, None)
            yield part
