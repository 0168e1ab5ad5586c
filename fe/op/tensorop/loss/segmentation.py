"""Losses for predicting masks."""

from collections.abc import Mapping

from fe._core.errors import check_number
from fe._core.keys import Keys
from fe.backend import _losses
from fe.backend._align import pair, same_but_for_ones, weigh
from fe.backend._arguments import parse_weights
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import PairLoss


class DiceLoss(PairLoss):
    """One minus the Dice score of each sample and channel. The channel axis is 1 on torch and last on TensorFlow.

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
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, sample_weight)
        self.soft_dice, self.channel_average = soft_dice, channel_average
        self.channel_weights = parse_weights(channel_weights, "channel_weights")
        self.epsilon = check_number("epsilon", epsilon, at_least=0)

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        self._check_not_logits(y_pred, "If the model returns logits, end it with a sigmoid or a softmax.")
        self._check_targets(y_true)

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        y_pred, y_true = pair(math, y_pred, y_true)
        of_pixels = None
        if weights is not None and not same_but_for_ones(math.convert(weights).shape, y_pred.shape[:1]):
            of_pixels, weights = weigh(math, math.ones_like(y_pred), weights), None
        overlap, total = _losses.dice_parts(math, y_pred, y_true, self.soft_dice, of_pixels)
        losses = _losses.weigh_channels(math, 1 - overlap / (total + self.epsilon), self.channel_weights)
        if weights is not None:
            losses = weigh(math, losses, weights)
        return math.reduce("mean", losses, (0,) * self.average_loss + (1,) * self.channel_average)
