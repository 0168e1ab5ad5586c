"""Losses for predicting classes."""

import functools
from collections.abc import Mapping

from fe._core.errors import check_choice
from fe._core.keys import Keys
from fe._plan.spec import SUM
from fe.backend import _losses
from fe.backend._align import Shape, sample_axes, weigh
from fe.backend._arguments import parse_weights
from fe.backend._entropy import FORMS, Layout, check_logits, check_totals, class_axes, entropy, find_layout, plain_mean
from fe.backend._labels import IGNORED, Terms
from fe.backend._math import Math, Tensor
from fe.op.tensorop.loss.loss import Counted, LabelLoss


class CrossEntropy(LabelLoss):
    """Binary, categorical or sparse cross entropy.

    The shapes choose the form. A truth that lacks the class axis holds class indices (sparse), whether for each
    sample, pixel or token. A truth with the shape of an (N, K) prediction holds one-hot or soft rows (categorical).
    Any other truth with the prediction's shape holds binary targets. Warm-up refuses a prediction that `from_logits`
    does not describe. Any batch is refused for a label that is no class, or for multi-hot rows that would get the
    categorical loss.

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
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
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
        ignore_index: int | None = IGNORED,
    ) -> None:
        super().__init__(
            inputs, outputs, mode, ds_id, average_loss, sample_weight=sample_weight, ignore_index=ignore_index
        )
        self.from_logits = from_logits
        self.form = check_choice("form", form, (None, *FORMS))
        self.class_weights = parse_weights(class_weights)
        if form == "binary" and class_axis is not None:
            raise ValueError("The binary form has no class axis. Leave out class_axis, or choose another form.")
        self.class_axis = class_axis
        self._settled: dict[tuple[int, int], Layout] = {}
        """By the framework's channel axis and the rank, the latest sparse layout."""

    def _layout_of(self, math: Math, y_pred: Tensor, y_true: Tensor) -> Layout:
        shape = tuple(y_pred.shape)
        layout, axes = _readings(math, shape, tuple(y_true.shape), self.form, self.class_axis)
        if layout.form != "sparse" or len(shape) == 2:
            return layout
        # A batch with as many tokens as classes fits both axes, and must be read like the batches before it.
        kind = math.channel_axis, len(shape)
        if kind not in self._settled or self._settled[kind].axis not in axes:
            if axes == [1, 2]:
                raise ValueError(
                    f"In the shape {shape}, the classes of {self.inputs[0]!r} could be on axis 1 or last. "
                    "Pass class_axis=1 or class_axis=-1."
                )
            self._settled[kind] = layout
        return self._settled[kind]

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        form, axis, stated = self._layout_of(math, y_pred, y_true)
        if self.from_logits:
            check_logits(math, y_pred, None if form == "binary" else axis, f"The prediction {self.inputs[0]!r}")
            return
        self._check_not_logits(y_pred)
        if form != "binary" and math.reduce("all", y_pred == 0):
            raise ValueError(
                f"The prediction {self.inputs[0]!r} is 0 for every class, so it holds no probabilities. If the model "
                "returns logits, pass from_logits=True."
            )
        if not stated and math.activation_behind(y_pred) == "sigmoid":
            raise ValueError(
                f"The prediction {self.inputs[0]!r} comes from a sigmoid, which scores each class on its own, but the "
                "shapes call for the categorical loss. Pass form='binary', or end the model with a softmax."
            )
        if form != "binary":
            check_totals(math, y_pred, axis, f"The prediction {self.inputs[0]!r}")

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        layout = self._layout_of(math, y_pred, y_true)
        if layout.form == "sparse" and self.average_loss and weights is None and not self.class_weights:
            mean = plain_mean(math, y_pred, y_true, self.from_logits, self.ignore_index)
            if mean is not None:
                return mean, float(y_true.shape[0])
        terms = entropy(math, y_pred, y_true, layout, self.from_logits, self._truth(), self.class_weights)
        return self._reduce(math, terms, weights, sample_axes(terms.values) if layout.form == "binary" else ())


@functools.lru_cache(maxsize=256)
def _readings(math: Math, pred: Shape, true: Shape, form: str | None, axis: int | None) -> tuple[Layout, list[int]]:
    """The layout of these shapes, and the axes that may hold the classes if it is sparse."""
    layout = find_layout(math, pred, true, form, axis)
    return layout, class_axes(math, pred, true, axis) if layout.form == "sparse" else []


class Hinge(LabelLoss):
    """`max(1 - truth * prediction, 0)`, for scores that should be beyond a margin of 1 on the side of their label.

    Args:
        inputs: The keys of the prediction and of the truth, which is 1 or -1. A truth of 0 counts as -1.
        outputs: The key of the loss.
        mode: The modes to run in.
        ds_id: The data sets to run on.
        average_loss: True gives one number. False averages over the last axis only, unless that is the batch axis.
        sample_weight: The key of a weight for each sample, pixel or element.
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
    """

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        terms = _losses.hinges(math, y_pred, y_true, self._truth())
        return self._reduce(math, terms, weights, _losses.last_axis(terms.values))


class FocalLoss(LabelLoss):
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
        ignore_index: The label to leave out. None leaves out none. Any other that is out of range is refused.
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
        ignore_index: int | None = IGNORED,
    ) -> None:
        _losses.check_focal(gamma, alpha, shape_reduction, sample_reduction, label_smoothing)
        average = sample_reduction != "none"
        super().__init__(inputs, outputs, mode, ds_id, average, sample_weight=sample_weight, ignore_index=ignore_index)
        self.gamma, self.alpha, self.label_smoothing = gamma, alpha, label_smoothing
        self.sample_reduction, self.shape_reduction = sample_reduction, shape_reduction
        self.from_logits, self.normalize = from_logits, normalize

    def _check(self, math: Math, y_pred: Tensor, y_true: Tensor) -> None:
        if self.from_logits:
            check_logits(math, y_pred, None, f"The prediction {self.inputs[0]!r}")
        else:
            self._check_not_logits(y_pred)

    def _loss(self, math: Math, y_pred: Tensor, y_true: Tensor, weights: Tensor | None) -> Counted:
        settings = self.gamma, self.alpha, self.from_logits, self.normalize, self.label_smoothing
        terms = _losses.focal_terms(math, y_pred, y_true, *settings, self._truth())
        if weights is not None:
            terms = Terms(weigh(math, terms.values, weights), terms.kept)
        over_batch = self.sample_reduction if self.average_loss else "none"
        loss, count = _losses.reduce_focal(math, terms, self.shape_reduction, over_batch)
        return loss, SUM if over_batch == "sum" else count
