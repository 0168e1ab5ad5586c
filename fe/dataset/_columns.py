"""Columns of values. Numbers and text are held in a few flat buffers, which worker processes can share."""

import copy
import enum
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fe.backend._dispatch import framework_name, to_number


class Absent(enum.Enum):
    """The value of a key in a sample that does not have it."""

    VALUE = 0


ABSENT = Absent.VALUE

_NUMERIC = "biufc"


class Reading(NamedTuple):
    """How a column was read, so that other data can be read in the same way."""

    dtype: str
    """A NumPy dtype's name, "str" for text, or "object"."""
    plain: bool = False
    """Numbers are Python's, not NumPy's."""
    parts: tuple[str, ...] = ()
    """For a vector that was a table, the names of its columns."""
    padded: bool = False
    """Some text starts as no number does, as "007" does, so a number cannot stand for it."""
    fill: tuple[Any, ...] = ()
    """The value of missing cells, if they were given one."""
    marks: Mapping[str, Any] = {}
    """The arguments of `CSVDataset` that say which cells are missing."""
    conversion: Mapping[str, Any] = {}
    """Those by which pandas converted it."""
    notation: tuple[str, ...] = ()
    """The file's decimal mark and its marks between thousands, if it showed them."""
    delimiter: str = ""


def are_names(names: Sequence[str]) -> bool:
    """Whether a table's columns have names, and not just the numbers that pandas gives by default."""
    return list(names) != [str(place) for place in range(len(names))]


class Column:
    """The values of one key, and how they were read if that says more than they do."""

    reading: Reading | None = None

    def read_as(self, reading: Reading | None) -> Self:
        """Set `reading`, and return this column."""
        self.reading = reading
        return self

    def __len__(self) -> int:
        raise NotImplementedError

    def get(self, row: int) -> Any:
        """One value, not copied."""
        raise NotImplementedError

    def take(self, rows: np.ndarray) -> np.ndarray | list[Any]:
        """Copies of several values: stacked if they are numbers of one shape, else in a list."""
        return [self.get(row) for row in rows.tolist()]

    def select(self, rows: np.ndarray) -> "Column":
        """A new column of those rows, which can be written without changing this one."""
        raise NotImplementedError

    def put(self, row: int, value: Any) -> "Column":
        """Write one value, and return the column that holds the result: this one, or a more general one."""
        return ObjectColumn([self.get(index) for index in range(len(self))]).put(row, value)


class ArrayColumn(Column):
    """Numbers of one shape. With `plain`, they came as Python numbers and single ones are handed back as such."""

    def __init__(self, values: np.ndarray, plain: bool = False) -> None:
        self.values = values
        self.plain = plain and values.ndim == 1

    def __len__(self) -> int:
        return len(self.values)

    def get(self, row: int) -> Any:
        return self.values.item(row) if self.plain else self.values[row]

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.values.flags.c_contiguous:
            return self.values.take(rows, axis=0)
        return np.ascontiguousarray(self.values[rows])  # np.take would copy the whole column first.

    def select(self, rows: np.ndarray) -> "ArrayColumn":
        return ArrayColumn(self.take(rows), self.plain).read_as(self.reading)

    def put(self, row: int, value: Any) -> Column:
        array = _as_numbers(value)
        if array is None or array.shape != self.values.shape[1:] or self.values.dtype.kind not in _NUMERIC:
            return super().put(row, value)
        if not _fits(array, self.values.dtype):
            self.values = self.values.astype(np.result_type(self.values.dtype, array.dtype))
        self.values[row] = array
        return self


class TextColumn(Column):
    """Strings, as UTF-8 bytes end to end and the offset at which each starts."""

    def __init__(self, data: np.ndarray, offsets: np.ndarray) -> None:
        self.data = data
        self.offsets = offsets
        self.edits: dict[int, str] = {}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "TextColumn":
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]  # File names may hold surrogates.
        offsets = np.zeros(len(encoded) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=offsets[1:])
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get(self, row: int) -> str:
        if row in self.edits:
            return self.edits[row]
        return str(self.data.data[self.offsets[row] : self.offsets[row + 1]], "utf-8", "surrogatepass")

    def take(self, rows: np.ndarray) -> list[str]:
        if self.edits:
            return [self.get(row) for row in rows.tolist()]
        data = self.data.data
        spans = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [str(data[start:end], "utf-8", "surrogatepass") for start, end in spans]

    def select(self, rows: np.ndarray) -> "TextColumn":
        return TextColumn.of(self.take(rows)).read_as(self.reading)

    def put(self, row: int, value: Any) -> Column:
        if not isinstance(value, str):
            return super().put(row, value)
        self.edits[row] = value
        return self


class ObjectColumn(Column):
    """Anything else: arrays of unequal shape, lists of boxes, values that some samples lack."""

    def __init__(self, values: list[Any], is_complete: bool = False) -> None:
        self.values = values
        self.absent = 0 if is_complete else sum(map(operator.is_, values, itertools.repeat(ABSENT)))

    def __len__(self) -> int:
        return len(self.values)

    def get(self, row: int) -> Any:
        return self.values[row]

    def take(self, rows: np.ndarray) -> list[Any]:
        values = [self.values[row] for row in rows.tolist()]
        return [value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value) for value in values]

    def select(self, rows: np.ndarray) -> "ObjectColumn":
        return ObjectColumn([self.values[row] for row in rows.tolist()]).read_as(self.reading)

    def put(self, row: int, value: Any) -> Column:
        filled = (self.values[row] is ABSENT) - (value is ABSENT)
        self.values[row] = _untensored(value)
        self.absent -= filled
        return to_column(self.values) if filled and not self.absent else self


def to_column(values: Any, key: str = "") -> Column:
    """Store an array, a tensor, a list, a pandas Series or an Arrow array in the most compact form that fits."""
    if isinstance(values, Column):
        return values
    if type(values).__module__.startswith("pyarrow"):
        return _from_arrow(values)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _from_list(list(values))
    array = to_number(values) if hasattr(values, "shape") and not isinstance(values, Mapping) else None
    if array is None or array.ndim == 0:
        raise TypeError(
            f"Column {key!r} must be an array, a tensor or a list with one entry per sample, "
            f"but got a {type(values).__name__}."
        )
    if getattr(values, "hasnans", False) and values.dtype.kind in "iu" and values.abs().max() > 2**53:
        return ObjectColumn(values.to_numpy(object, na_value=np.nan).tolist())  # A float would round them.
    column = _from_list(array.tolist()) if array.dtype.kind in "OUT" else ArrayColumn(array)
    names = tuple(map(str, values.columns)) if hasattr(type(values), "columns") else ()
    if isinstance(column, ArrayColumn) and are_names(names) and len(set(names)) == len(names):
        column.reading = Reading(column.values.dtype.name, parts=names)
    return column


def _from_list(values: list[Any]) -> Column:
    kinds = set(map(type, values))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return TextColumn.of(values)
    plain = kinds <= {bool, int, float}
    if not plain:
        values = [_untensored(value) for value in values]
    array = _as_numbers(values)
    return ObjectColumn(values) if array is None else ArrayColumn(array, plain)


def _from_arrow(values: Any) -> Column:
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        values = values.cast(pa.large_string())
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        array = values.to_numpy(zero_copy_only=False)  # A null becomes NaN.
        if pa.types.is_integer(kind) and values.null_count and (np.abs(array) >= 2**53).any():
            return ObjectColumn([np.nan if value is None else value for value in values.to_pylist()])
        return ArrayColumn(array)
    if values.null_count or not len(values) or pa.types.is_map(kind):
        return ObjectColumn(values.to_pylist())
    if pa.types.is_large_string(values.type):
        _, offsets, data = values.buffers()
        starts = np.frombuffer(offsets, np.int64)[values.offset : values.offset + len(values) + 1]
        return TextColumn(np.frombuffer(data or b"", np.uint8), starts)
    if isinstance(values, pa.FixedShapeTensorArray):
        return ArrayColumn(values.to_numpy_ndarray())
    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        inner = _from_arrow(values.flatten())
        if isinstance(inner, ArrayColumn):
            lengths = values.value_lengths().to_numpy()
            if (lengths == lengths[0]).all():
                return ArrayColumn(inner.values.reshape(len(values), lengths[0], *inner.values.shape[1:]))
            return ObjectColumn(list(np.split(inner.values, np.cumsum(lengths)[:-1])))
    return _from_list(values.to_pylist())


def _untensored(value: Any) -> Any:
    return to_number(value) if hasattr(value, "shape") and framework_name(value) else value


def _as_numbers(value: Any) -> np.ndarray | None:
    """`value` as an array, if it is numbers in a regular shape and nothing is lost."""
    leaf = value = _untensored(value)
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if not isinstance(leaf, np.ndarray | np.generic | int | float | complex | list | tuple) or isinstance(leaf, str):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    if array.dtype.kind == "f" and isinstance(leaf, int) and (np.abs(array) > 2**53).any():
        return None  # Whole numbers that a float would round.
    return array if array.dtype.kind in _NUMERIC else None


def _fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` holds these values, give or take the rounding of a float."""
    if np.can_cast(array.dtype, dtype):
        return True
    with np.errstate(all="ignore"):
        if array.dtype.kind == dtype.kind == "f":
            return bool((np.isfinite(array.astype(dtype)) == np.isfinite(array)).all())
        return array.dtype.kind in "iu" and dtype.kind != "b" and bool((array.astype(dtype) == array).all())


def factorize(values: np.ndarray | Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct values, as plain data, and for each value its position among them."""
    if isinstance(values, np.ndarray):
        flat = values.reshape(len(values), -1)
        if flat.shape[1] == 1:
            distinct, codes = np.unique(flat[:, 0], return_inverse=True)
            return distinct.tolist(), codes
        distinct, codes = np.unique(flat, axis=0, return_inverse=True)
        return list(map(tuple, distinct.tolist())), codes.reshape(-1)
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(_hashable(value), len(seen)) for value in values], np.int64)
    return list(seen), codes


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return None if value != value else value
