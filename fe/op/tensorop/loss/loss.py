"""The base classes of losses."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import DataError
from fe._core.keys import Keys, parse_keys
from fe._plan.spec import OpSpec
from fe.backend import _labels
from fe.backend._align import weigh
from fe.backend._dispatch import to_number
from fe.backend._entropy import check_probabilities
from fe.backend._labels import Terms, Truth
from fe.backend._math import Math, Tensor, math_of
from fe.op.tensorop._counts import note_count
from fe.op.tensorop.tensorop import TensorOp

__all__ = ["LossOp"]

Counted = tuple[Tensor, Tensor | float | str]
"""A loss, and what it is a mean over, as `note_count` takes it."""


class LossOp(TensorOp):
    """The base class of losses. Subclass it and define `forward`.

    Args:
        inputs: The keys of the prediction and of the truth, in that order.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        average_loss: Whether `forward` should return one number, rather than a loss for each sample.
    """

    def __init__(
        self,
        inputs: Keys = None,
        outputs: Keys = None,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        average_loss: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.average_loss = average_loss

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(is_loss=True)


class PairLoss(LossOp):
    """A built-in loss of a prediction and a truth. The key `sample_weight`, if any, is its third input."""

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys, ds_id: Keys, average_loss: bool, sample_weight: str | None
    ) -> None:
        name, keys = type(self).__name__, parse_keys(inputs, "inputs")
        if len(keys) != 2:
            raise ValueError(
                f"{name} takes two inputs, the prediction and then the truth, such as ('y_pred', 'y'), but got {keys}. "
                "A key of weights goes in sample_weight."
            )
        if not isinstance(sample_weight, str | None):
            raise TypeError(f"sample_weight is the key that holds the weights, such as 'w', but got {sample_weight!r}.")
        super().__init__(keys + parse_keys(sample_weight, "sample_weight"), outputs, mode, ds_id, average_loss)
        if len(self.outputs) != 1:
            raise ValueError(f"{name} writes one key, the loss, but outputs is {self.outputs}.")

    def forward(self, data: Any, state: Mapping[str, Any]) -> Tensor:
        loss, count = self.counted(data, state)
        note_count(state, self.outputs[0], count)
        return loss

    def counted(self, data: Any, state: Mapping[str, Any]) -> Counted:
        """The loss, and the number of samples, pixels or tokens behind each of its values."""
        math, warmup = math_of(*data), state.get("warmup")
        if warmup:
            self._check_not_text(data[1])
        y_pred = math.convert(data[0])
        y_true = math.convert(data[1], like=y_pred)
        if warmup:
            self._check(math, y_pred, y_true)
        return self._loss(math, y_pred, y_true, data[2] if len(data) > 2 else None)

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        """Look at the values of a warm-up batch, and raise if they are not what this loss is for."""

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        raise NotImplementedError

    def _reduce(self, math: Math, terms: Terms, weights: Tensor | None, axes: tuple[int, ...]) -> Counted:
        """The weighted mean of the `terms` that count: over everything if `average_loss`, else over `axes`."""
        if weights is not None:
            terms = Terms(weigh(math, terms.values, weights), terms.kept)
        over = None if self.average_loss else axes
        return _labels.mean(math, terms, over), _labels.count(math, terms, over)

    def _check_not_text(self, y_true: Any) -> None:
        if texts := [value for value in to_number(y_true).flat[:1] if isinstance(value, str | bytes)]:
            key, text = self.inputs[1], texts[0].decode(errors="replace") if isinstance(texts[0], bytes) else texts[0]
            raise DataError(
                f"The truth {key!r} is text, such as {str(text)!r}, but {type(self).__name__} needs numbers. "
                f"If those are class names, call the data set's number_classes({key!r}) before splitting it."
            )

    def _check_not_logits(
        self, y_pred: Tensor, fix: str = "If the model returns logits, pass from_logits=True."
    ) -> None:
        check_probabilities(
            y_pred,
            f"{type(self).__name__} reads {self.inputs[0]!r} as probabilities, which",
            f"{fix} Otherwise check that inputs is (prediction, truth).",
        )


class LabelLoss(PairLoss):
    """A built-in loss whose truth holds labels, of which one, `ignore_index`, is left out."""

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        average_loss: bool = True,
        *,
        sample_weight: str | None = None,
        ignore_index: int | None = _labels.IGNORED,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, sample_weight)
        self.ignore_index = _labels.check_ignore_index(ignore_index)

    def _truth(self) -> Truth:
        return Truth(self.ignore_index, self.inputs[1])
