"""Gradients with respect to keys and to weights, and an attack that uses them."""

from collections.abc import Mapping
from typing import Any

from fe._core.errors import GraphError, check_number
from fe._core.keys import Keys, parse_keys
from fe._plan.spec import OpSpec
from fe.backend._dispatch import handle_of
from fe.backend._math import FLOATS, Tensor, math_of
from fe.backend.elementwise import clip_by_value
from fe.backend.training import get_gradient, watch
from fe.op.tensorop._keywise import KeywiseOp, as_list
from fe.op.tensorop.tensorop import TensorOp


class Watch(KeywiseOp):
    """Lets later ops take gradients with respect to `inputs`. Put it before the first op that reads them."""

    needs_gradients = True

    def __init__(self, inputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        keys = parse_keys(inputs, "inputs")
        super().__init__(keys, keys, mode, ds_id)

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        tensors = as_list(data)
        for key, tensor in zip(self.inputs, tensors, strict=True):
            math = math_of(tensor)
            if (dtype := math.dtype(math.convert(tensor))) not in FLOATS:
                raise TypeError(f"Only floats have gradients, but {key!r} is {dtype}. Convert it before Watch.")
        return [watch(tensor, state.get("tape")) for tensor in tensors]


class GradientOp(TensorOp):
    """The gradient of the sum of each of `finals`. It can be differentiated again, as a gradient penalty needs.

    Args:
        finals: The keys to differentiate.
        outputs: A key for each of their gradients.
        inputs: For each final, the key to differentiate with respect to. Keys from the batch need a Watch first.
        model: In place of `inputs`. Each output is then a list with a gradient for each trainable weight, for
            `UpdateOp(gradients=...)`; that of a weight that played no part is None.
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    needs_gradients = local = True

    def __init__(
        self, finals: Keys, outputs: Keys, inputs: Keys = None, model: Any = None, mode: Keys = None, ds_id: Keys = None
    ) -> None:
        targets, sources = parse_keys(finals, "finals"), parse_keys(inputs, "inputs")
        if bool(sources) == (model is not None):
            raise ValueError("GradientOp differentiates with respect to either inputs or a model. Pass exactly one.")
        super().__init__(sources + targets, outputs, mode, ds_id)
        if not targets or len(self.outputs) != len(targets) or len(sources) not in (0, len(targets)):
            raise ValueError(
                "GradientOp takes one output for each final, and one input for each unless it has a model, "
                f"but got finals {targets}, outputs {self.outputs} and inputs {sources}."
            )
        if model is not None:
            handle_of(model)
        self.model = model
        self.in_list = self.out_list = True
        self._differentiates_twice = model is None

    def get_fe_models(self) -> set[Any]:
        return set() if self.model is None else {self.model}

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Any]:
        values, tape, count = as_list(data), state.get("tape"), len(self.outputs)
        if self.model is None:
            return [
                _gradient(values[count + i], values[i], self.inputs[count + i], self.inputs[i], tape, higher_order=True)
                for i in range(count)
            ]
        handle = handle_of(self.model)
        results = [get_gradient(final, handle.trainable(), higher_order=True, tape=tape) for final in values]
        for key, gradients in zip(self.inputs, results, strict=True):
            if gradients and all(gradient is None for gradient in gradients):
                raise GraphError(
                    f"{key!r} does not depend on the weights of model {handle.name!r}. "
                    "Compute it from the output of a ModelOp of that model, with gradients=True."
                )
        return results

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(differentiates_twice=self._differentiates_twice)


class FGSM(TensorOp):
    """The fast gradient sign method: moves each element of the data by `epsilon` in the way that raises the loss.

    Args:
        data: The key to attack. It needs a Watch before the ModelOp that reads it.
        loss: The key of the loss to raise.
        outputs: The key of the attacked data.
        epsilon: The size of the move.
        clip_low: The lowest value of the result. None takes the lowest value in the batch.
        clip_high: The highest value of the result. None takes the highest value in the batch.
        mode: The modes to run in.
        ds_id: The data sets to run on.
    """

    needs_gradients = True

    def __init__(
        self,
        data: str,
        loss: str,
        outputs: Keys,
        epsilon: float = 0.01,
        clip_low: float | None = None,
        clip_high: float | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__([data, loss], outputs, mode, ds_id)
        if len(self.outputs) != 1:
            raise ValueError(f"FGSM writes one key, the attacked data, but outputs is {self.outputs}.")
        self.epsilon = check_number("epsilon", epsilon)
        self.clip_low = None if clip_low is None else check_number("clip_low", clip_low)
        floor = {} if self.clip_low is None else {"at_least": self.clip_low}
        self.clip_high = None if clip_high is None else check_number("clip_high", clip_high, **floor)
        self.local = None in (clip_low, clip_high)

    def forward(self, data: Any, state: Mapping[str, Any]) -> Tensor:
        x, loss = data
        math = math_of(x)
        gradient = _gradient(loss, x, self.inputs[1], self.inputs[0], state.get("tape"), higher_order=False)
        low = math.reduce("min", math.stop_gradient(x)) if self.clip_low is None else self.clip_low
        high = math.reduce("max", math.stop_gradient(x)) if self.clip_high is None else self.clip_high
        return clip_by_value(x + self.epsilon * math.sign(gradient), low, high)


def _gradient(
    target: Tensor, source: Tensor, target_key: str, source_key: str, tape: Any, higher_order: bool
) -> Tensor:
    gradient = get_gradient(target, source, higher_order=higher_order, tape=tape)
    if gradient is None:
        raise GraphError(
            f"{target_key!r} has no gradient with respect to {source_key!r}. Put Watch(inputs={source_key!r}) before "
            f"the ops that compute {target_key!r} from it, in the same modes, and keep gradients=True on ModelOps."
        )
    return math_of(source).convert(gradient)  # TensorFlow gives the gradient of a gather as slices.
