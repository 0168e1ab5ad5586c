"""The shares of the positive and of the negative samples that a classifier gets right."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.errors import check_number
from fe._core.keys import Keys, base_key
from fe._plan.spec import TraceSpec
from fe.backend._labels import IGNORED
from fe.summary.summary import ValWithError
from fe.trace.metric._counts import Counted
from fe.trace.metric._pairs import LabelReader
from fe.trace.metric._proportion import Counts, LabelMetric, exact_interval
from fe.trace.metric.metric import State


class _Rate(LabelMetric):
    """The share that is decided rightly of the samples on one side of the truth."""

    higher_is_better = True
    _side: int
    _counted: tuple[str, str]

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str | None = None,
        per_ds: bool = True,
        *,
        positive: int | None = None,
        from_logits: bool = False,
        multi_label: bool = False,
        confidence_interval: float | None = None,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
    ) -> None:
        name = output_name or ("specificity", "sensitivity")[self._side]
        super().__init__((true_key, pred_key), [name, *(f"{name}_{x}" for x in self._counted)], mode, ds_id, per_ds)
        self.reader = LabelReader(ignore_index, class_axis, multi_label, positive)
        self._from_logits, self._confidence = from_logits, confidence_interval
        if confidence_interval is not None:
            check_number("confidence_interval, a percentage such as 95,", confidence_interval, at_least=50, below=100)
            if multi_label:
                raise ValueError(
                    "confidence_interval bounds one number. A TestReport gives an interval for each label."
                )

    def _count(self, rows: Counted) -> State:
        if self.reader.multi_label:
            true, pred = rows.multi_labels(self._from_logits)
            rows.indices(pred[true >= 0], "prediction")
            side = true == self._side
            return {"right": (side & (pred == self._side)).sum(0), "total": side.sum(0)}
        counts = rows.by_class(self._from_logits)
        # Class numbers do not tell how many classes there are.
        positive = rows.positive(max(counts.shape[1], 0 if rows.is_scored else (self.reader.positive or 0) + 1))
        if self._confidence and rows.per_sample > 1:
            raise rows.error("an exact interval needs one label for each sample. A TestReport resamples whole samples.")
        found, positives, given = counts[:, positive : positive + 1].sum(1)
        if self._side:
            return {"right": found, "total": positives}
        negatives = counts[1].sum() - positives
        return {"right": negatives - (given - found), "total": negatives}

    def counts(self, state: State) -> Counts:
        return state["right"], state["total"]

    def positive_class(self) -> int | None:
        if self.reader.multi_label:
            return None
        return 1 if self.reader.positive is None else self.reader.positive

    def result(self, state: State) -> dict[str, Any]:
        right, total = self.counts(state)
        share: Any = np.divide(right, np.where(np.asarray(total) > 0, total, math.nan))
        if self._confidence and total:
            low, high = exact_interval(right, total, self._confidence)
            share = ValWithError(float(low), float(share), float(high))
        return dict(zip(self.outputs, (share, right, total - right), strict=True))

    def __fe_spec__(self) -> TraceSpec:
        directions = dict(zip(self.outputs, (True, True, False), strict=True))
        return replace(super().__fe_spec__(), higher_is_better=lambda key: directions.get(base_key(key)))


class Sensitivity(_Rate):
    """The share of the positive samples that are found. It is NaN if there is none.

    It logs `sensitivity`, and the true positives and false negatives as `sensitivity_tp` and `sensitivity_fn`.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded. In a test, the
            threshold of a ChooseThreshold on this key decides.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: Another key to log.
        per_ds: Whether to also log a result for each named data set.
        positive: The class that is positive, against all others. None means 1, if there are two classes.
        from_logits: Whether a prediction of one value, or of one for each label, is a logit.
        multi_label: A sample has any number of labels. The results are then arrays, with a value for each.
        confidence_interval: A percentage, such as 95, to log a ValWithError with the Clopper-Pearson bounds.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
    """

    _side, _counted = 1, ("tp", "fn")


class Specificity(_Rate):
    """The share of the negative samples that are cleared. The arguments are those of Sensitivity.

    It logs `specificity`, and the true negatives and false positives as `specificity_tn` and `specificity_fp`.
    """

    _side, _counted = 0, ("tn", "fp")
