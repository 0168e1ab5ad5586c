"""Metrics of real-valued predictions."""

import numpy as np

from fe._core.data import Data
from fe._core.keys import Keys
from fe.trace.metric._pairs import Pair
from fe.trace.metric.metric import Metric, State, ratio


class MeanAbsoluteError(Metric):
    """The mean of |prediction - truth| over every value of the epoch that no Keras mask hides.

    Args:
        true_key: The key of the truth.
        pred_key: The key of the prediction. Its shape is the truth's, give or take axes of size 1.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
    """

    higher_is_better = False

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "mae",
        per_ds: bool = True,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)

    def measure(self, data: Data) -> State:
        pair = Pair(self, data)
        true, pred = pair.true.squeeze(), pair.pred.squeeze()
        if true.shape != pred.shape or len(pair.true) != len(pair.pred):
            raise pair.error("they must have the same shape, give or take axes of size 1.")
        if pair.unmasked is not None:
            true, pred = true[pair.unmasked.squeeze()], pred[pair.unmasked.squeeze()]
        return {"error": np.abs(np.subtract(pred, true, dtype=np.float64)).sum(), "total": true.size}

    def result(self, state: State) -> float:
        return ratio(state["error"], state["total"])
