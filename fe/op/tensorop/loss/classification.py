"""Losses for predicting classes."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import check_choice, warn
from fe._core.keys import Keys
from fe.backend import _losses
from fe.backend._align import sample_axes, weigh
from fe.backend._arguments import parse_weights
from fe.backend._dispatch import to_number
from fe.backend._entropy import FORMS, Layout, check_indices, check_probabilities, class_axes, entropy, find_layout
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import PairLoss, PlainLoss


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
            same_rank = settled and len(self._shapes[1]) == len(shapes[1])
            if not (same_rank and self._layout.axis in class_axes(*shapes, self.class_axis)):
                self._layout = layout
            self._shapes = shapes
        return self._layout

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        form, axis = self._layout_of(math, y_pred, y_true)
        if not self.from_logits:
            self._check_not_logits(y_pred)
        if form != "sparse":
            self._check_targets(y_true)
            return
        check_indices(y_true, y_pred.shape[axis], f"The truth {self.inputs[1]!r}")
        candidates = class_axes(math, y_pred.shape, y_true.shape, self.class_axis)
        if axis == 1 and candidates == [1, 2]:
            warn(
                f"CrossEntropy takes the classes of {self.inputs[0]!r} from axis 1, but in the shape "
                f"{tuple(y_pred.shape)} they could be last too. Pass class_axis=-1 if they are, and else class_axis=1."
            )

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        layout = self._layout_of(math, y_pred, y_true)
        plain_mean = self.average_loss and weights is None
        losses = entropy(math, y_pred, y_true, layout, self.from_logits, self.class_weights, plain_mean)
        if plain_mean:
            return losses
        return self._reduce(math, losses, weights, sample_axes(losses) if layout.form == "binary" else ())


class Hinge(PlainLoss):
    """`max(1 - truth * prediction, 0)`, for scores that should be beyond a margin of 1 on the side of their label.

    Args:
        inputs: The keys of the prediction and of the truth, which is 1 or -1. A truth of 0 counts as -1.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        average_loss: True gives one number. False averages over the last axis only, unless that is the batch axis.
        sample_weight: The key of a weight for each sample, pixel or element.
    """

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        check_probabilities(
            abs(to_number(y_true)),
            f"The size of Hinge's truth {self.inputs[1]!r}",
            "Its labels are 1 and -1. Encode class indices with Onehot or Hadamard first.",
        )

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        losses = _losses.hinges(math, y_pred, y_true)
        return self._reduce(math, losses, weights, _losses.last_axis(losses))


class FocalLoss(PairLoss):
    """Binary cross entropy that pays less heed to what is already predicted well, for rare positives.

    Args:
        inputs: The keys of the prediction and of the truth, which have one shape.
        outputs: The key of the loss.
        gamma: Each loss is multiplied by the probability of the wrong answer, to this power.
        alpha: The weight of positives; negatives weigh `1 - alpha`. None, or a negative number, weighs both 1.
        sample_reduction: "sum", "mean" or "none", over the batch.
        shape_reduction: "sum", "mean" or "none", within each sample.
        from_logits: Whether the prediction holds logits, rather than probabilities.
        normalize: Divide each sample's losses by its number of positives, if it has more than one.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        label_smoothing: How far to move the targets towards 0.5, from 0 to 1.
        sample_weight: The key of a weight for each sample, pixel or element.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        gamma: float = 2.0,
        alpha: float | None = 0.25,
        sample_reduction: str = "mean",
        shape_reduction: str = "sum",
        from_logits: bool = False,
        normalize: bool = True,
        mode: Keys = "!infer",
        *,
        ds_id: Keys = None,
        label_smoothing: float = 0.0,
        sample_weight: str | None = None,
    ) -> None:
        _losses.check_focal(gamma, alpha, shape_reduction, sample_reduction, label_smoothing)
        super().__init__(inputs, outputs, mode, ds_id, sample_reduction != "none", sample_weight)
        self.gamma, self.alpha, self.label_smoothing = gamma, alpha, label_smoothing
        self.sample_reduction, self.shape_reduction = sample_reduction, shape_reduction
        self.from_logits, self.normalize = from_logits, normalize

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        if not self.from_logits:
            self._check_not_logits(y_pred)
        self._check_targets(y_true)

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Tensor:
        losses = _losses.focal_terms(
            math, y_pred, y_true, self.gamma, self.alpha, self.from_logits, self.normalize, self.label_smoothing
        )
        if weights is not None:
            losses = weigh(math, losses, weights)
        over_batch = self.sample_reduction if self.average_loss else "none"
        return _losses.reduce_focal(math, losses, self.shape_reduction, over_batch)
