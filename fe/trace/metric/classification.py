"""Metrics that count right and wrong classes."""

import math

import numpy as np

from fe._core.data import Data
from fe._core.keys import Keys
from fe.trace.metric._pairs import Pair
from fe.trace.metric.metric import Metric, State


class Accuracy(Metric):
    """The share of samples, pixels or tokens whose class is predicted correctly.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        from_logits: Whether a prediction of one value is a logit rather than a probability.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
    """

    higher_is_better = True

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        from_logits: bool = False,
        output_name: str = "accuracy",
        per_ds: bool = True,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self.from_logits = from_logits

    def measure(self, data: Data) -> State:
        true, pred, _ = Pair(self, data).labels(self.from_logits)
        return {"correct": np.count_nonzero(true == pred), "total": len(true)}

    def result(self, state: State) -> float:
        return state["correct"] / state["total"] if state["total"] else math.nan
