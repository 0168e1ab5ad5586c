"""Ops that change an array's shape or type, and keep its values."""

import numpy as np

from fe._core.errors import DataError
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import ColumnOp


class ExpandDims(ColumnOp):
    """Add an axis of length 1.

    Args:
        axis: Where the new axis stands in the sample's new shape.
    """

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, axis: int = -1) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.axis = axis

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        if not -batch.ndim <= self.axis < batch.ndim:
            raise DataError(
                f"ExpandDims cannot add axis {self.axis} to a sample of shape {batch.shape[1:]}. "
                f"Use an axis from {-batch.ndim} to {batch.ndim - 1}."
            )
        place = self.axis % batch.ndim + 1
        return batch.reshape(*batch.shape[:place], 1, *batch.shape[place:])
