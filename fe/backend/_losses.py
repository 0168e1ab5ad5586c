"""Losses for each element, before any weighing or averaging. The loss functions and the loss ops share them."""

from collections.abc import Mapping

from fe._core.errors import check_choice, check_number
from fe.backend._align import along, pair, sample_axes
from fe.backend._arguments import parse_weights, weight_table
from fe.backend._entropy import Layout, entropy
from fe.backend._math import Math, Tensor

REDUCTIONS = ("sum", "mean", "none")


def last_axis(losses: Tensor) -> tuple[int, ...]:
    """The last axis, unless that is the batch axis."""
    return sample_axes(losses)[-1:]


def squared_errors(math: Math, y_pred: Tensor, y_true: Tensor) -> Tensor:
    """The square of each difference."""
    y_pred, y_true = pair(math, y_pred, y_true)
    return (y_pred - y_true) ** 2


def absolute_errors(math: Math, y_pred: Tensor, y_true: Tensor, kind: str = "L1", beta: float = 1.0) -> Tensor:
    """The size of each difference, as it is ("L1") or rounded off within `beta` of zero ("Smooth" and "Huber")."""
    y_pred, y_true = pair(math, y_pred, y_true)
    error = y_pred - y_true
    size = math.abs(error)
    if kind == "L1":
        return size
    smooth = math.where(size < beta, error**2 / (2 * beta), size - beta / 2)
    return smooth * beta if kind == "Huber" else smooth


def hinges(math: Math, y_pred: Tensor, y_true: Tensor) -> Tensor:
    """How far each prediction falls short of a margin of 1. A truth of 0 counts as -1."""
    y_pred, y_true = pair(math, y_pred, y_true)
    shortfall = 1 - y_pred * (y_true - math.constant(y_true == 0, y_true))
    return math.where(shortfall < 0, math.zeros_like(shortfall), shortfall)


def check_focal(gamma: float, alpha: float | None, shapes: str, samples: str, label_smoothing: float) -> None:
    """Refuse settings that the focal loss has no meaning for."""
    check_number("gamma", gamma, at_least=0)
    if alpha is not None:
        check_number("alpha", alpha, at_most=1)
    check_number("label_smoothing", label_smoothing, at_least=0, at_most=1)
    check_choice("shape_reduction", shapes, REDUCTIONS)
    check_choice("sample_reduction", samples, REDUCTIONS)


def focal_terms(
    math: Math,
    y_pred: Tensor,
    y_true: Tensor,
    gamma: float,
    alpha: float | None,
    from_logits: bool,
    normalize: bool,
    label_smoothing: float,
) -> Tensor:
    """Binary cross entropy, scaled down where the prediction is already right."""
    scores, y_true = pair(math, y_pred, y_true)
    targets = y_true * (1 - label_smoothing) + label_smoothing / 2
    losses = entropy(math, math.convert(y_pred, like=scores), targets, Layout("binary"), from_logits)
    if gamma:
        probabilities = math.sigmoid(scores) if from_logits else scores
        wrong = probabilities * (1 - targets) + (1 - probabilities) * targets
        # Below 1, the power's slope at zero is infinite.
        losses = losses * math.maximum(wrong, math.constant(1e-12, wrong)) ** gamma
    if alpha is not None and alpha >= 0:
        losses = losses * (alpha * targets + (1 - alpha) * (1 - targets))
    if normalize:
        positives = math.reduce("sum", y_true, sample_axes(y_true), keepdims=True)
        losses = losses / math.maximum(positives, math.ones_like(positives))
    return losses


def reduce_focal(math: Math, losses: Tensor, shapes: str, samples: str) -> Tensor:
    """`losses` reduced within each sample by `shapes`, and then over the batch by `samples`."""
    if shapes != "none":
        losses = math.reduce(shapes, losses, sample_axes(losses))
    return losses if samples == "none" else math.reduce(samples, losses, (0,)[: len(losses.shape)])


def dice_parts(math: Math, y_pred: Tensor, y_true: Tensor, soft: bool, weights: Tensor = None) -> tuple[Tensor, Tensor]:
    """Twice the overlap of two masks, and the sum of their sizes, each as (N, C). `weights` weighs their pixels."""
    rank = len(y_pred.shape)
    if rank < 3:
        raise ValueError(
            f"Dice takes masks with a batch axis, a channel axis and pixels, but the shape is {tuple(y_pred.shape)}."
        )
    pixels = tuple(axis for axis in range(1, rank) if axis != math.channel_axis % rank)
    overlap, total = 2 * y_pred * y_true, y_pred**2 + y_true**2 if soft else y_pred + y_true
    if weights is not None:
        overlap, total = overlap * weights, total * weights
    return math.reduce("sum", overlap, pixels), math.reduce("sum", total, pixels)


def weigh_channels(math: Math, scores: Tensor, weights: Mapping[int, float] | Tensor) -> Tensor:
    """(N, C) `scores` times a weight for each channel, from a vector or from a dict in which the rest weigh 1."""
    channels = scores.shape[1]
    if isinstance(weights, Mapping):
        listed = parse_weights(weights, "channel_weights")
        weights = weight_table(listed, channels, "channel_weights") if listed else None
    if weights is None:
        return scores
    row = along(math, math.constant(weights, scores), 1, 2)
    if channels not in (row.shape[1], None):
        raise ValueError(f"channel_weights has {row.shape[1]} weights, but the masks have {channels} channels.")
    return scores * row
