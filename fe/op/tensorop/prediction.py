"""Ops that pick from, combine or decode a model's outputs."""

import operator
from collections.abc import Mapping
from typing import Any

from fe._core.keys import Keys, parse_keys
from fe.backend._align import same_but_for_ones
from fe.backend._math import Tensor, math_of
from fe.backend.elementwise import clip_by_value
from fe.backend.reduction import argmax, iwd, reduce_max
from fe.backend.shape import gather_from_batch
from fe.layers._hadamard import distance_offset, hadamard_codes
from fe.op.tensorop._keywise import KeywiseOp, as_list
from fe.op.tensorop.tensorop import TensorOp


class Argmax(KeywiseOp):
    """The index of the largest element of each input, as int64.

    Args:
        axis: The axis to search. The default, 0, is the batch axis; pass 1 or -1 for each sample's class.
    """

    def __init__(self, inputs: Keys, outputs: Keys, axis: int = 0, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.axis = operator.index(axis)

    def _apply(self, tensor: Tensor) -> Tensor:
        return argmax(tensor, self.axis)


class Softmax(KeywiseOp):
    """Turns logits into probabilities that add up to 1 over the classes, in at least float32.

    Args:
        axis: The class axis. None is axis 1 of (N, K), and refuses other shapes.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, axis: int | None = None, mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.axis = axis if axis is None else operator.index(axis)

    def _apply(self, tensor: Tensor) -> Tensor:
        shape = tuple(tensor.shape)
        if self.axis is None and len(shape) > 2:
            raise ValueError(f"Softmax cannot tell which axis of the shape {shape} holds the classes. Pass axis.")
        axis = range(len(shape))[-1 if self.axis is None else self.axis]
        if not axis or shape[axis] == 1:
            raise ValueError(
                f"Softmax needs several classes on an axis other than the batch's, but got axis {axis} of the shape "
                f"{shape}. For a single logit, use Sigmoid."
            )
        math = math_of(tensor)
        return math.exp(math.log_softmax(math.precise(tensor), axis))


class Sigmoid(KeywiseOp):
    """Turns each logit into a probability of its own, in at least float32."""

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)

    def _apply(self, tensor: Tensor) -> Tensor:
        math = math_of(tensor)
        return math.sigmoid(math.precise(tensor))


class Gather(KeywiseOp):
    """Picks one entry along axis 1 for each sample, such as its score for its true class.

    Args:
        indices: The key of the indices, for all inputs, or one such key for each. None picks the largest entry.
            These keys come first among the op's inputs.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, indices: Keys = None, mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        keys = parse_keys(indices, "indices")
        if len(keys) not in (0, 1, len(self.inputs)):
            raise ValueError(f"indices takes one key, or one for each of the inputs {self.inputs}, but got {keys}.")
        self.inputs = keys + self.inputs

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        values, count = as_list(data), len(self.outputs)
        indices, tensors = values[:-count], values[-count:]
        if not indices:
            return [reduce_max(tensor, 1) for tensor in tensors]
        return [gather_from_batch(tensor, indices[place % len(indices)]) for place, tensor in enumerate(tensors)]


class Average(TensorOp):
    """The element-wise mean of the inputs, such as several losses or the predictions of an ensemble.

    The inputs have one shape, apart from axes of size 1, or are scalars.
    """

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not self.inputs or len(self.outputs) != 1:
            raise ValueError(f"Average reads several keys and writes one, but got {self.inputs} and {self.outputs}.")
        self.in_list = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> Tensor:
        values = as_list(data)
        math = math_of(*values)
        tensors = [math.floating(tensor) for tensor in math.common(*values)]
        model = next((tensor for tensor in tensors if len(tensor.shape)), tensors[0])
        total = math.zeros_like(math.precise(model))
        for tensor in tensors:
            if len(tensor.shape) and not same_but_for_ones(tensor.shape, model.shape):
                shapes = {key: tuple(value.shape) for key, value in zip(self.inputs, tensors, strict=False)}
                raise ValueError(f"Average needs inputs of one shape, or scalars, but got {shapes}.")
            total = total + math.precise(math.reshape(tensor, math.shape(model)) if len(tensor.shape) else tensor)
        return math.constant(total / len(tensors), model)


class UnHadamard(KeywiseOp):
    """Turns predicted error-correcting codes, as the Hadamard NumpyOp writes them, into class probabilities.

    A class's probability falls with the L1 distance to its code, as in the HadamardCode layer, and is at most 0.95.

    Args:
        n_classes: The number of classes.
        code_length: A power of 2 that is at least `n_classes`. None takes the smallest.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        n_classes: int,
        code_length: int | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._codes = hadamard_codes(n_classes, code_length)
        self._offset = distance_offset(self._codes, max_prob=0.95, power=1.0)
        self.n_classes, self.code_length = self._codes.shape

    def _apply(self, tensor: Tensor) -> Tensor:
        math = math_of(tensor)
        x = math.precise(tensor)
        if len(x.shape) < 2 or x.shape[-1] not in (self.code_length, None):
            raise ValueError(
                f"UnHadamard expects a batch of codes of length {self.code_length}, but got shape {tuple(x.shape)}. "
                "Give it the n_classes and code_length of the Hadamard op, and the model that many outputs."
            )
        # Within [-1, 1] the L1 distance to a code is linear, and what lies beyond is equally far from all of them.
        inside = clip_by_value(x, -1.0, 1.0)
        beyond = math.reduce("sum", math.abs(x - inside), (-1,), keepdims=True)
        distances = self.code_length - math.matmul(inside, math.constant(self._codes.T, x)) + beyond
        return iwd(distances + self._offset, eps=self._offset)
