"""An error-correcting output layer on Keras."""

import math
from typing import Any

import keras
from keras import ops

from fe.layers._hadamard import distance_offset, hadamard_codes
from fe.layers._settings import head_widths


@keras.saving.register_keras_serializable("fe")
class HadamardCode(keras.layers.Layer):
    """A replacement for a dense layer with softmax, which predicts each class as an error-correcting code.

    Dense layers with tanh predict the code: given a list of inputs, each predicts a part of it. A class's probability
    falls with the L1 distance to its own code. The layer works in float32 under a mixed policy too.

    Args:
        n_classes: The number of classes.
        code_length: A power of 2 that is at least `n_classes`. None takes the smallest.
        max_prob: The highest probability that a class can get.
        power: How steeply a probability falls with the distance.
        **kwargs: What every Keras layer takes, such as `name`.
    """

    def __init__(
        self, n_classes: int, code_length: int | None = None, max_prob: float = 0.95, power: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self._codes = hadamard_codes(n_classes, code_length)
        self._offset = distance_offset(self._codes, max_prob, power)
        self._max_prob, self._power = max_prob, power

    def build(self, input_shape: Any) -> None:
        shapes = _each_shape(input_shape)
        widths = head_widths(self._codes.shape[1], len(shapes))
        self.heads = [keras.layers.Dense(width, activation="tanh", dtype=self.dtype_policy) for width in widths]
        for head, shape in zip(self.heads, shapes, strict=True):
            if None in shape[1:]:
                raise ValueError(f"HadamardCode needs inputs of a known size, but got shape {shape}. Pool them first.")
            head.build((None, math.prod(shape[1:])))

    def call(self, inputs: Any) -> Any:
        parts = [ops.reshape(part, (-1, math.prod(part.shape[1:]))) for part in keras.tree.flatten(inputs)]
        code = ops.concatenate([head(part) for head, part in zip(self.heads, parts, strict=True)], axis=1)
        # Between values in [-1, 1] and codes of -1 and 1, the L1 distance is linear.
        distance = ops.relu(code.shape[1] - ops.matmul(code, ops.cast(self._codes.T, code.dtype)))
        return ops.softmax(-self._power * ops.log(distance + self._offset))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        return _each_shape(input_shape)[0][0], len(self._codes)

    def get_config(self) -> dict[str, Any]:
        n_classes, code_length = self._codes.shape
        own = {"n_classes": n_classes, "code_length": code_length, "max_prob": self._max_prob, "power": self._power}
        return {**super().get_config(), **own}


def _each_shape(input_shape: Any) -> list[Any]:
    return list(input_shape) if isinstance(input_shape[0], list | tuple) else [input_shape]
