"""Make the arrays of a batch from the values of its samples."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe.dataset._samples import to_plain
from fe.op.numpyop._block import Column, objects, own

Namer = Callable[[int], str]
"""Names the sample in a row, for errors."""


def pad_value_of(pad_value: Any, key: str) -> Any:
    """What pads `key`, given a Batch's `pad_value`. None if nothing does."""
    return pad_value.get(key) if isinstance(pad_value, dict) else pad_value


def collate(column: Column, key: str, pad_value: Any, name: Namer) -> Any:
    """One key of a batch, as a C-contiguous, writable array of native byte order. Dicts are batched key by key."""
    if isinstance(column, np.ndarray) and column.dtype.kind != "O":
        return _ready(column)
    values = [to_plain(value) for value in column]
    if all(isinstance(value, Mapping) and value.keys() == values[0].keys() for value in values):
        return {inner: collate([v[inner] for v in values], f"{key}.{inner}", pad_value, name) for inner in values[0]}
    try:
        arrays = [np.asarray(value) for value in values]
    except ValueError:  # Each sample is itself ragged.
        return objects([own(value) for value in values])
    kinds = {array.dtype.kind for array in arrays if array.size} or {arrays[0].dtype.kind}
    if not (kinds <= set("biufc") or kinds in ({"U"}, {"M"}, {"m"})):
        return objects([own(value) for value in values])
    if kinds == {"U"} and not all(map(_is_text, values)):  # NumPy would turn the numbers among them into text.
        arrays = [np.array(value, object) for value in values]
    odd = next((row for row, array in enumerate(arrays) if array.shape != arrays[0].shape), None)
    if odd is None:
        return _ready(np.array(arrays))
    if pad_value is None:
        raise DataError(
            f"{key!r} cannot be batched: it has the shape {arrays[0].shape} in {name(0)}, but {arrays[odd].shape} in "
            f"{name(odd)}. Give the samples one shape with an op such as Resize, pad them with Batch(pad_value=0) "
            f"or with a value for each key, as in {{{key!r}: 0}}, or drop the key with Delete({key!r})."
        )
    return _pad(arrays, key, pad_value, name)


def _ready(array: np.ndarray) -> np.ndarray:
    """An array that nothing else holds, laid out as a batch must be."""
    return array if array.flags.carray and array.dtype.isnative else _fresh(array)


def detach(value: Any) -> Any:
    """A value that is batched already, as a copy that shares no memory with it."""
    value = to_plain(value)
    if isinstance(value, Mapping):
        return {key: detach(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return own(value) if value.dtype.kind == "O" else _fresh(value)
    try:
        array = np.array(value)
    except ValueError:
        return own(value)
    return _ready(array) if array.dtype.kind in "biufc" or _is_text(value) else own(value)


def _fresh(array: np.ndarray) -> np.ndarray:
    return np.array(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_text, value))
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind == "U")


def _pad(arrays: Sequence[np.ndarray], key: str, pad_value: Any, name: Namer) -> np.ndarray:
    """Pad to the largest size on each axis. An empty sample, such as `[]` for no boxes, is all padding."""
    filled = [row for row, array in enumerate(arrays) if array.size] or [0]
    first = arrays[filled[0]]
    for row in filled:
        if arrays[row].ndim != first.ndim:
            raise DataError(
                f"{key!r} cannot be padded: it has the shape {first.shape} in {name(filled[0])}, but "
                f"{arrays[row].shape} in {name(row)}. Give the samples the same number of axes."
            )
    shape = np.max([array.shape for array in arrays if array.ndim == first.ndim], axis=0)
    dtype = np.result_type(*{arrays[row].dtype for row in filled})
    if dtype.kind == "U":
        pad_value = str(pad_value)
        dtype = np.result_type(dtype, np.array(pad_value).dtype)
    elif not _holds(dtype, pad_value):
        raise DataError(f"{key!r} is {dtype}, which cannot hold pad_value={pad_value!r}. Change one of the two.")
    padded = np.full((len(arrays), *shape), pad_value, dtype)
    for row in filled:
        if arrays[row].size:
            padded[row][tuple(slice(size) for size in arrays[row].shape)] = arrays[row]
    return padded


def _holds(dtype: np.dtype, value: Any) -> bool:
    if dtype.kind == "O" or isinstance(value, str):
        return dtype.kind == "O"
    with np.errstate(invalid="ignore"):
        return dtype.kind in "fc" or bool(np.array(value).astype(dtype) == value)
