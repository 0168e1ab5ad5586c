"""Losses for predicting masks."""

from collections.abc import Mapping

from fe._core.channels import ChannelAxis, check_channel_axis, find_channel_axis
from fe._core.errors import check_number
from fe._core.keys import Keys
from fe.backend import _labels, _losses
from fe.backend._align import along, same_but_for_ones, weigh
from fe.backend._arguments import parse_weights
from fe.backend._entropy import check_logits, class_axes, holds_indices
from fe.backend._labels import IGNORED, Terms
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import Counted, LabelLoss


class DiceLoss(LabelLoss):
    """One minus the Dice score of each sample and channel.

    Args:
        inputs: The keys of the predicted and of the true masks, both in [0, 1]. The truth may instead hold class
            indices, without the channel axis.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        soft_dice: Measure a mask's size as its sum of squares.
        average_loss: Average over the samples.
        channel_average: Average over the channels.
        channel_weights: A weight for each channel index; those not listed weigh 1.
        epsilon: Keeps the divisor above zero.
        sample_weight: The key of a weight for each sample, which multiplies its loss, or for each pixel, which
            multiplies its part in the overlap and in both sizes.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
        channel_axis: The masks' channel axis, or None if they have none. "auto" is 1 on torch and last on
            TensorFlow, and refuses a shape in which that may be an axis of pixels, such as (N, H, W).
        from_logits: The prediction holds logits. They go through a softmax if the truth holds class indices, and
            through a sigmoid if it has the prediction's shape.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        soft_dice: bool = False,
        average_loss: bool = True,
        channel_average: bool = True,
        channel_weights: Mapping[int, float] | None = None,
        epsilon: float = 1e-6,
        *,
        sample_weight: str | None = None,
        ignore_index: int | None = IGNORED,
        channel_axis: ChannelAxis = "auto",
        from_logits: bool = False,
    ) -> None:
        super().__init__(
            inputs, outputs, mode, ds_id, average_loss, sample_weight=sample_weight, ignore_index=ignore_index
        )
        self.channel_axis = check_channel_axis(channel_axis)
        self.soft_dice, self.channel_average, self.from_logits = soft_dice, channel_average, from_logits
        self.channel_weights = parse_weights(channel_weights, "channel_weights")
        self.epsilon = check_number("epsilon", epsilon, at_least=0)

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        if self.from_logits:
            check_logits(math, y_pred, self._class_axis(math, y_pred, y_true), f"DiceLoss's {self.inputs[0]!r}")
        else:
            self._check_not_logits(y_pred)

    def _class_axis(self, math: Math, y_pred: Tensor, y_true: Tensor) -> int | None:
        """The prediction's channel axis, if the truth holds class indices."""
        predicted, true = tuple(y_pred.shape), tuple(y_true.shape)
        if self.channel_axis is None or len(predicted) < 3 or not holds_indices(predicted, true):
            return None
        given = None if self.channel_axis == "auto" else find_channel_axis(predicted, self.channel_axis, 1)
        return next(iter(class_axes(math, predicted, true, given)), None)

    def _masks(self, math: Math, y_pred: Tensor, y_true: Tensor) -> tuple[Tensor, Terms, int | None]:
        """The predicted probabilities, the true masks in their shape, and their channel axis."""
        axis = self._class_axis(math, y_pred, y_true)
        if axis is None:
            y_pred = math.sigmoid(math.precise(y_pred)) if self.from_logits else y_pred
            return _losses.dice_masks(math, y_pred, y_true, self.channel_axis, self._truth())
        kept, y_pred = _labels.unmasked(math, y_pred), math.precise(y_pred)
        y_pred = math.exp(math.log_softmax(y_pred, axis)) if self.from_logits else y_pred
        sizes = list(math.shape(y_pred))
        classes, sizes[axis] = sizes[axis], 1
        kept = None if kept is None else ~math.reduce("all", ~kept, (axis,), True)
        (labels, kept), wrong = _labels.indices(math, math.reshape(y_true, sizes), classes, self._truth(), kept)
        channels = along(math, math.arange(classes, y_pred), axis, len(sizes))
        masks = _labels.spoil(math, wrong, math.constant(labels == channels, y_pred))
        if kept is not None:  # An ignored class loses its channel too.
            kept = kept & (channels != (-1 if self.ignore_index is None else self.ignore_index))
        return _labels.zero_unless(math, kept, y_pred), Terms(_labels.zero_unless(math, kept, masks), kept), axis

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        y_pred, (y_true, kept), axis = self._masks(math, y_pred, y_true)
        of_pixels = None
        if weights is not None and not same_but_for_ones(math.convert(weights).shape, y_pred.shape[:1]):
            of_pixels, weights = weigh(math, math.ones_like(y_pred), weights), None
        overlap, total = _losses.dice_parts(math, y_pred, y_true, axis, self.soft_dice, of_pixels)
        losses = _losses.weigh_channels(math, 1 - overlap / (total + self.epsilon), self.channel_weights)
        if weights is not None:
            losses = weigh(math, losses, weights)
        terms = Terms(losses, None if kept is None else _losses.sum_pixels(math, math.constant(kept, y_true), axis) > 0)
        axes = (0,) * self.average_loss + (1,) * self.channel_average
        return _labels.mean(math, terms, axes), _labels.count(math, terms, axes)
