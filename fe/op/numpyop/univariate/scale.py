"""Ops that bring values into the range that a model takes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fe._core.errors import DataError, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op._ranges import Normalizing, Rescaling
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    check_limits,
)
from fe.op.op import Op

_BLOCK = 1 << 16
"""The number of values to take through all the steps of a formula at once, so that they stay in the CPU's cache."""


def _rows(op: Op, batch: np.ndarray) -> np.ndarray:
    """Each sample of a numeric batch as one row."""
    if batch.dtype.kind not in "buif" or not batch.size:
        raise DataError(
            f"{type(op).__name__} takes arrays of numbers, but got {batch.dtype} of shape {batch.shape[1:]}. "
            'Read image files with ReadImage, or parse text with ToArray(dtype="float32").'
        )
    return batch.reshape(len(batch), -1)


def _blocks(rows: np.ndarray) -> list[slice]:
    step = max(_BLOCK // rows.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _unsigned_max(op: Op, dtype: np.dtype) -> float:
    if dtype.kind == "i":
        raise DataError(
            f"{type(op).__name__} cannot tell which value is white in {dtype}. Pass max_value, such as 255."
        )
    return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0


class Minmax(ColumnOp, Rescaling):
    """Map each sample's lowest value to `new_min` and its highest to `new_max`, as float32.

    Args:
        epsilon: The least range to divide by. A constant sample gives `new_min`.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        epsilon: float = 1e-7,
        new_min: float = 0.0,
        new_max: float = 1.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._epsilon = check_number("epsilon", epsilon, above=0)
        self._new_range = check_limits("(new_min, new_max)", (new_min, new_max))

    def gives_unit_range(self) -> bool:
        return max(map(abs, self._new_range)) <= 1

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        rows = _rows(self, batch)
        exact = np.promote_types(rows.dtype, np.float32)
        low = rows.min(axis=1, keepdims=True).astype(exact)
        span = np.maximum(rows.max(axis=1, keepdims=True) - low, self._epsilon)
        new_min, new_max = self._new_range
        scaled = np.empty(rows.shape, exact)
        for part in _blocks(rows):
            block = scaled[part]
            block[...] = rows[part]
            block -= low[part]
            block /= span[part]
            if (new_min, new_max) != (0, 1):
                block *= new_max - new_min
                block += new_min
        return scaled.astype(np.float32, copy=False).reshape(batch.shape)


class Normalize(ColumnOp, Normalizing):
    """Compute `(x - mean * max_pixel_value) / (std * max_pixel_value)`, as float32.

    Args:
        mean: One number, or one for each channel on the last axis. The default is that of ImageNet.
        std: Likewise.
        max_pixel_value: The value of white in the input. None is 1 after an op that gives [0, 1], such as ToFloat or
            Minmax, and otherwise 255. Use 1 if `mean` and `std` are in the input's own units.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        max_pixel_value: float | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.max_pixel_value = (
            None if max_pixel_value is None else check_number("max_pixel_value", max_pixel_value, above=0)
        )
        means = [check_number("mean", value) for value in np.ravel(mean)]
        stds = [check_number("std", value, above=0) for value in np.ravel(std)]
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise ValueError(f"mean has {len(means)} values and std has {len(stds)}. Give both one for each channel.")
        self._statistics = np.array(np.broadcast_arrays(means, stds), np.float64)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        rows, channels = _rows(self, batch), self._statistics.shape[1]
        if channels > 1 and batch.shape[1:][-1:] != (channels,):
            raise DataError(
                f"Normalize has a mean and std for {channels} channels, but got a sample of shape {batch.shape[1:]}. "
                "Give it one value for each channel on the last axis, and put any ChannelTranspose after it."
            )
        exact = np.promote_types(rows.dtype, np.float32)
        # NumPy is slow to broadcast over a short last axis, so the terms are repeated to the length of a row.
        length = rows.shape[1] if rows.shape[1] <= _BLOCK or batch.ndim < 4 else math.prod(batch.shape[2:])
        terms = self._statistics * (self.max_pixel_value or 255.0)
        terms[1] = 1 / terms[1]
        mean, gain = terms.astype(exact)[:, None].repeat(length // channels, axis=1).reshape(2, -1)
        rows = rows.reshape(-1, length)
        result = np.empty(rows.shape, exact)
        for part in _blocks(rows):
            block = result[part]
            block[...] = rows[part]
            block -= mean
            block *= gain
        return result.astype(np.float32, copy=False).reshape(batch.shape)


class ToFloat(ColumnOp, Rescaling):
    """Divide by `max_value`, as float32.

    Args:
        max_value: None takes the largest value of an unsigned type, such as 255 for uint8, and 1 for floats.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, max_value: float | None = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._max_value = None if max_value is None else check_number("max_value", max_value, above=0)

    def gives_unit_range(self) -> bool | None:
        return None if self._max_value == 1 else True

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        scaled = _rows(self, batch).astype(np.float32)
        scaled /= self._max_value or _unsigned_max(self, batch.dtype)
        return scaled.reshape(batch.shape)


class FromFloat(ColumnOp, Rescaling):
    """Multiply by `max_value` and convert to `dtype`. Integers are rounded, and clipped to what the type holds.

    Args:
        max_value: None takes the largest value of an unsigned `dtype`, and 1 for floats.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        max_value: float | None = None,
        dtype: DTypeLike = "uint16",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._dtype: np.dtype = np.dtype(dtype)
        self._max_value = (
            _unsigned_max(self, self._dtype) if max_value is None else check_number("max_value", max_value, above=0)
        )

    def gives_unit_range(self) -> bool | None:
        return None if self._max_value == 1 else False

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        scaled = np.multiply(_rows(self, batch), self._max_value, dtype=np.float64)
        if self._dtype.kind in "ui":
            bounds = np.iinfo(self._dtype)
            # The largest 64-bit integers round up as floats, and would then overflow.
            top = bounds.max if float(bounds.max) == bounds.max else np.nextafter(float(bounds.max), 0)
            scaled = np.rint(scaled).clip(bounds.min, top)
        return scaled.astype(self._dtype).reshape(batch.shape)


class Binarize(ColumnOp, Rescaling):
    """Give float32 1 where a value is at least `threshold`, and 0 elsewhere."""

    def __init__(self, threshold: float, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.threshold = check_number("threshold", threshold)

    def gives_unit_range(self) -> bool:
        return True

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        return (_rows(self, batch) >= self.threshold).astype(np.float32).reshape(batch.shape)
