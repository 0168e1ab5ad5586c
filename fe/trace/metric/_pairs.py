"""Read a batch's truth and prediction as NumPy arrays that line up, or say why they do not."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.part import made_at
from fe._plan.spec import Decision
from fe.backend._dispatch import framework_name, mask_of, to_number
from fe.backend._labels import IGNORED, LEAST_IN_A_ROW, MOST_IN_A_ROW, ROUNDING, check_ignore_index
from fe.op._calibration import are_probabilities
from fe.op.tensorop.loss.loss import LabelLoss
from fe.trace.trace import Trace

_MOST_CLASSES = 2**24
"""Counts are kept per class, so a larger label is taken for a mistake rather than given the memory."""

_EACH_ON_ITS_OWN = (
    "To score each value as a label of its own, pass multi_label=True where the metric takes it, or give both a last "
    "axis of size 1."
)


def decision_of(trace: Trace) -> Decision | None:
    """How the prediction that `trace` reads is decided, if this is a test and a threshold was chosen for it."""
    engine = getattr(getattr(trace, "system", None), "engine", None)
    return engine.decisions.get(trace.inputs[1]) if engine and engine.progress.mode == "test" else None


class Pair:
    """The truth and the prediction of one batch: the first two inputs of `trace`.

    Attributes:
        unmasked: In the prediction's shape, where its Keras mask lets it count. None if it has no mask.
    """

    def __init__(self, trace: Trace, data: Mapping[str, Any], ignore_index: int | None = None) -> None:
        self._trace, self.ignore_index = trace, ignore_index
        true, pred = (data[key] for key in trace.inputs[:2])
        self.true, self.pred = np.atleast_1d(to_number(true)), self._prediction(pred)
        self.channels_first = framework_name(pred) == "torch"
        if self.true.dtype.kind not in "biuf" or self.pred.dtype.kind not in "biuf":
            raise self.error(f"they must hold numbers, not {self.true.dtype} and {self.pred.dtype}.")
        self.unmasked: np.ndarray | None = None
        if mask_of(pred) is not None:
            mask = to_number(mask_of(pred)).astype(bool)
            if mask.shape != self.pred.shape[: mask.ndim]:
                raise self.error(f"the prediction's Keras mask, of shape {mask.shape}, does not fit it.")
            spread = mask.reshape(mask.shape + (1,) * (self.pred.ndim - mask.ndim))
            self.unmasked = np.broadcast_to(spread, self.pred.shape)

    def _prediction(self, value: Any) -> np.ndarray:
        return np.atleast_1d(to_number(value))

    def error(self, problem: str) -> DataError:
        """An error that names the trace, both keys and their shapes, and the line that made the trace."""
        true_key, pred_key = self._trace.inputs[:2]
        return DataError(
            f"{type(self._trace).__name__} got the truth {true_key!r} of shape {self.true.shape} and the prediction "
            f"{pred_key!r} of shape {self.pred.shape}: {problem}\n{made_at(self._trace)}"
        )

    def ignored(self, labels: np.ndarray) -> np.ndarray:
        """Which of `labels` are `ignore_index`."""
        return np.zeros(labels.shape, bool) if self.ignore_index is None else labels == self.ignore_index

    def or_ignored(self) -> str:
        return f"To leave a label out, pass it as ignore_index, which is {self.ignore_index}."

    def indices(self, labels: np.ndarray, side: str, classes: int | None = None) -> np.ndarray:
        """The `labels` of the "truth" or the "prediction" as int64, once they are known to be classes."""
        bad = ~((labels >= 0) & (labels < (classes or _MOST_CLASSES)))
        if labels.dtype.kind == "f":
            bad |= labels != np.rint(labels)
        if bad.any():
            span = f"from 0 to {classes - 1}" if classes else "upwards from 0"
            fix = f" {self.or_ignored()}" * (side == "truth")
            raise self.error(f"the {side} holds the class {labels[bad][0]:g}, but classes are numbered {span}.{fix}")
        return labels.astype(np.int64)


class LabelReader:
    """How one metric reads class labels, batch after batch.

    Attributes:
        found: By rank, the class axis of the latest batch that left no doubt of it.
        rule: How the latest batch's classes were decided, in words. None if the prediction held them already.
        per_sample: The number of rows that each of its samples had, such as its pixels.
    """

    def __init__(
        self, ignore_index: int | None, class_axis: int | None, multi_label: bool = False, positive: int | None = None
    ) -> None:
        if class_axis is not None and not (isinstance(class_axis, numbers.Integral) and class_axis):
            raise ValueError(f"class_axis must be an axis other than the batch axis, or None, but got {class_axis!r}.")
        self.ignore_index, self.class_axis = check_ignore_index(ignore_index), class_axis
        self.multi_label = check_choice("multi_label", multi_label, (True, False))
        self.positive = None if positive is None else check_count("positive, a class's number,", positive, minimum=0)
        if multi_label and positive is not None:
            raise ValueError("With multi_label, each label is positive where it is 1, so leave out `positive`.")
        self.found: dict[int, int] = {}
        self.rule: str | None = None
        self.per_sample = 1


class Rows(Pair):
    """A pair as tables, with a row for each sample, pixel or token that is neither ignored nor masked.

    Attributes:
        truths: One column of labels, or a column for each class.
        scores: One column of predictions, or a column for each class.
        class_axis: The prediction's class axis, or None if it has none.
        per_sample: The number of rows that each sample had.
        is_scored: `labels` has found scores, which tell the number of classes, rather than class numbers.
    """

    def __init__(self, trace: Trace, data: Mapping[str, Any], reader: LabelReader) -> None:
        super().__init__(trace, data, reader.ignore_index)
        self._rank = max(self.true.ndim, self.pred.ndim, 2)
        axis = self._class_axis(reader)
        true, scores = self._table(self.true, axis), self._table(self.pred, axis)
        width = true.shape[1]
        self._reader, self.class_axis = reader, axis if self.pred.ndim == self._rank else None
        self.is_scored = False
        reader.per_sample = self.per_sample = len(scores) // max(len(self.pred), 1)
        if width > 1 and self.ignore_index in range(width) and not reader.multi_label:
            dropped = (true.argmax(1) == self.ignore_index) & _are_shares(true)
            self._gaps = np.zeros(true.shape, bool)
        else:
            self._gaps = self.ignored(true)
            dropped = self._gaps.all(1)
        if self.unmasked is not None:
            dropped |= ~self._table(self.unmasked, axis).any(1)
        kept = ~dropped if dropped.any() else slice(None)
        self.truths, self._gaps = true[kept], self._gaps[kept]
        self.scores = self._keep(scores, kept)

    def _keep(self, scores: np.ndarray, kept: np.ndarray | slice) -> np.ndarray:
        return scores[kept]

    def _highest_wins(self) -> str:
        return f"The class with the highest {self._trace.inputs[1]} is given"

    def labels(self, from_logits: bool = False) -> tuple[np.ndarray, np.ndarray, int]:
        """The true and the predicted classes, and the number of classes that the shapes imply.

        The predicted ones may be floats: a prediction that holds NaN gives NaN.
        """
        scores, key, reader = self.scores, self._trace.inputs[1], self._reader
        classes: int | None = max(scores.shape[1], 2)
        if decision := self._decision():
            pred, reader.rule = decision.op.of_rows(scores), decision.text
        elif scores.shape[1] > 1:
            pred, reader.rule = scores.argmax(1), self._highest_wins()
        elif from_logits:
            pred, reader.rule = (scores[:, 0] > 0).astype(np.int64), f"Class 1 is given where {key} is above 0"
        else:
            pred, classes = self._rounded(scores[:, 0])
            if classes and scores.dtype.kind == "f":
                reader.rule = f"Class 1 is given where {key} is above 0.5"
            if classes is None and self.ignore_index == IGNORED:
                self._refuse_what_a_loss_ignores()
        self.is_scored = classes is not None
        if scores.size and np.isnan(scores.max()):
            pred = np.where(np.isnan(scores).any(1), np.nan, pred)
        return self.true_classes(classes), pred, max(self.truths.shape[1], scores.shape[1], 2)

    def true_labels(self) -> np.ndarray:
        """The truth of samples with several labels: 0 or 1 for each, or -1 where it is ignored."""
        if self.truths.shape != self.scores.shape:
            raise self.error("with multi_label, both need a value for each label. Make the truth multi-hot.")
        return np.where(self._gaps, -1, self._shares(gaps=True) > 0.5).astype(np.int8)

    def multi_labels(self, from_logits: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """`true_labels`, and the predicted ones as floats: 0, 1, or NaN where the prediction is."""
        scores, true = self.scores, self.true_labels()
        unknown = np.isnan(scores)
        if decision := self._decision():
            pred, self._reader.rule = decision.op.of_rows(scores), decision.text
        else:
            if not (from_logits or are_probabilities(scores[~unknown])):
                raise self.error(
                    f"the prediction runs from {np.nanmin(scores):g} to {np.nanmax(scores):g}, so it holds no "
                    "probabilities. If it holds logits, pass from_logits=True."
                )
            pred = scores > (cut := 0 if from_logits else 0.5)
            if from_logits or (scores.dtype.kind == "f" and (scores % 1).any()):
                self._reader.rule = f"Each label is given where its {self._trace.inputs[1]} is above {cut}"
        return true, np.where(unknown, np.nan, pred)

    def positive(self, classes: int) -> int:
        """The class that counts as positive among so many."""
        positive = self._reader.positive
        if positive is None and classes > 2:
            raise self.error(f"there are {classes} classes. Say which is positive, as in positive={classes - 1}.")
        if positive is not None and positive >= max(classes, 2):
            raise self.error(f"positive is {positive}, but classes are numbered from 0 to {max(classes, 2) - 1}.")
        return 1 if positive is None else positive

    def _decision(self) -> Decision | None:
        decision = decision_of(self._trace)
        if decision and decision.op.multi_label != self._reader.multi_label:
            raise self.error("ChooseThreshold and this metric read the same prediction, so need the same multi_label.")
        return decision

    def hits(self, width: int, gaps: bool = False) -> np.ndarray:
        """The truth as (rows, width) booleans. A width of 1 marks the positive class.

        With `gaps`, a row of several labels may have ignored ones. They are -1, and the others 0 or 1.
        """
        if not self.truths.shape[1] == width > 1:
            return self.true_classes(max(width, 2))[:, None] == (np.arange(width) if width > 1 else 1)
        true = self._shares(gaps)
        # Smoothed and mixed labels may stay under one half.
        strongest = true.argmax(1)[:, None] == np.arange(width)
        hits = np.where(abs(true.sum(1, keepdims=True) - 1) <= MOST_IN_A_ROW - 1, strongest, true > 0.5)
        return np.where(self._gaps, -1, hits).astype(np.int8) if self._gaps.any() else hits

    def probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """`hits`, and a copy of the predicted probabilities in the same shape."""
        pred = self.scores
        if not are_probabilities(pred):
            raise self.error(
                f"the prediction must hold probabilities, but runs from {pred.min():g} to {pred.max():g}. "
                "Apply a softmax or a sigmoid to logits first."
            )
        return self.hits(pred.shape[1]), pred.astype(np.promote_types(pred.dtype, np.float32))

    def _rounded(self, values: np.ndarray) -> tuple[np.ndarray, int | None]:
        """The classes that single values stand for, and 2 if they are probabilities rather than class numbers."""
        if values.dtype.kind != "f":
            return values.astype(np.int64), 2 if values.dtype == bool else None
        rounded = np.rint(values)
        graded, above = (abs(values - rounded) > 0).any(), (values > 1 + ROUNDING).any()
        two_classes = self.truths.shape[1] <= 2 and not (self.truths > 1).any()
        if (values < -ROUNDING).any() or (graded and above and two_classes):
            raise self.error(
                f"the prediction runs from {np.nanmin(values):g} to {np.nanmax(values):g}, so it holds no "
                "probabilities. If it holds logits, pass from_logits=True. If it estimates a class's number, round "
                "it and cast it to integers first."
            )
        return rounded, 2 if graded and not above else None

    def _refuse_what_a_loss_ignores(self) -> None:
        """Class numbers do not tell how many classes there are, so a void label such as 255 would pass for one."""
        system, key = getattr(self._trace, "system", None), self._trace.inputs[0]
        if system is None or self.truths.shape[1] > 1:
            return
        for op in system.network.runtime.all_ops():
            void = op.ignore_index if isinstance(op, LabelLoss) and op.inputs[1] == key else None
            if void and (self.truths == void).any():
                raise self.error(
                    f"the truth holds {void}, which {type(op).__name__} leaves out. Pass ignore_index={void} here "
                    "too, or ignore_index=None to score it as a class."
                )

    def true_classes(self, classes: int | None) -> np.ndarray:
        """The class of each row, among so many if that is known."""
        if self.truths.shape[1] == 1:
            true = self.truths[:, 0]
            if true.dtype.kind == "f" and classes in (2, None):  # A soft binary label counts as the nearer class.
                true = np.where((true >= -ROUNDING) & (true <= 1 + ROUNDING), np.rint(true), true)
            return self.indices(true, "truth", classes)
        true = self._shares()
        if not (single := _are_shares(true)).all():
            raise self.error(
                f"a row of the truth adds up to {true[~single][0].sum():g}, so it has several classes or none. "
                f"{_EACH_ON_ITS_OWN} To leave a row out, fill it with ignore_index, which is {self.ignore_index}."
            )
        return self.indices(true.argmax(1), "truth", classes)

    def _shares(self, gaps: bool = False) -> np.ndarray:
        """A truth with a column for each class, once it is known to lie in [0, 1]."""
        if self._gaps.any() and not gaps:
            raise self.error(f"only a part of a row of the truth is ignore_index. {_EACH_ON_ITS_OWN}")
        true = np.where(self._gaps, 0, self.truths) if self._gaps.any() else self.truths
        if not are_probabilities(true):
            raise self.error(
                f"the truth has a column for each class, so must lie in [0, 1], but runs from {true.min():g} to "
                f"{true.max():g}. {_EACH_ON_ITS_OWN} {self.or_ignored()}"
            )
        return true

    def _moved(self, values: np.ndarray, axis: int) -> np.ndarray:
        return np.moveaxis(values, axis, -1) if values.ndim == self._rank else values[..., None]

    def _table(self, values: np.ndarray, axis: int) -> np.ndarray:
        moved = self._moved(values, axis)
        return moved.reshape(-1, moved.shape[-1])

    def _fits(self, axis: int) -> bool:
        if not -self._rank < axis < self._rank:
            return False
        true, pred = self._moved(self.true, axis), self._moved(self.pred, axis)
        return true.shape[:-1] == pred.shape[:-1] and len({true.shape[-1], pred.shape[-1]} - {1}) < 2

    def _class_axis(self, reader: LabelReader) -> int:
        rank, alike = self._rank, self.true.shape == self.pred.shape
        axes = [reader.class_axis or -1]
        if not reader.class_axis and self.channels_first and rank > 2 and not (alike and self.pred.shape[-1] == 1):
            axes = [1, -1] if rank > 3 else [-1, 1]  # Images have their classes first; sequences, last.
        axes = [axis for axis in axes if self._fits(axis)]
        if not axes:
            raise self.error(
                "they do not line up. Predictions are (N, classes), or (N,) or (N, 1) if binary; the truth is one-hot "
                "of the same shape, or class indices without the class axis. Per pixel, the class axis is 1 on torch "
                "and the last one otherwise, unless class_axis names it."
            )
        if len(axes) == 1 or reader.multi_label:
            reader.found[rank] = axes[0]
            return axes[0]
        return self._choose_axis(axes, reader)

    def _choose_axis(self, axes: Sequence[int], reader: LabelReader) -> int:
        """Of two that both fit the shapes, the one that the values speak for."""
        rank = self._rank
        if self.true.shape == self.pred.shape:
            usual, other = (self._table(self.true, axis) for axis in axes)
            return axes[usual.shape[1] > 1 and not self._is_one_hot(usual) and self._is_one_hot(other)]
        wide = self.pred if self.pred.ndim == rank and self.pred.shape[1] > 1 else self.true
        if wide.ndim < rank or wide.shape[1] == 1:
            return axes[0]
        summing = [axis for axis in axes if self._is_one_hot(self._table(wide, axis))]
        if axis := reader.found.get(rank) or (len(summing) == 1 and summing[0]):
            return axis
        raise self.error("axis 1 and the last axis could both hold the classes. Pass class_axis=1 or class_axis=-1.")

    def _is_one_hot(self, table: np.ndarray) -> bool:
        return np.allclose(table[~self.ignored(table).all(1)].sum(1), 1, atol=0.01)


def _are_shares(true: np.ndarray) -> np.ndarray:
    """Which rows give one class, as one-hot, smoothed and mixed labels do."""
    sums = true.sum(1)
    return (sums > LEAST_IN_A_ROW) & (sums <= MOST_IN_A_ROW)


def ragged(value: Any, mask: Any = None) -> list[Any]:
    """The samples of a batch that is a tensor, or a list whose items differ in length, less what `mask` hides."""
    if isinstance(value, list | tuple):
        return list(value)
    array = to_number(value)
    if mask is None:
        return list(array)
    kept = np.atleast_3d(to_number(mask).reshape(len(array), -1, *mask.shape[2:]))
    return [sample[np.broadcast_to(places.any(1), len(sample))] for sample, places in zip(array, kept, strict=True)]
