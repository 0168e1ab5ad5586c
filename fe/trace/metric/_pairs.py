"""Read a batch's truth and prediction as NumPy arrays that line up, or say why they do not."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.calibration import are_probabilities
from fe._core.errors import DataError, warn
from fe._core.part import made_at
from fe.backend._dispatch import framework_name, to_number
from fe.trace.trace import Trace

_MOST_CLASSES = 2**24
"""Counts are kept per class, so a larger label is taken for a mistake rather than given the memory."""


class Pair:
    """The truth and the prediction of one batch: the first two inputs of `trace`."""

    def __init__(self, trace: Trace, data: Mapping[str, Any]) -> None:
        self._trace = trace
        true_key, pred_key = trace.inputs[:2]
        self.true, self.pred = (np.atleast_1d(to_number(data[key])) for key in (true_key, pred_key))
        self.channels_first = framework_name(data[pred_key]) == "torch"
        if self.true.dtype.kind not in "biuf" or self.pred.dtype.kind not in "biuf":
            raise self.error(f"they must hold numbers, not {self.true.dtype} and {self.pred.dtype}.")

    def describe(self, problem: str) -> str:
        """A message that names the trace, both keys and their shapes, and the line that made the trace."""
        true_key, pred_key = self._trace.inputs[:2]
        return (
            f"{type(self._trace).__name__} got the truth {true_key!r} of shape {self.true.shape} and the prediction "
            f"{pred_key!r} of shape {self.pred.shape}: {problem}\n{made_at(self._trace)}"
        )

    def error(self, problem: str) -> DataError:
        return DataError(self.describe(problem))

    def columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Both with a row for each sample, pixel or token, and either one column or a column for each class."""
        true, pred = self._class_axis_last()
        return true.reshape(-1, true.shape[-1]), pred.reshape(-1, pred.shape[-1])

    def labels(self, from_logits: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        """The true and the predicted classes, flat, and the number of classes that the shapes imply.

        They are whole numbers, but may be floats: a prediction that holds NaN gives NaN.
        """
        true, scores = self.columns()
        classes = max(true.shape[1], scores.shape[1], 2)
        if scores.shape[1] > 1:
            pred = scores.argmax(1)
        else:
            pred = _rounded(scores[:, 0] > 0 if from_logits else scores[:, 0])
            if pred.dtype.kind == "f" and (pred < 0).any() and not (true < 0).any():
                warn(self.describe("some predictions are negative. If they are logits, pass from_logits=True."))
        if scores.size and np.isnan(scores.max()):
            pred = np.where(np.isnan(scores).any(1), np.nan, pred)
        return self._true_classes(true), pred, classes

    def indices(self, labels: np.ndarray, side: str, classes: int | None = None) -> np.ndarray:
        """The `labels` of the "truth" or the "prediction" as int64, once they are known to lie in range."""
        bad = ~((labels >= 0) & (labels < (classes or _MOST_CLASSES)))
        if bad.any():
            span = f"from 0 to {classes - 1}" if classes else "upwards from 0"
            raise self.error(f"the {side} holds the class {labels[bad][0]:g}, but classes are numbered {span}.")
        return labels.astype(np.int64)

    def hits(self, true: np.ndarray, width: int) -> np.ndarray:
        """The truth from `columns` as (rows, width) booleans. A width of 1 marks the positive class."""
        if true.shape[1] == width > 1:
            return true > 0.5
        classes = self.indices(self._true_classes(true), "truth", max(width, 2))
        return classes[:, None] == (np.arange(width) if width > 1 else 1)

    def probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """`hits`, and a copy of the predicted probabilities in the same shape."""
        true, pred = self.columns()
        if not are_probabilities(pred):
            raise self.error(
                f"the prediction must hold probabilities, but runs from {pred.min():g} to {pred.max():g}. "
                "Apply a softmax or a sigmoid to logits first."
            )
        if true.shape[1] > 1 and (true.sum(1) < 1.5).all():
            true = true.argmax(1)[:, None]  # Smoothed labels may stay under one half.
        return self.hits(true, pred.shape[1]), pred.astype(np.promote_types(pred.dtype, np.float32))

    def _true_classes(self, true: np.ndarray) -> np.ndarray:
        if true.shape[1] == 1:
            return _rounded(true[:, 0])
        if (true.sum(1) > 1.5).any():
            warn(
                self.describe(
                    "the truth has several classes per sample, but only the strongest is scored. To score each value "
                    "as a binary label of its own, give both a last axis of size 1."
                )
            )
        return true.argmax(1)

    def _class_axis_last(self) -> tuple[np.ndarray, np.ndarray]:
        """Both with the class axis last, where either may have a width of 1."""
        rank = max(self.true.ndim, self.pred.ndim, 2)
        axes = [-1]
        if self.channels_first and rank > 2 and not (self.true.shape == self.pred.shape and self.pred.shape[-1] == 1):
            axes = [1, -1] if rank > 3 else [-1, 1]  # Images have their classes first; sequences, last.
        fits = []
        for axis in axes:
            true, pred = (np.moveaxis(x, axis, -1) if x.ndim == rank else x[..., None] for x in (self.true, self.pred))
            widths = {true.shape[-1], pred.shape[-1]}
            if true.shape[:-1] == pred.shape[:-1] and len(widths - {1}) < 2:
                fits.append((true, pred))
        if not fits:
            raise self.error(
                "they do not line up. Predictions are (N, classes), or (N,) or (N, 1) if binary; the truth is one-hot "
                "of the same shape, or class indices without the class axis. Per pixel, the class axis is 1 on torch "
                "and the last one otherwise."
            )
        if len(fits) > 1 and self.true.shape == self.pred.shape:
            usual, other = (true for true, _ in fits)
            return fits[usual.shape[-1] > 1 and not _is_one_hot(usual) and _is_one_hot(other)]
        if len(fits) > 1 and self.pred.shape[1] > 1:
            warn(self.describe(f"axis 1 and the last axis could both hold the classes. Axis {axes[0]} is used."))
        return fits[0]


def _is_one_hot(values: np.ndarray) -> bool:
    return np.allclose(values.sum(-1), 1, atol=0.01)


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.rint(values) if values.dtype.kind == "f" else values.astype(np.int64)


def ragged(value: Any) -> list[Any]:
    """The samples of a batch that is a tensor, or a list whose items differ in length."""
    return list(value) if isinstance(value, list | tuple) else list(to_number(value))
