"""Losses for predicting numbers."""

from fe._core.keys import Keys
from fe.backend._align import pair
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import PairLoss


class MeanSquaredError(PairLoss):
    """The mean of the squared differences. (N, 1) is matched with (N,); any other mismatch of shapes raises.

    Args:
        inputs: The keys of the prediction and of the truth.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        average_loss: True gives one number. False averages over the last axis only, unless that is the batch axis.
        sample_weight: The key of a weight for each sample, pixel or element.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        average_loss: bool = True,
        *,
        sample_weight: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, sample_weight)

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        y_pred, y_true = pair(math, y_pred, y_true)
        return self._reduce(math, (y_pred - y_true) ** 2, weights, (-1,) if len(y_pred.shape) > 1 else ())
