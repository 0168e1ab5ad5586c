"""Read a batch's truth and prediction as NumPy arrays that line up, or say why they do not."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.part import made_at
from fe.backend._dispatch import framework_name, to_number
from fe.trace.trace import Trace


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

    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """One true class for each of M samples, pixels or tokens, and their (M, K) scores. K is 1 if binary."""
        true, pred = self._class_axis_last()
        true, pred = true.reshape(-1, true.shape[-1]), pred.reshape(-1, pred.shape[-1])
        if true.shape[1] == 1:
            return _rounded(true[:, 0]), pred
        if (true.sum(1) > 1.5).any():
            warn(self.describe("the truth has several classes per sample, but only the strongest is scored."))
        return true.argmax(1), pred

    def labels(self, from_logits: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        """The true and the predicted classes, flat, and the number of classes that the shapes imply."""
        true, scores = self.scores()
        if scores.shape[1] > 1:
            return true, scores.argmax(1), scores.shape[1]
        return true, _rounded(scores[:, 0] > 0 if from_logits else scores[:, 0]), 2

    def _class_axis_last(self) -> tuple[np.ndarray, np.ndarray]:
        """Both with the class axis last, where either may have a width of 1."""
        rank = max(self.true.ndim, self.pred.ndim, 2)
        axes = [-1]
        if self.channels_first and rank > 2:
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
        if len(fits) > 1 and self.true.shape != self.pred.shape and self.pred.shape[1] > 1:
            warn(self.describe(f"axis 1 and the last axis could both hold the classes. Axis {axes[0]} is used."))
        return fits[0]


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.rint(values) if values.dtype.kind == "f" else values.astype(np.int64)
