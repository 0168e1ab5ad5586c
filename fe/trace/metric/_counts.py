"""Counting the classes that are given, rightly and wrongly: on the host, or on the device where the scores lie."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe.backend._dispatch import to_number
from fe.backend._math import math_of
from fe.trace.metric._pairs import LabelReader, Rows
from fe.trace.trace import Trace


class Counted(Rows):
    """Rows that have one class each can be counted in these ways."""

    def correct(self, from_logits: bool) -> tuple[int, int]:
        """How many are right, of how many. A prediction that holds NaN is wrong."""
        true, pred, _ = self.labels(from_logits)
        return int(np.count_nonzero(true == pred)), len(true)

    def by_class(self, from_logits: bool) -> np.ndarray:
        """Three rows with a column for each class: correct, true and predicted."""
        true, pred, classes = self.labels(from_logits)
        pred = self.indices(pred, "prediction")
        classes = max(classes, true.max(initial=0) + 1, pred.max(initial=0) + 1)
        return np.stack([np.bincount(x, minlength=classes) for x in (true[true == pred], true, pred)])

    def confusions(self, size: int, from_logits: bool) -> np.ndarray:
        """A row for each true class, and a column for each predicted one."""
        true, pred, _ = self.labels(from_logits)
        cells = self.indices(true, "truth", size) * size + self.indices(pred, "prediction", size)
        return np.bincount(cells, minlength=size * size).reshape(size, size)


class NeedsScores(Exception):
    """The counts cannot be told without the scores on the host."""


class CountedOnDevice(Counted):
    """The highest score gives the class. The truth is checked on the host, and only counts come back to it.

    A row that is left out has the number of classes for its class, on both sides.
    """

    def __init__(self, trace: Trace, data: Mapping[str, Any], reader: LabelReader) -> None:
        super().__init__(trace, data, reader)
        scores, axis = data[trace.inputs[1]], self.class_axis
        math = self._math = math_of(scores)
        self._classes = classes = self.scores.shape[1]
        if axis is None or classes < 2:
            raise NeedsScores
        self._kept_true = self.true_classes(classes)
        true = np.full(self.pred.size // classes, classes)
        true[self._kept] = self._kept_true
        self._true = math.convert(true, "int64", like=scores)
        left_out, axis = self._true == classes, axis % self.pred.ndim
        numbers = math.reshape(math.reduce("all", scores == scores, (axis,)), (-1,))
        if not to_number(math.reduce("all", numbers | left_out)):
            raise NeedsScores
        self._pred = math.where(left_out, self._true, math.reshape(math.argmax(scores, axis), (-1,)))
        self.is_scored, reader.rule = True, self._highest_wins()

    def correct(self, from_logits: bool) -> tuple[int, int]:
        return int(self._count(self._right(), self._classes).sum()), len(self._kept_true)

    def by_class(self, from_logits: bool) -> np.ndarray:
        correct, pred = (self._count(x, self._classes) for x in (self._right(), self._pred))
        return np.stack([correct, np.bincount(self._kept_true, minlength=self._classes), pred])

    def confusions(self, size: int, from_logits: bool) -> np.ndarray:
        if size != self._classes:
            raise NeedsScores
        cells = self._math.where(self._true == size, self._true * size, self._true * size + self._pred)
        return self._count(cells, size * size).reshape(size, size)

    def _right(self) -> Any:
        return self._math.where(self._true == self._pred, self._true, self._math.ones_like(self._true) * self._classes)

    def _count(self, values: Any, size: int) -> np.ndarray:
        """How often each number below `size` occurs. The rows that are left out hold `size`."""
        return to_number(self._math.bincount(values, size + 1))[:-1]

    def _prediction(self, value: Any) -> np.ndarray:
        """Only its shape is needed, and this takes no memory."""
        return np.broadcast_to(np.float32(0), tuple(value.shape))

    def _keep(self, scores: np.ndarray, kept: np.ndarray | slice) -> np.ndarray:
        self._kept = kept
        return scores[: len(self.truths)]

    def _choose_axis(self, axes: Sequence[int], reader: LabelReader) -> int:
        raise NeedsScores
