"""Losses as functions. Mind the order: the cross entropies and `dice_score` take the prediction first.

Each computes in at least float32. None broadcasts: (N, 1) is matched with (N,), and any other mismatch raises.
What a Keras mask on the prediction hides is left out, and a mean of nothing is 0.
"""

from collections.abc import Mapping

from fe._core.channels import ChannelAxis
from fe._core.errors import check_number
from fe.backend import _losses
from fe.backend._align import sample_axes
from fe.backend._arguments import parse_weights
from fe.backend._entropy import entropy, find_layout
from fe.backend._labels import IGNORED, Truth, check_ignore_index, mean
from fe.backend._math import Math, Tensor, math_of

_ClassWeights = Mapping[int, float] | None


def _tensors(y_pred: Tensor, y_true: Tensor) -> tuple[Math, Tensor, Tensor]:
    math = math_of(y_pred, y_true)
    y_pred = math.convert(y_pred, like=y_true)
    return math, y_pred, math.convert(y_true, like=y_pred)


def _cross_entropy(
    form: str,
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool,
    average: bool,
    class_weights: _ClassWeights,
    ignore_index: int | None,
) -> Tensor:
    math, y_pred, y_true = _tensors(y_pred, y_true)
    layout = find_layout(math, tuple(y_pred.shape), tuple(y_true.shape), form)
    truth = Truth(check_ignore_index(ignore_index))
    terms = entropy(math, y_pred, y_true, layout, from_logits, truth, parse_weights(class_weights))
    return mean(math, terms, None if average else sample_axes(terms.values) if form == "binary" else ())


def binary_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: _ClassWeights = None,
    *,
    ignore_index: int | None = IGNORED,
) -> Tensor:
    """Cross entropy of independent yes-or-no predictions.

    Args:
        y_pred: Probabilities, or logits.
        y_true: Targets in [0, 1], with the same shape.
        from_logits: Whether `y_pred` holds logits.
        average_loss: True gives one number, and False one for each sample.
        class_weights: Weights for the elements whose target is class 0 or class 1.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
    """
    return _cross_entropy("binary", y_pred, y_true, from_logits, average_loss, class_weights, ignore_index)


def categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: _ClassWeights = None,
    *,
    ignore_index: int | None = IGNORED,
) -> Tensor:
    """Cross entropy against one-hot or soft labels. The class axis is 1 on torch, and otherwise the last.

    Args:
        y_pred: Probabilities, or logits.
        y_true: A distribution over the classes, with the same shape.
        from_logits: Whether `y_pred` holds logits.
        average_loss: True gives one number. False keeps every axis but the class axis.
        class_weights: A weight for each class, chosen by the argmax of `y_true`. Those not listed weigh 1.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
    """
    return _cross_entropy("categorical", y_pred, y_true, from_logits, average_loss, class_weights, ignore_index)


def sparse_categorical_crossentropy(
    y_pred: Tensor,
    y_true: Tensor,
    from_logits: bool = False,
    average_loss: bool = True,
    class_weights: _ClassWeights = None,
    *,
    ignore_index: int | None = IGNORED,
) -> Tensor:
    """Cross entropy against class indices.

    Args:
        y_pred: Probabilities, or logits. The class axis is 1 on torch and otherwise the last, or the other of those
            two if only that one fits `y_true`.
        y_true: An index for each sample, pixel or token.
        from_logits: Whether `y_pred` holds logits.
        average_loss: True gives one number. False keeps every axis but the class axis.
        class_weights: A weight for each class index. Those not listed weigh 1.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
    """
    return _cross_entropy("sparse", y_pred, y_true, from_logits, average_loss, class_weights, ignore_index)


def mean_squared_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The squared differences, averaged over the last axis unless that is the batch axis."""
    math = math_of(y_pred, y_true)
    terms = _losses.squared_errors(math, y_pred, y_true)
    return mean(math, terms, _losses.last_axis(terms.values))


def hinge(y_true: Tensor, y_pred: Tensor, *, ignore_index: int | None = IGNORED) -> Tensor:
    """`max(1 - y_true * y_pred, 0)`, averaged like `mean_squared_error`. The truth is 1 or -1; 0 counts as -1."""
    math = math_of(y_pred, y_true)
    terms = _losses.hinges(math, y_pred, y_true, Truth(check_ignore_index(ignore_index)))
    return mean(math, terms, _losses.last_axis(terms.values))


def _absolute(y_true: Tensor, y_pred: Tensor, kind: str, beta: float) -> Tensor:
    math = math_of(y_pred, y_true)
    terms = _losses.absolute_errors(math, y_pred, y_true, kind, check_number("beta", beta, above=0))
    return mean(math, terms, sample_axes(terms.values))


def l1_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Each sample's mean absolute difference."""
    return _absolute(y_true, y_pred, "L1", 1.0)


def smooth_l1_loss(y_true: Tensor, y_pred: Tensor, beta: float = 1.0) -> Tensor:
    """Each sample's mean of `d**2 / (2 * beta)` for differences `d` below `beta`, and `d - beta / 2` for the rest."""
    return _absolute(y_true, y_pred, "Smooth", beta)


def huber(y_true: Tensor, y_pred: Tensor, beta: float = 1.0) -> Tensor:
    """Each sample's mean Huber loss, which is `beta` times `smooth_l1_loss`."""
    return _absolute(y_true, y_pred, "Huber", beta)


def focal_loss(
    y_true: Tensor,
    y_pred: Tensor,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    from_logits: bool = False,
    normalize: bool = True,
    shape_reduction: str = "sum",
    sample_reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    ignore_index: int | None = IGNORED,
) -> Tensor:
    """Binary cross entropy that pays less heed to what is already predicted well.

    Args:
        y_true: Targets in [0, 1].
        y_pred: Probabilities, or logits, with the same shape.
        gamma: Each loss is multiplied by the probability of the wrong answer, to this power.
        alpha: The weight of positives; negatives weigh `1 - alpha`. None, or a negative number, weighs both 1.
        from_logits: Whether `y_pred` holds logits.
        normalize: Divide each sample's losses by its number of positives, if it has more than one.
        shape_reduction: "sum", "mean" or "none", within each sample.
        sample_reduction: "sum", "mean" or "none", over the batch.
        label_smoothing: How far to move the targets towards 0.5, from 0 to 1.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
    """
    _losses.check_focal(gamma, alpha, shape_reduction, sample_reduction, label_smoothing)
    math = math_of(y_pred, y_true)
    truth = Truth(check_ignore_index(ignore_index))
    terms = _losses.focal_terms(math, y_pred, y_true, gamma, alpha, from_logits, normalize, label_smoothing, truth)
    return _losses.reduce_focal(math, terms, shape_reduction, sample_reduction)[0]


def dice_score(
    y_pred: Tensor,
    y_true: Tensor,
    soft_dice: bool = False,
    sample_average: bool = False,
    channel_average: bool = False,
    channel_weights: Mapping[int, float] | Tensor = None,
    mask_overlap: bool = True,
    threshold: float | None = None,
    empty_nan: bool = True,
    epsilon: float = 1e-6,
    *,
    ignore_index: int | None = IGNORED,
    channel_axis: ChannelAxis = "auto",
) -> Tensor:
    """`2 * overlap / (size of both masks + epsilon)` for each sample and channel, as (N, C).

    Args:
        y_pred: Predicted masks in [0, 1].
        y_true: True masks, with the same shape.
        soft_dice: Measure a mask's size as its sum of squares.
        sample_average: Average over the samples.
        channel_average: Average over the channels, after any average over the samples.
        channel_weights: Multiplies each channel's score. A vector, or a dict in which those not listed weigh 1.
        mask_overlap: False first sets each pixel to 0 in all but its strongest predicted channel.
        threshold: Predictions above it count as 1, and the rest as 0. None leaves them as they are.
        empty_nan: Score NaN where both masks are empty, and leave those out of the averages. False scores 0.
        epsilon: Keeps the divisor above zero.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
        channel_axis: The masks' channel axis, or None if they have none. "auto" is 1 on torch and otherwise the
            last, and refuses a shape in which that may be an axis of pixels, such as (N, H, W).
    """
    math, y_pred, y_true = _tensors(y_pred, y_true)
    truth = Truth(check_ignore_index(ignore_index))
    y_pred, (y_true, _), channels = _losses.dice_masks(math, y_pred, y_true, channel_axis, truth)
    if not mask_overlap and channels is not None:
        y_pred = y_pred * math.constant(y_pred == math.reduce("max", y_pred, (channels,), True), y_pred)
    if threshold is not None:
        y_pred = math.constant(y_pred > threshold, y_pred)
    overlap, total = _losses.dice_parts(math, y_pred, y_true, channels, soft_dice)
    scores = _losses.weigh_channels(math, overlap / (total + epsilon), channel_weights)
    counted = total != 0 if empty_nan else math.convert(math.ones_like(total), "bool")
    for axis in (0,) * sample_average + (-1,) * channel_average:
        count = math.reduce("sum", math.constant(counted, scores), (axis,))
        scores = math.reduce("sum", scores, (axis,)) / math.maximum(count, math.ones_like(count))
        counted = count > 0
    return math.where(counted, scores, math.constant(float("nan"), scores)) if empty_nan else scores
