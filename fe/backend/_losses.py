"""Losses for each element, before any weighing or averaging. The loss functions and the loss ops share them."""

from collections.abc import Mapping

from fe._core.channels import ChannelAxis, find_channel_axis
from fe._core.errors import check_choice, check_number
from fe.backend import _labels
from fe.backend._align import along, pair, sample_axes
from fe.backend._arguments import parse_weights, weight_table
from fe.backend._entropy import binary_entropy
from fe.backend._labels import Terms, Truth, zero_unless
from fe.backend._math import Math, Tensor

REDUCTIONS = ("sum", "mean", "none")


def last_axis(losses: Tensor) -> tuple[int, ...]:
    """The last axis, unless that is the batch axis."""
    return sample_axes(losses)[-1:]


def _errors(math: Math, y_pred: Tensor, y_true: Tensor) -> Terms:
    kept = _labels.unmasked(math, y_pred)
    y_pred, y_true = pair(math, y_pred, y_true)
    return Terms(zero_unless(math, kept, y_pred - y_true), kept)


def squared_errors(math: Math, y_pred: Tensor, y_true: Tensor) -> Terms:
    """The square of each difference."""
    error, kept = _errors(math, y_pred, y_true)
    return Terms(error**2, kept)


def absolute_errors(math: Math, y_pred: Tensor, y_true: Tensor, kind: str = "L1", beta: float = 1.0) -> Terms:
    """The size of each difference, as it is ("L1") or rounded off within `beta` of zero ("Smooth" and "Huber")."""
    error, kept = _errors(math, y_pred, y_true)
    size = math.abs(error)
    if kind == "L1":
        return Terms(size, kept)
    smooth = math.where(size < beta, error**2 / (2 * beta), size - beta / 2)
    return Terms(smooth * beta if kind == "Huber" else smooth, kept)


def hinges(math: Math, y_pred: Tensor, y_true: Tensor, truth: Truth) -> Terms:
    """How far each prediction falls short of a margin of 1. A truth of 0 counts as -1."""
    fix = "Hinge's labels are 1 and -1. Encode class indices with Onehot or Hadamard first."
    y_true, kept = _labels.targets(math, y_pred, y_true, truth, -1, fix)
    shortfall = 1 - pair(math, y_pred, y_true)[0] * (y_true - math.constant(y_true == 0, y_true))
    return Terms(math.where(shortfall < 0, math.zeros_like(shortfall), shortfall), kept)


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
    truth: Truth,
) -> Terms:
    """Binary cross entropy, scaled down where the prediction is already right."""
    y_true, kept = _labels.targets(math, y_pred, y_true, truth)
    scores = math.precise(math.convert(y_pred, like=y_true))
    targets = y_true * (1 - label_smoothing) + label_smoothing / 2
    losses = binary_entropy(math, math.convert(y_pred, like=scores), targets, from_logits)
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
    return Terms(losses, kept)


def reduce_focal(math: Math, terms: Terms, shapes: str, samples: str) -> tuple[Tensor, Tensor]:
    """`terms` reduced within each sample by `shapes`, then over the batch by `samples`, and the result's count."""
    losses, kept = terms
    within, batch = () if shapes == "none" else sample_axes(losses), (0,)[: len(losses.shape)]
    if shapes == "sum":
        losses = math.reduce("sum", zero_unless(math, kept, losses), within)
        terms, within = Terms(losses, None if kept is None else ~math.reduce("all", ~kept, within)), ()
    axes = batch + within if samples == "mean" else within
    losses, counts = _labels.mean(math, terms, axes), _labels.count(math, terms, axes)
    return math.reduce("sum", losses, batch) if samples == "sum" else losses, counts


def dice_masks(
    math: Math, y_pred: Tensor, y_true: Tensor, channel_axis: ChannelAxis, truth: Truth
) -> tuple[Tensor, Terms, int | None]:
    """The predicted masks, the true ones, and their channel axis, if they have one."""
    if truth.ignore_index in (0, 1):
        raise ValueError("Masks are made of 0 and 1, so ignore_index can be neither. Use channel_weights instead.")
    axis = find_channel_axis(tuple(y_pred.shape), channel_axis, math.channel_axis)
    masks = _labels.targets(math, y_pred, y_true, truth)
    return zero_unless(math, masks.kept, pair(math, y_pred, masks.values)[0]), masks, axis


def sum_pixels(math: Math, masks: Tensor, axis: int | None) -> Tensor:
    """The sum of each sample's channel, as (N, C). `axis` is the channel axis; None stands for one channel."""
    sums = math.reduce("sum", masks, tuple(other for other in sample_axes(masks) if other != axis))
    return math.expand_dims(sums, 1) if axis is None else sums


def dice_parts(
    math: Math, y_pred: Tensor, y_true: Tensor, axis: int | None, soft: bool, weights: Tensor = None
) -> tuple[Tensor, Tensor]:
    """Twice the overlap of two masks, and the sum of their sizes, each as (N, C). `weights` weighs their pixels."""
    overlap, total = 2 * y_pred * y_true, y_pred**2 + y_true**2 if soft else y_pred + y_true
    if weights is not None:
        overlap, total = overlap * weights, total * weights
    return sum_pixels(math, overlap, axis), sum_pixels(math, total, axis)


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
