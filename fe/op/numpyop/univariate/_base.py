"""What the univariate ops share."""

from collections.abc import Sequence

import numpy as np

from fe._core.errors import GraphError
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.numpyop import BatchedOp
from fe.op.op import Op


def check_paired(op: Op) -> None:
    """Refuse an op that applies to each of its keys, unless every input has one output."""
    if not op.inputs or len(op.inputs) != len(op.outputs):
        raise GraphError(
            f"{type(op).__name__} needs at least one input, and one output for each, but got inputs={op.inputs} and "
            f"outputs={op.outputs}."
        )


class ColumnOp(BatchedOp):
    """Transforms the stacked batch of each key. Every key is handed the same random numbers."""

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        check_paired(self)

    def _apply(self, columns: Sequence[np.ndarray], rng: SampleRandom) -> list[np.ndarray]:
        copies = [rng[:] for _ in columns[1:]]
        return [self._transform(column, stream) for column, stream in zip(columns, [rng, *copies], strict=True)]

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        raise NotImplementedError
