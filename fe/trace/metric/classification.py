"""Metrics that count right and wrong classes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import check_choice, check_count, did_you_mean
from fe._core.keys import Keys, to_list
from fe.backend._labels import IGNORED
from fe.trace.metric._counts import Counted
from fe.trace.metric._pairs import LabelReader
from fe.trace.metric._proportion import Counts, LabelMetric
from fe.trace.metric.metric import Metric, State, ratio


class Accuracy(LabelMetric):
    """The share of samples, pixels or tokens whose class is predicted correctly.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        from_logits: Whether a prediction of one value is a logit rather than a probability.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
        multi_label: A sample has any number of labels, and is correct if all of them are.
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
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self.from_logits = from_logits
        self.reader = LabelReader(ignore_index, class_axis, multi_label)

    def _count(self, rows: Counted) -> State:
        if self.reader.multi_label:
            true, pred = rows.multi_labels(self.from_logits)
            return {"correct": np.count_nonzero(((true == pred) | (true < 0)).all(1)), "total": len(true)}
        correct, total = rows.correct(self.from_logits)
        return {"correct": correct, "total": total}

    def counts(self, state: State) -> Counts:
        return state["correct"], state["total"]

    def result(self, state: State) -> float:
        return ratio(state["correct"], state["total"])


class ConfusionMatrix(LabelMetric):
    """How often each true class (a row) is predicted as each class (a column).

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded.
        num_classes: The number of classes.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
        **kwargs: `from_logits`, as in Accuracy, and scikit-learn's `labels` and `normalize`.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        num_classes: int,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "confusion_matrix",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self.reader = LabelReader(ignore_index, class_axis)
        options = _options(self, kwargs, {"labels": None, "normalize": None})
        self.num_classes = check_count("num_classes", num_classes, minimum=2)
        self._from_logits = options["from_logits"]
        self._normalize = check_choice("normalize", options["normalize"], (None, "true", "pred", "all"))
        self._labels = _parse_labels(options["labels"]) or list(range(num_classes))
        if max(self._labels) >= num_classes:
            raise ValueError(f"labels must be below num_classes ({num_classes}), but got {self._labels}.")

    def _count(self, rows: Counted) -> State:
        return {"matrix": rows.confusions(self.num_classes, self._from_logits)}

    def result(self, state: State) -> np.ndarray:
        matrix = state["matrix"][np.ix_(self._labels, self._labels)]
        if self._normalize is None:
            return matrix
        totals = matrix.sum({"true": 1, "pred": 0, "all": None}[self._normalize], keepdims=True)
        return matrix / np.where(totals > 0, totals, math.nan)


class _ClassCounts(LabelMetric):
    """Keeps three rows of counts with a column per class: correct, true and predicted."""

    higher_is_better = True
    _from_logits: bool

    def _count(self, rows: Counted) -> State:
        if not self.reader.multi_label:
            return {"counts": rows.by_class(self._from_logits)}
        true, pred = rows.multi_labels(self._from_logits)
        given = rows.indices(np.where(true < 0, 0, pred), "prediction") == 1
        return {"counts": np.stack([x.sum(0) for x in ((true == 1) & given, true == 1, given)])}

    def merge(self, total: State, part: State) -> State:
        classes = max(total["counts"].shape[1], part["counts"].shape[1])
        return {"counts": _widened(total["counts"], classes) + _widened(part["counts"], classes)}


class MCC(_ClassCounts):
    """The Matthews correlation coefficient, from -1 to 1. Unlike accuracy, it is not flattered by unbalanced classes.

    It is NaN unless the truth holds two classes or more, and 0 if only one is ever predicted.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
        **kwargs: `from_logits`, as in Accuracy.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "mcc",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self.reader = LabelReader(ignore_index, class_axis)
        self._from_logits = _options(self, kwargs, {})["from_logits"]

    def result(self, state: State) -> float:
        correct, true, pred = state["counts"].astype(object)  # Squared pixel counts overflow int64.
        if np.count_nonzero(true) < 2:
            return math.nan
        total = true.sum()
        spread = (total**2 - true @ true) * (total**2 - pred @ pred)
        return (correct.sum() * total - true @ pred) / math.sqrt(spread) if spread else 0.0


class _ClassScore(_ClassCounts):
    """A score of each class: its correct predictions, over a count that the subclass chooses."""

    def __init__(
        self,
        keys: Keys,
        mode: Keys,
        ds_id: Keys,
        name: str,
        per_ds: bool,
        reader: LabelReader,
        kwargs: Mapping[str, Any],
    ) -> None:
        super().__init__(keys, name, mode, ds_id, per_ds)
        self.reader = reader
        options = _options(self, kwargs, {"average": "auto", "labels": None, "pos_label": 1, "zero_division": math.nan})
        self._from_logits = options["from_logits"]
        self._labels = _parse_labels(options["labels"])
        self._pos_label = check_count("pos_label", options["pos_label"], minimum=0)
        self._average = check_choice(
            "average", options["average"], ("auto", None, "binary", "micro", "macro", "weighted")
        )
        self._zero_division = zero = options["zero_division"]
        if not (isinstance(zero, float) and math.isnan(zero)):
            check_choice("zero_division", zero, (0, 1, math.nan))
        if reader.multi_label and (self._average == "binary" or self._pos_label != 1):
            raise ValueError("multi_label scores every label. Choose among them with labels=[...], or average them.")
        if self._average == "auto" and reader.multi_label:
            self._average = None
        if self._average == "auto" and (self._labels or self._pos_label != 1):
            self._average = None if self._labels else "binary"
        if self._pos_label != 1 and (self._average != "binary" or self._pos_label):
            raise ValueError("pos_label is 0 or 1, for average='binary'. To score other classes, pass labels=[...].")
        if self._labels and self._average == "binary":
            raise ValueError("labels has no effect with average='binary'. Choose the class with pos_label.")

    def _denominator(self, true: np.ndarray, pred: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _selected(self, state: State) -> tuple[np.ndarray, np.ndarray, str | None]:
        """The counts of the classes that are scored, those classes, and how they are averaged."""
        counts, average = state["counts"], self._average
        if average == "auto":
            average = "binary" if counts.shape[1] == 2 else None
        classes = np.arange(counts.shape[1])
        if average == "binary":
            if counts[:, 2:].any():
                raise ValueError(
                    f"{type(self).__name__} has average='binary', but {self.inputs} hold {counts.shape[1]} classes. "
                    "Pass average='macro', 'micro', 'weighted' or None."
                )
            classes = np.array([self._pos_label])
        elif self._labels:
            counts, classes = _widened(counts, max(self._labels) + 1), np.array(self._labels)
        elif average and not self.reader.multi_label:
            classes = classes[counts.any(0)]
        return counts[:, classes], classes, average

    def counts(self, state: State) -> Counts | None:
        (correct, true, pred), classes, average = self._selected(state)
        trials = self._denominator(true, pred) * ((classes != self.reader.ignore_index) | self.reader.multi_label)
        if average == "binary":
            return int(correct[0]), int(trials[0])
        return (np.minimum(correct, trials), trials) if average is None else None

    def positive_class(self) -> int | None:
        counted = [state["counts"].shape[1] for state in self.__fe_states__.values()]
        binary = self._average == "binary" or (self._average == "auto" and max(counted, default=2) == 2)
        return self._pos_label if binary else None

    def result(self, state: State) -> float | np.ndarray:
        counts, classes, average = self._selected(state)
        correct, true, pred = counts.sum(1, keepdims=True) if average == "micro" else counts
        whole = self._denominator(true, pred)
        scores = np.divide(correct, whole, out=np.full(len(whole), float(self._zero_division)), where=whole > 0)
        if average != "micro" and not self.reader.multi_label:
            scores[classes == self.reader.ignore_index] = math.nan
        if average is None:
            return scores
        known = ~np.isnan(scores)
        weights = true[known] if average == "weighted" and true[known].any() else np.ones(known.sum())
        return ratio(scores[known] @ weights, weights.sum())


class Precision(_ClassScore):
    """The share of a class's predictions that are right.

    By default it is that of class 1 if there are two classes, and otherwise an array with a value for each class.
    A class with nothing to count is NaN, and left out of averages, unless `zero_division` gives it a score.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the prediction: a score for each class, or one value, which is rounded.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
        multi_label: A sample has any number of labels, each of which is scored as a class is.
        **kwargs: `from_logits`, as in Accuracy, and scikit-learn's `average`, `labels`, `pos_label` and
            `zero_division`.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "precision",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        reader = LabelReader(ignore_index, class_axis, multi_label)
        super().__init__((true_key, pred_key), mode, ds_id, output_name, per_ds, reader, kwargs)

    def _denominator(self, true: np.ndarray, pred: np.ndarray) -> np.ndarray:
        return pred


class Recall(_ClassScore):
    """The share of a class's samples that are found. The arguments are those of Precision."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "recall",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        reader = LabelReader(ignore_index, class_axis, multi_label)
        super().__init__((true_key, pred_key), mode, ds_id, output_name, per_ds, reader, kwargs)

    def _denominator(self, true: np.ndarray, pred: np.ndarray) -> np.ndarray:
        return true


class F1Score(_ClassScore):
    """The harmonic mean of precision and recall. The arguments are those of Precision."""

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "f1_score",
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        reader = LabelReader(ignore_index, class_axis, multi_label)
        super().__init__((true_key, pred_key), mode, ds_id, output_name, per_ds, reader, kwargs)

    def _denominator(self, true: np.ndarray, pred: np.ndarray) -> np.ndarray:
        return (true + pred) / 2

    def counts(self, state: State) -> None:
        return None


def _options(metric: Metric, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    options = {"from_logits": False, **defaults}
    for name in given:
        if name not in options:
            raise TypeError(
                f"{type(metric).__name__} does not take {name!r}. It keeps counts, not samples, and its options are "
                f"{', '.join(options)}.{did_you_mean(name, options)}"
            )
    return {**options, **given}


def _parse_labels(labels: Iterable[int] | None) -> list[int]:
    listed = labels.tolist() if isinstance(labels, np.ndarray) else labels
    parsed = [check_count("Each of labels", label, minimum=0) for label in to_list(listed)]
    if labels is not None and not parsed:
        raise ValueError("labels is empty. List the classes to score, or leave it out.")
    return parsed


def _widened(counts: np.ndarray, classes: int) -> np.ndarray:
    return np.pad(counts, ((0, 0), (0, classes - counts.shape[1]))) if classes > counts.shape[1] else counts
