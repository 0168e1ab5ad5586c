"""A column's values as one array of the right type and shape, or an error that names the column."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fe._core.errors import DataError
from fe._core.seeds import SampleRandom
from fe.distribute._tables.columns import Column
from fe.op.numpyop.numpyop import BatchedOp

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray, pa.LargeListViewArray)
_VECTOR_FIELDS = ["type", "size", "indices", "values"]
"""The struct as which Spark stores an ML Vector. Type 0 is sparse, and 1 is dense."""


class Convert(BatchedOp):
    """Does for the samples of a data set what `to_array` does for a table."""

    def __init__(self, columns: Sequence[Column], source: str, mode: str) -> None:
        super().__init__([column.name for column in columns], [column.key for column in columns], mode)
        self._columns, self._source = list(columns), source

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        return [to_array(values, column, self._source) for values, column in zip(columns, self._columns, strict=True)]


def to_array(values: Any, column: Column, source: str) -> np.ndarray:
    """Arrow, pandas or NumPy `values` as an array with a row for each. `source` is what an error calls their table."""
    try:
        if column.dtype is None:
            return _as_is(values)
        return _shaped(_typed(_numbers(values), column.dtype), column.shape)
    except _Unfit as fault:
        raise DataError(f"The column {column.name!r} of {source} {fault}") from None


def not_numbers(kind: object) -> str:
    """The end of a sentence about a column that holds `kind`."""
    return f"holds {kind}, but a model takes numbers. Encode it as numbers, or leave it out with feature_columns."


class _Unfit(Exception):
    """What is wrong with a column, as the rest of a sentence."""


def _null() -> _Unfit:
    return _Unfit("holds a null or NaN. Fill those in or drop their rows, as with fillna or dropna.")


def _as_is(values: Any) -> np.ndarray:
    try:
        return _numbers(values)
    except _Unfit:
        return np.asarray(values)


def _numbers(values: Any) -> np.ndarray:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        array = np.asarray(values)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind != "O":
            raise _Unfit(not_numbers("text" if array.dtype.kind in "SUT" else array.dtype))
        if array.ndim > 1:
            return _numbers(array.ravel()).reshape(array.shape)
        if all(hasattr(item, "toArray") or np.ndim(getattr(item, "shape", 0)) for item in array):
            return _stacked(array)
        try:
            values = pa.array(array, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise _Unfit(not_numbers(f"values of mixed or unknown kinds ({error})")) from None
    return _from_arrow(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)


def _stacked(items: np.ndarray) -> np.ndarray:
    """Arrays, tensors or Spark's Vectors, which a pandas column holds as objects."""
    rows = [np.asarray(item.toArray() if hasattr(item, "toArray") else item) for item in items]
    rows = [_numbers(row) if row.ndim else _numbers(row[None])[0] for row in rows]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise _ragged(*sorted(shapes)[:2])
    return np.stack(rows)


def _from_arrow(values: Any) -> np.ndarray:
    kind = values.type
    if values.null_count:
        raise _null()
    if isinstance(values, pa.FixedShapeTensorArray):
        _from_arrow(values.storage)
        return values.to_numpy_ndarray()
    if isinstance(values, pa.ExtensionArray):  # Such as Ray's tensors.
        array, shape = _from_arrow(values.storage), getattr(kind, "shape", None)
        return array.reshape(len(array), *shape) if shape else array
    if pa.types.is_dictionary(kind):
        return _from_arrow(values.dictionary_decode())
    if isinstance(values, _LISTS):
        size, inner = _common(values.value_lengths().to_numpy()), _from_arrow(values.flatten())
        return inner.reshape(len(values), size, *inner.shape[1:])
    if pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS:
        return _from_vectors(values)
    if pa.types.is_decimal(kind):
        return values.cast(pa.float64()).to_numpy()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return values.to_numpy(zero_copy_only=False)
    raise _Unfit(not_numbers("text" if "string" in str(kind) and not kind.num_fields else kind))


def _from_vectors(vectors: Any) -> np.ndarray:
    kinds, sizes, indices, values = vectors.flatten()
    sparse, counts = _from_arrow(kinds) == 0, _from_arrow(values.value_lengths())
    size = _common(np.where(sparse, sizes.fill_null(0).to_numpy(), counts))
    numbers, of_sparse = _from_arrow(values.flatten()), np.repeat(sparse, counts)
    array = np.zeros((len(vectors), size), numbers.dtype)
    array[~sparse] = numbers[~of_sparse].reshape(np.count_nonzero(~sparse), size)
    if of_sparse.any():
        rows = np.repeat(np.flatnonzero(sparse), counts[sparse])
        array[rows, _from_arrow(indices.filter(pa.array(sparse)).flatten())] = numbers[of_sparse]
    return array


def _common(lengths: np.ndarray) -> int:
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    if shortest != longest:
        raise _ragged((shortest,), (longest,))
    return longest


def _ragged(one: tuple[int, ...], other: tuple[int, ...]) -> _Unfit:
    return _Unfit(f"holds arrays of different shapes, such as {one} and {other}. Pad or cut them to one shape.")


def _typed(array: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        typed = array.astype("float32" if dtype == "bfloat16" else dtype, copy=False)  # NumPy has no bfloat16.
    kept = np.isfinite(typed) if typed.dtype.kind == "f" else typed == array
    if kept.all():
        return typed
    odd = array[~kept][0]
    if np.isnan(odd):
        raise _null()
    if np.isinf(odd):
        raise _Unfit(f"holds {odd}, on which no model can train. Clip such values, or drop their rows.")
    raise _Unfit(f"holds {odd}, which {dtype} cannot hold. Choose another type, with feature_types or label_type.")


def _shaped(array: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    size = math.prod(array.shape[1:])
    if not size:
        raise _Unfit("holds empty arrays. Leave it out with feature_columns.")
    if shape is None:
        return array[:, None] if array.ndim == 1 else array
    wanted = math.prod(shape)
    if size % wanted if wanted < 0 else size != wanted:
        raise _Unfit(
            f"has {size} number{'s' * (size != 1)} in a row, which cannot take the shape {shape}. Every row, of the "
            "training data and of any other, needs the same shape, and feature_shapes or label_shape must fit it."
        )
    return array.reshape(len(array), *shape)
