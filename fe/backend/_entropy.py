"""Cross entropy before any averaging: which form two shapes call for, its values, and the checks of warm-up."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fe.backend import _labels
from fe.backend._align import Shape, fits, same_but_for_ones, without
from fe.backend._arguments import weight_table
from fe.backend._dispatch import mask_of, to_number
from fe.backend._labels import ROUNDING, Terms, Truth
from fe.backend._math import Math, Tensor

FORMS = ("binary", "categorical", "sparse")


class Layout(NamedTuple):
    """How to read a prediction and its truth."""

    form: str
    axis: int = 0
    """The class axis, counted from the front. The binary form has none."""
    stated: bool = True
    """False if the form is categorical only because of the shapes, which multi-hot targets have too."""


def class_axes(math: Math, predicted: Shape, true: Shape, class_axis: int | None = None) -> list[int]:
    """The axes of a prediction that may hold the classes if the truth holds indices, the framework's own first."""
    rank = len(predicted)
    options = (math.channel_axis, -1, 1) if class_axis is None else (class_axis,)
    axes = dict.fromkeys(axis % rank for axis in options if rank > 1)
    return [axis for axis in axes if predicted[axis] != 1 and same_but_for_ones(without(predicted, axis), true)]


def find_layout(math: Math, predicted: Shape, true: Shape, form: str | None, class_axis: int | None = None) -> Layout:
    """The layout for these shapes. `form` and `class_axis` are worked out where they are None."""
    rank, stated = len(predicted), form is not None
    if class_axis is not None and not (-rank < class_axis < rank and class_axis):
        raise ValueError(f"class_axis is {class_axis}, but must be an axis of {predicted} other than the batch axis.")
    if form is None:
        if holds_indices(predicted, true):
            form = "sparse"
        else:
            classes = class_axis is not None or (rank == len(true) == 2 and predicted[1] != 1)
            form = "categorical" if classes else "binary"
    if form == "binary":
        return Layout(form)
    if form == "categorical":
        axis = math.channel_axis if class_axis is None else class_axis
        if rank > 1 and predicted[axis] != 1 and fits(predicted, true):
            return Layout(form, axis % rank, stated)
    elif axes := class_axes(math, predicted, true, class_axis):
        return Layout(form, axes[0])
    raise ValueError(
        f"Cross entropy cannot read a prediction of shape {predicted} against a truth of shape {true}. The prediction "
        "comes first. Class indices (sparse) have its shape without the class axis; one-hot rows (categorical) and "
        "binary targets have its very shape. The sparse and categorical forms need two classes or more."
    )


def holds_indices(predicted: Shape, true: Shape) -> bool:
    """Whether a truth lacks an axis of the prediction, as class indices do."""
    return not same_but_for_ones(predicted, true) or (
        len(true) == len(predicted) and _one_against_many(predicted, true)
    )


def _one_against_many(predicted: Shape, true: Shape) -> bool:
    return any(size == 1 and other != 1 for other, size in zip(predicted[1:], true[1:], strict=True))


def entropy(
    math: Math,
    y_pred: Tensor,
    y_true: Tensor,
    layout: Layout,
    from_logits: bool,
    truth: Truth,
    class_weights: Mapping[int, float] | None = None,
) -> Terms:
    """The loss of each element (binary) or of each distribution over classes."""
    form, axis, stated = layout
    if form == "binary":
        y_true, kept = _labels.targets(math, y_pred, y_true, truth)
        losses = binary_entropy(math, y_pred, y_true, from_logits)
    elif form == "categorical":
        y_true, kept = _labels.distributions(math, y_pred, y_true, axis, truth, stated)
        scores, from_logits = _class_scores(math, y_pred, axis, from_logits)
        losses = math.dense_entropy(scores, y_true, axis, from_logits)
    else:
        shape, kept = math.shape(y_pred), _labels.unmasked(math, y_pred)
        if len(y_true.shape) != len(shape) - 1 or len(y_true.shape) > 1:
            y_true = math.reshape(y_true, without(shape, axis))
        kept = None if kept is None else ~math.reduce("all", ~kept, (axis,))
        (y_true, kept), wrong = _labels.indices(math, y_true, shape[axis], truth, kept)
        scores, from_logits = _class_scores(math, y_pred, axis, from_logits)
        y_true = math.to_device(y_true, scores)
        losses = _labels.spoil(math, wrong, math.sparse_entropy(scores, y_true, axis, from_logits))
    if class_weights:
        classes = 2 if form == "binary" else y_pred.shape[axis]
        if form != "sparse":
            y_true = math.convert(y_true > 0.5, "int64") if form == "binary" else math.argmax(y_true, axis)
        losses = losses * math.take(math.constant(weight_table(class_weights, classes), losses), y_true)
    return Terms(losses, kept)


def plain_mean(math: Math, y_pred: Tensor, y_true: Tensor, from_logits: bool, ignored: int | None) -> Tensor | None:
    """The mean of the sparse form in one kernel, if each sample plainly has one class that counts. Otherwise None."""
    shape = y_pred.shape
    if len(shape) != 2 or len(y_true.shape) != 1 or math.dtype(y_true) != "int64" or not math.at_hand(y_pred):
        return None
    if mask_of(y_pred) is not None or not _labels.plainly_within(math, y_true, 0, shape[1] - 1, ignored):
        return None
    scores, from_logits = _class_scores(math, y_pred, 1, from_logits)
    return math.mean_sparse_entropy(scores, y_true, from_logits)


def binary_entropy(math: Math, y_pred: Tensor, y_true: Tensor, from_logits: bool) -> Tensor:
    """The loss of each element, against targets of the prediction's shape and precision."""
    logits = y_pred if from_logits else math.logits_behind(y_pred, "sigmoid")
    if logits is None:
        return math.binary_entropy(math.precise(y_pred), y_true)
    return math.sigmoid_entropy(math.constant(logits, y_true), y_true)


def _class_scores(math: Math, y_pred: Tensor, axis: int, from_logits: bool) -> tuple[Tensor, bool]:
    """The logits if they can be had, or else the probabilities, and which of them it is."""
    if not from_logits and axis == len(y_pred.shape) - 1:
        logits = math.logits_behind(y_pred, "softmax")
        if logits is not None:
            return math.precise(logits), True
    return math.precise(y_pred), from_logits


def check_probabilities(values: Tensor, name: str, fix: str) -> None:
    """Raise if `values` leave [0, 1]. This reads them, so it is for warm-up. NaN is left to the check of the update."""
    array = to_number(values)
    if ((array < -ROUNDING) | (array > 1 + ROUNDING)).any():
        low, high = np.nanmin(array), np.nanmax(array)
        raise ValueError(f"{name} must lie in [0, 1], but the values run from {low:.4g} to {high:.4g}. {fix}")


def check_logits(math: Math, y_pred: Tensor, axis: int | None, name: str) -> None:
    """Raise if `y_pred` holds probabilities. `axis` is its class axis, if known. This reads it, so is for warm-up."""
    axes = {axis} if axis is not None else {math.channel_axis, -1} if len(y_pred.shape) > 1 else set()
    if activation := math.activation_behind(y_pred):
        sign = f"comes from a {activation}"
    elif any(_are_distributions(to_number(y_pred), option) for option in axes):
        sign = "has rows that are not negative and add up to 1"
    else:
        return
    raise ValueError(
        f"{name} {sign}, so it holds probabilities, but from_logits is True. Pass from_logits=False, or take the "
        "last activation off the model."
    )


def check_totals(math: Math, y_pred: Tensor, axis: int, name: str) -> None:
    """Raise if the loss could be lowered by raising every class at once. This reads `y_pred`, so is for warm-up.

    A row may add up to less than 1, as some of a softmax's classes do, unless it comes from a sigmoid.
    """
    totals = np.exp(to_number(math.log_probabilities(math.precise(y_pred), axis, False))).sum(axis)
    excess = abs(totals - 1) if math.activation_behind(y_pred) == "sigmoid" else totals - 1
    if (wrong := totals[excess > 0.02]).size:
        raise ValueError(
            f"{name} adds up to {wrong[0]:.3g} over its classes, on axis {axis}, but must add up to 1. End the model "
            "with a softmax on that axis, or pass its logits with from_logits=True. To score each class on its own, "
            "as a sigmoid does, give one-hot targets and form='binary'."
        )


def _are_distributions(values: np.ndarray, axis: int) -> bool:
    if not values.size or values.shape[axis] < 2 or not (values >= 0).all():
        return False
    # What has passed through float16 or bfloat16 has zeros in its last 13 bits, and adds up only roughly.
    coarse = not (values.astype(np.float32).view(np.uint32) & 0x1FFF).any()
    return bool((abs(values.sum(axis, dtype=np.float64) - 1) < (0.01 if coarse else ROUNDING)).all())
