"""Losses for predicting masks."""

from collections.abc import Mapping

from fe._core.channels import ChannelAxis, check_channel_axis
from fe._core.errors import check_number
from fe._core.keys import Keys
from fe.backend import _labels, _losses
from fe.backend._align import same_but_for_ones, weigh
from fe.backend._arguments import parse_weights
from fe.backend._labels import IGNORED, Terms
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import Counted, LabelLoss


class DiceLoss(LabelLoss):
    """One minus the Dice score of each sample and channel.

    Args:
        inputs: The keys of the predicted and of the true masks, both in [0, 1].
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
    ) -> None:
        super().__init__(
            inputs, outputs, mode, ds_id, average_loss, sample_weight=sample_weight, ignore_index=ignore_index
        )
        self.channel_axis = check_channel_axis(channel_axis)
        self.soft_dice, self.channel_average = soft_dice, channel_average
        self.channel_weights = parse_weights(channel_weights, "channel_weights")
        self.epsilon = check_number("epsilon", epsilon, at_least=0)

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        self._check_not_logits(y_pred, "If the model returns logits, end it with a sigmoid or a softmax.")

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        y_pred, (y_true, kept), axis = _losses.dice_masks(math, y_pred, y_true, self.channel_axis, self._truth())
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
