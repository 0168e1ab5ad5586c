"""Pad arrays to a common shape."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fe._core.errors import DataError


def pad_data(data: ArrayLike, target_shape: Sequence[int], pad_value: Any) -> np.ndarray:
    """A copy of `data` with `pad_value` added at the end of each axis, up to `target_shape`."""
    array, shape = np.asarray(data), tuple(target_shape)
    if len(shape) != array.ndim or any(size > target for size, target in zip(array.shape, shape, strict=True)):
        raise DataError(f"Shape {array.shape} cannot be padded to {shape}, which needs as many axes, none shorter.")
    if array.dtype.kind == "U":
        array = array.astype(np.result_type(array, np.array(str(pad_value))))
    padded = np.full(shape, as_filler(pad_value, array.dtype, "pad_value"))
    padded[tuple(map(slice, array.shape))] = array
    return padded


def pad_batch(batch: Sequence[MutableMapping[str, Any]], pad_value: Any) -> None:
    """Pad, in place, the arrays in a list of samples, so that each key has one shape. An error changes nothing."""
    padded = []
    for key in dict.fromkeys(key for sample in batch for key in sample):
        holders = [sample for sample in batch if hasattr(sample.get(key), "shape")]
        shapes = {tuple(sample[key].shape) for sample in holders}
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"{key!r} cannot be padded: its shapes {sorted(shapes)} differ in their number of axes.")
        if len(shapes) > 1:
            largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
            padded += [(sample, key, pad_data(sample[key], largest, pad_value)) for sample in holders]
    for sample, key, value in padded:
        sample[key] = value


def as_filler(value: Any, dtype: np.dtype, argument: str) -> np.ndarray:
    """`value` as a scalar of `dtype`. Raises if an integer type would turn it into another number."""
    with np.errstate(invalid="ignore"):
        filler = np.array(value).astype(dtype)
    if dtype.kind in "biu" and filler != value:
        raise DataError(f"{argument} {value} does not fit into {dtype} values. Choose one that does.")
    return filler
