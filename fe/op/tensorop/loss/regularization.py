"""Losses that change another loss."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.errors import check_choice, check_number
from fe._core.keys import Keys, parse_keys
from fe._core.modes import MODES
from fe.backend._dispatch import framework_name, get_framework, handle_of, to_number
from fe.backend._labels import share, zero_unless
from fe.backend._math import Math, Tensor, math_of
from fe.backend.elementwise import lambertw
from fe.op.op import name_outputs
from fe.op.tensorop._counts import note_count
from fe.op.tensorop.loss.loss import LossOp, PairLoss


class L2Regularization(LossOp):
    """Adds `beta / 2` times the sum of the squares of a model's trainable weights, biases included, to a loss.

    With plain SGD, this equals a weight decay of `beta`.

    Args:
        inputs: The key of the loss.
        outputs: The key of the sum.
        model: A model from `fe.build`.
        mode: The modes to run in. None means all but "infer", where there is no loss to add to.
        beta: The strength of the penalty.
        ds_id: The data sets to run on.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, model: Any, mode: Keys = None, beta: float = 0.01, *, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, "!infer" if mode is None else mode, ds_id)
        if len(self.inputs) != 1 or len(self.outputs) != 1:
            raise ValueError(f"L2Regularization reads one loss and writes one, but got {self.inputs}, {self.outputs}.")
        handle_of(model)
        self.model = model
        self.beta = check_number("beta", beta, at_least=0)

    def get_fe_models(self) -> set[Any]:
        return {self.model}

    def forward(self, data: Any, state: Mapping[str, Any]) -> Tensor:
        math = math_of(self.model)
        loss = math.precise(data[0] if self.in_list else data)
        squares = [math.reduce("sum", math.precise(weight) ** 2) for weight in handle_of(self.model).trainable()]
        return loss + self.beta / 2 * sum(math.constant(square, loss) for square in squares)


L2Regularizaton = L2Regularization
"""Another name for `L2Regularization`, as FastEstimator spells it."""


class SuperLoss(LossOp):
    """Wraps a loss so that hard samples, which are often mislabelled, count for less (Castells et al., 2020).

    Each sample's loss `l` becomes `(l - threshold) * c + regularization * log(c) ** 2`, at the confidence `c` that
    minimizes it. The result can be negative. The keys, modes and data sets are those of `loss`.

    Args:
        loss: A LossOp with one output. A copy of it runs, with `average_loss` set to False.
        threshold: The loss that divides easy from hard, or "exp" for a moving average of the batches' mean loss,
            with momentum 0.9. Each mode has its own average, and checkpoints save them.
        regularization: Larger values keep the confidences nearer to 1.
        average_loss: True gives one number. False keeps the shape of the wrapped loss.
        output_confidence: A key to write the confidences to, which lie between 0 and e.
    """

    def __init__(
        self,
        loss: LossOp,
        threshold: float | str = "exp",
        regularization: float = 1.0,
        average_loss: bool = True,
        output_confidence: str | None = None,
    ) -> None:
        if not isinstance(loss, LossOp) or len(loss.outputs) != 1:
            raise TypeError(f"SuperLoss wraps a LossOp with one output, such as CrossEntropy(...), but got {loss!r}.")
        outputs = loss.outputs + parse_keys(output_confidence, "output_confidence")
        super().__init__(loss.inputs, outputs, loss.mode, loss.ds_id, average_loss)
        self.in_list, self.out_list = loss.in_list, len(outputs) > 1
        self.needs_gradients = loss.needs_gradients
        self.loss = copy.copy(loss)
        self.loss.average_loss = False
        named = isinstance(threshold, str)
        self.threshold = (
            check_choice("threshold", threshold, ["exp"]) if named else check_number("threshold", threshold)
        )
        self.regularization = check_number("regularization", regularization, above=0)
        self.local = named or loss.local
        self._framework: str | None = None
        self._loaded: Mapping[str, float] = {}
        self._averages: dict[str, Any] = {}  # NaN stands for a mode that has seen no batch.

    def build(self, framework: str, device: Any = None) -> None:
        self.loss.build(framework, device)
        self._make_averages(framework)

    def get_fe_models(self) -> set[Any]:
        return self.loss.get_fe_models()

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._read_averages(), "loss": self.loss.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loss.load_state_dict(state["loss"])
        self._loaded = dict(state["averages"])
        for mode, slot in self._averages.items():
            slot.set(self._loaded.get(mode, np.nan))

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        losses, counts = self._wrapped(data, state)
        math = math_of(losses)
        if self.threshold == "exp":
            excess = losses - self._follow(math, losses, counts, state.get("mode", "train"))
        else:
            excess = losses - self.threshold
        # At the best confidence, the loss's slope with respect to it is zero, so it can be held constant.
        log_confidence = -lambertw(math.stop_gradient(excess) / (2 * self.regularization))
        confidence = math.exp(log_confidence)
        result = zero_unless(math, counts > 0, excess * confidence + self.regularization * log_confidence**2)
        if self.average_loss:
            total, counts = math.reduce("sum", result * counts), math.reduce("sum", counts)
            result = share(math, total, counts)
        note_count(state, self.outputs[0], math.convert(counts, "float32"))
        return [result, confidence] if self.out_list else result

    def _wrapped(self, data: Any, state: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The wrapped losses, and how much each of them counts."""
        if isinstance(self.loss, PairLoss) and type(self.loss).forward is PairLoss.forward:
            losses, counts = self.loss.counted(data, state)
        else:
            (losses,), counts = name_outputs(self.loss, data, self.loss.forward(data, state)).values(), None
        math = math_of(losses)
        losses = math.precise(losses)
        return losses, math.ones_like(losses) if counts is None else math.constant(counts, losses)

    def _follow(self, math: Math, losses: Tensor, counts: Tensor, mode: str) -> Tensor:
        """Move the mode's average towards these losses, and return it."""
        self._make_averages(framework_name(losses))
        mean = math.reduce("sum", losses * counts) / math.reduce("sum", counts)
        mean = math.convert(math.stop_gradient(mean), "float32")
        old = math.constant(self._averages[mode].get(), mean)
        new = math.where(math.isfinite(old), 0.9 * old + 0.1 * mean, mean)
        new = math.where(math.isfinite(mean), new, old)  # A skipped step must not spoil the later ones.
        self._averages[mode].set(new)
        return math.constant(zero_unless(math, math.isfinite(new), new), losses)

    def _make_averages(self, framework: str | None) -> None:
        if framework is None:
            raise TypeError("SuperLoss keeps its average on the device, so it needs tensors rather than NumPy arrays.")
        if framework != self._framework:
            saved, self._framework = self._read_averages(), framework
            self._averages = {mode: get_framework(framework).slot(saved.get(mode, np.nan)) for mode in MODES}

    def _read_averages(self) -> dict[str, float]:
        values = {mode: float(to_number(slot.get())) for mode, slot in self._averages.items()} or self._loaded
        return {mode: value for mode, value in values.items() if not np.isnan(value)}
