"""Losses for predicting numbers."""

from fe._core.errors import check_choice, check_number
from fe._core.keys import Keys
from fe.backend import _losses
from fe.backend._align import sample_axes
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import Counted, PairLoss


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

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        terms = _losses.squared_errors(math, y_pred, y_true)
        return self._reduce(math, terms, weights, _losses.last_axis(terms.values))


class L1_Loss(PairLoss):
    """The mean absolute difference, or one of its two smooth forms.

    Args:
        inputs: The keys of the prediction and of the truth.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        average_loss: True gives one number, and False one for each sample.
        loss_type: "L1"; "Smooth", which is quadratic within `beta` of zero; or "Huber", which is `beta` times that.
        beta: Where "Smooth" and "Huber" turn from quadratic to linear.
        sample_weight: The key of a weight for each sample, pixel or element.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        average_loss: bool = True,
        loss_type: str = "L1",
        beta: float = 1.0,
        *,
        sample_weight: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, sample_weight)
        self.loss_type = check_choice("loss_type", loss_type, ("L1", "Smooth", "Huber"))
        self.beta = check_number("beta", beta, above=0)
        if loss_type == "L1" and beta != 1:
            raise ValueError("beta has no effect on loss_type='L1'. Leave it out, or choose 'Smooth' or 'Huber'.")

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        terms = _losses.absolute_errors(math, y_pred, y_true, self.loss_type, self.beta)
        return self._reduce(math, terms, weights, sample_axes(terms.values))
