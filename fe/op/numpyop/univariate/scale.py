"""Ops that bring values into the range that a model takes."""

import numpy as np

from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import ColumnOp


class Minmax(ColumnOp):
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
        self.epsilon, self.new_min, self.new_max = epsilon, new_min, new_max

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        rows = batch.reshape(len(batch), -1)
        exact = np.promote_types(rows.dtype, np.float32)
        low = rows.min(axis=1, keepdims=True).astype(exact)
        span = np.maximum(rows.max(axis=1, keepdims=True) - low, self.epsilon)
        scaled = rows.astype(exact)
        scaled -= low
        scaled /= span
        if (self.new_min, self.new_max) != (0, 1):
            scaled *= self.new_max - self.new_min
            scaled += self.new_min
        return scaled.astype(np.float32, copy=False).reshape(batch.shape)
