"""Ops that change an array's shape or type, and keep its values."""

import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fe._core.errors import DataError, check_count
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import (
    ColumnOp,
)


class ExpandDims(ColumnOp):
    """Add an axis of length 1.

    Args:
        axis: Where the new axis stands in the sample's new shape.
    """

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, axis: int = -1) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not isinstance(axis, numbers.Integral):
            raise TypeError(f"axis must be a whole number, but got {axis!r}. Add several axes with Reshape.")
        self._axis: int = axis

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        if not -batch.ndim <= self._axis < batch.ndim:
            raise DataError(
                f"ExpandDims cannot add axis {self._axis} to a sample of shape {batch.shape[1:]}. "
                f"Use an axis from {-batch.ndim} to {batch.ndim - 1}."
            )
        place = self._axis % batch.ndim + 1
        return batch.reshape(*batch.shape[:place], 1, *batch.shape[place:])


class ChannelTranspose(ColumnOp):
    """Reorder each sample's axes, by default from (H, W, C) to the (C, H, W) that torch models take.

    Args:
        axes: For each new axis, the old one.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, axes: Sequence[int] = (2, 0, 1)
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        rank = len(axes)
        order = [axis + rank if axis < 0 else axis for axis in axes]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"axes must name each of a sample's axes once, as (2, 0, 1) does, but got {axes!r}.")
        self._order = (0, *(axis + 1 for axis in order))

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        if batch.ndim != len(self._order):
            raise DataError(
                f"ChannelTranspose reorders {len(self._order) - 1} axes, but got a sample of shape {batch.shape[1:]}. "
                "Change `axes`, or add a channel axis first with ExpandDims."
            )
        return np.ascontiguousarray(batch.transpose(self._order))


class Reshape(ColumnOp):
    """Give each sample a new shape.

    Args:
        shape: One sample's shape, with no batch axis. One length may be -1, to be worked out.
    """

    def __init__(
        self, shape: int | Sequence[int], inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._shape = tuple(check_count("Each length in shape", length, -1) for length in np.atleast_1d(shape).tolist())

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        try:
            return batch.reshape(len(batch), *self._shape)
        except ValueError:
            raise DataError(
                f"Reshape cannot turn a sample of shape {batch.shape[1:]} into {self._shape}. "
                "`shape` has no batch axis, and must hold as many values as the sample."
            ) from None


class ToArray(ColumnOp):
    """Turn lists, numbers or tensors into NumPy arrays.

    Args:
        dtype: The arrays' type. None keeps the type of the values.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._dtype = None if dtype is None else np.dtype(dtype)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        return np.asarray(batch, self._dtype)
