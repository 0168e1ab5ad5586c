"""Losses for predicting classes."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import check_choice
from fe._core.keys import Keys
from fe.backend._entropy import FORMS, Layout, check_indices, class_axes, entropy, find_layout, parse_weights
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import PairLoss


class CrossEntropy(PairLoss):
    """Binary, categorical or sparse cross entropy.

    The shapes choose the form. A truth that lacks the class axis holds class indices (sparse), whether for each
    sample, pixel or token. A truth with the shape of an (N, K) prediction holds one-hot or soft rows (categorical).
    Any other truth with the prediction's shape holds binary targets. Warm-up refuses probabilities outside [0, 1] and
    class indices out of range.

    Args:
        inputs: The keys of the prediction and of the truth.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        from_logits: Whether the prediction holds logits, rather than probabilities.
        average_loss: True gives one number. False gives (N,) for the binary form, and otherwise keeps every axis
            but the class axis.
        form: "binary", "categorical" or "sparse", to overrule the shapes. Multi-label targets need "binary".
        class_weights: A weight for each class index; those not listed weigh 1. The mean is not divided by their sum.
        sample_weight: The key of a weight for each sample, pixel or token.
        class_axis: The prediction's class axis. The default is 1 on torch and the last on TensorFlow, or the other of
            those two if only that one fits the class indices.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = "!infer",
        ds_id: Keys = None,
        from_logits: bool = False,
        average_loss: bool = True,
        form: str | None = None,
        class_weights: Mapping[int, float] | None = None,
        *,
        sample_weight: str | None = None,
        class_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, average_loss, sample_weight)
        self.from_logits = from_logits
        self.form = check_choice("form", form, (None, *FORMS))
        self.class_weights = parse_weights(class_weights)
        if form == "binary" and class_axis is not None:
            raise ValueError("The binary form has no class axis. Leave out class_axis, or choose another form.")
        self.class_axis = class_axis
        self._shapes: Any = None
        self._layout = Layout("binary")

    def _layout_of(self, math: Math, y_pred: Tensor, y_true: Tensor) -> Layout:
        shapes = (math, tuple(y_pred.shape), tuple(y_true.shape))
        if shapes != self._shapes:
            layout = find_layout(*shapes, self.form, self.class_axis)
            # A batch with as many tokens as classes fits both axes, and must be read like the batches before it.
            settled = self._shapes and self._shapes[0] is math and self._layout.form == layout.form == "sparse"
            if not (settled and len(self._shapes[1]) == len(shapes[1]) and self._layout.axis in class_axes(*shapes)):
                self._layout = layout
            self._shapes = shapes
        return self._layout

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        form, axis = self._layout_of(math, y_pred, y_true)
        if not self.from_logits:
            self._check_not_logits(y_pred)
        if form == "sparse":
            check_indices(y_true, y_pred.shape[axis], f"The truth {self.inputs[1]!r}")
        else:
            self._check_targets(y_true)

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        layout = self._layout_of(math, y_pred, y_true)
        plain_mean = self.average_loss and weights is None
        losses = entropy(math, y_pred, y_true, layout, self.from_logits, self.class_weights, plain_mean)
        if plain_mean:
            return losses
        return self._reduce(
            math, losses, weights, tuple(range(1, len(losses.shape))) if layout.form == "binary" else ()
        )
