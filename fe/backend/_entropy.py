"""Cross entropy before any averaging: which form two shapes call for, its values, and the checks of warm-up."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fe.backend._align import Shape, fits, pair, same_but_for_ones, without
from fe.backend._arguments import weight_table
from fe.backend._dispatch import to_number
from fe.backend._math import Math, Tensor

FORMS = ("binary", "categorical", "sparse")

_ROUNDING = 1e-4
"""How far outside [0, 1] rounding may leave a probability."""


class Layout(NamedTuple):
    """How to read a prediction and its truth."""

    form: str
    axis: int = 0
    """The class axis, counted from the front. The binary form has none."""


def class_axes(math: Math, predicted: Shape, true: Shape, class_axis: int | None = None) -> list[int]:
    """The axes of a prediction that may hold the classes if the truth holds indices, the framework's own first."""
    rank = len(predicted)
    options = (math.channel_axis, -1, 1) if class_axis is None else (class_axis,)
    axes = dict.fromkeys(axis % rank for axis in options if rank > 1)
    return [axis for axis in axes if predicted[axis] != 1 and same_but_for_ones(without(predicted, axis), true)]


def find_layout(math: Math, predicted: Shape, true: Shape, form: str | None, class_axis: int | None = None) -> Layout:
    """The layout for these shapes. `form` and `class_axis` are worked out where they are None."""
    rank = len(predicted)
    if class_axis is not None and not (-rank < class_axis < rank and class_axis):
        raise ValueError(f"class_axis is {class_axis}, but must be an axis of {predicted} other than the batch axis.")
    if form is None:
        if not same_but_for_ones(predicted, true) or (len(true) == rank and _one_against_many(predicted, true)):
            form = "sparse"
        else:
            classes = class_axis is not None or (rank == len(true) == 2 and predicted[1] != 1)
            form = "categorical" if classes else "binary"
    if form == "binary":
        return Layout(form)
    if form == "categorical":
        axis = math.channel_axis if class_axis is None else class_axis
        if rank > 1 and predicted[axis] != 1 and fits(predicted, true):
            return Layout(form, axis % rank)
    elif axes := class_axes(math, predicted, true, class_axis):
        return Layout(form, axes[0])
    raise ValueError(
        f"Cross entropy cannot read a prediction of shape {predicted} against a truth of shape {true}. The prediction "
        "comes first. Class indices (sparse) have its shape without the class axis; one-hot rows (categorical) and "
        "binary targets have its very shape. The sparse and categorical forms need two classes or more."
    )


def _one_against_many(predicted: Shape, true: Shape) -> bool:
    return any(size == 1 and other != 1 for other, size in zip(predicted[1:], true[1:], strict=True))


def entropy(
    math: Math,
    y_pred: Tensor,
    y_true: Tensor,
    layout: Layout,
    from_logits: bool,
    class_weights: Mapping[int, float] | None = None,
    mean: bool = False,
) -> Tensor:
    """The loss of each element (binary) or of each distribution over classes, or the `mean` of those."""
    form, axis = layout
    if not from_logits and (form == "binary" or axis == len(y_pred.shape) - 1):
        logits = math.logits_behind(y_pred, "sigmoid" if form == "binary" else "softmax")
        if logits is not None:
            y_pred, from_logits = logits, True
    if form == "sparse":
        y_pred = math.precise(y_pred)
        y_true = math.convert(y_true, "int64", y_pred)
        if len(y_true.shape) != len(y_pred.shape) - 1 or len(y_true.shape) > 1:
            y_true = math.reshape(y_true, without(math.shape(y_pred), axis))
        losses = math.sparse_entropy(y_pred, y_true, axis, from_logits, mean and not class_weights)
        if not class_weights:
            return losses
    else:
        y_pred, y_true = pair(math, y_pred, y_true)
        if form == "categorical":
            losses = math.dense_entropy(y_pred, y_true, axis, from_logits)
        else:
            losses = math.sigmoid_entropy(y_pred, y_true) if from_logits else math.binary_entropy(y_pred, y_true)
    if class_weights:
        classes = 2 if form == "binary" else y_pred.shape[axis]
        if form != "sparse":
            y_true = math.convert(y_true > 0.5, "int64") if form == "binary" else math.argmax(y_true, axis)
        losses = losses * math.take(math.constant(weight_table(class_weights, classes), losses), y_true)
    return math.reduce("mean", losses) if mean else losses


def check_probabilities(values: Tensor, name: str, fix: str) -> None:
    """Raise if `values` leave [0, 1]. This reads them, so it is for warm-up. NaN is left to the check of the update."""
    array = to_number(values)
    if ((array < -_ROUNDING) | (array > 1 + _ROUNDING)).any():
        low, high = np.nanmin(array), np.nanmax(array)
        raise ValueError(f"{name} must lie in [0, 1], but the values run from {low:.4g} to {high:.4g}. {fix}")


def check_indices(values: Tensor, classes: int, name: str) -> None:
    """Raise unless `values` are class indices. This reads them, so it is for warm-up."""
    array = to_number(values)
    wrong = array[(array < 0) | (array >= classes) | (array % 1 != 0)]
    if wrong.size:
        raise ValueError(
            f"{name} holds {wrong[0]}, but the prediction has {classes} classes, so class indices are whole numbers "
            f"from 0 to {classes - 1}. Number the classes from 0, and give the model one output for each."
        )
