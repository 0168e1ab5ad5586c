"""Some samples, held by key: stacked where they are regular, listed where they are not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.nest import map_leaves

Column = np.ndarray | list[Any]

_IMMUTABLE = (str, bytes, int, float, np.generic, type(None))


class SampleBlock:
    """One column per key, and the position in the epoch of each row, in ascending order."""

    __slots__ = ("columns", "positions")

    def __init__(self, columns: dict[str, Column], positions: np.ndarray) -> None:
        self.columns = columns
        self.positions = positions

    @classmethod
    def of_one(cls, sample: Mapping[str, Any], position: int = 0) -> "SampleBlock":
        """A block of one sample."""
        return cls({key: [value] for key, value in sample.items()}, np.array([position]))

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, rows: np.ndarray | slice) -> "SampleBlock":
        """The rows picked by a slice or a mask."""
        if isinstance(rows, slice):
            return SampleBlock({key: column[rows] for key, column in self.columns.items()}, self.positions[rows])
        if rows.all():
            return SampleBlock(dict(self.columns), self.positions)
        picked = np.flatnonzero(rows)
        return SampleBlock({key: _pick(column, picked) for key, column in self.columns.items()}, self.positions[picked])

    def only(self, keys: Iterable[str]) -> "SampleBlock":
        """The columns among `keys`."""
        return SampleBlock({key: column for key, column in self.columns.items() if key in keys}, self.positions)

    def samples(self, keys: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """A dict per row, of all keys or of those among `keys`."""
        columns = {key: rows_of(column) for key, column in self.columns.items() if keys is None or key in keys}
        return [{key: column[row] for key, column in columns.items()} for row in range(len(self))]


def rows_of(column: Column) -> list[Any]:
    """The values of a column. Text comes as `str`."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "USOT":
        return column.tolist()
    return list(column)


def stack(column: Column) -> np.ndarray | None:
    """A column as one numeric array, if that changes no sample's shape or type."""
    if isinstance(column, np.ndarray) and column.dtype.kind != "O":
        return column
    try:
        arrays = [np.asarray(value) for value in column]
    except ValueError:
        return None
    if arrays[0].dtype.kind not in "biufc" or not _alike(arrays, 0):
        return None
    return np.array(arrays)


def merge(blocks: Sequence[SampleBlock]) -> SampleBlock:
    """The rows of all `blocks`, by position, with the keys that they all have."""
    blocks = [block for block in blocks if len(block)] or blocks[:1]
    if len(blocks) == 1:
        return blocks[0]
    positions = np.sort(np.concatenate([block.positions for block in blocks]))
    places = [np.searchsorted(positions, block.positions) for block in blocks]
    columns: dict[str, Column] = {}
    for key in blocks[0].columns:
        if all(key in block.columns for block in blocks):
            columns[key] = _scatter([block.columns[key] for block in blocks], places, len(positions))
    return SampleBlock(columns, positions)


def own(value: Any) -> Any:
    """A copy of `value` that can be written to without changing the original."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "O":
            return objects([own(item) for item in value.flat]).reshape(value.shape)
        return value.copy()
    if isinstance(value, list | tuple | dict):
        return map_leaves(own, value)
    return value.copy() if callable(getattr(value, "copy", None)) else value


def objects(values: Sequence[Any]) -> np.ndarray:
    """A one-dimensional array that holds `values` as they are."""
    return np.fromiter(values, object, len(values))


def _pick(column: Column, rows: np.ndarray) -> Column:
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows.tolist()]


def _alike(arrays: Sequence[Any], axis: int) -> bool:
    first = arrays[0]
    return all(
        isinstance(array, np.ndarray) and array.dtype == first.dtype and array.shape[axis:] == first.shape[axis:]
        for array in arrays
    )


def _scatter(parts: Sequence[Any], places: Sequence[np.ndarray], count: int) -> Column:
    if _alike(parts, 1):
        stacked = np.empty((count, *parts[0].shape[1:]), parts[0].dtype)
        for part, rows in zip(parts, places, strict=True):
            stacked[rows] = part
        return stacked
    listed: list[Any] = [None] * count
    for part, rows in zip(parts, places, strict=True):
        for value, row in zip(rows_of(part), rows.tolist(), strict=True):
            listed[row] = value
    return listed
