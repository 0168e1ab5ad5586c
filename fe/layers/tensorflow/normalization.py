"""Normalization on Keras."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("fe")
class InstanceNormalization(keras.layers.Layer):
    """Give each channel of each sample a mean of 0 and a variance of 1, then a learned scale and offset.

    Inputs are (N, ..., channels).

    Args:
        epsilon: What is added to the variance, so that a flat image does not divide by 0.
        **kwargs: What every Keras layer takes, such as `name`.
    """

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not epsilon > 0:
            raise ValueError(f"epsilon must be above 0, but got {epsilon}.")
        self.epsilon = epsilon
        self.input_spec = keras.InputSpec(min_ndim=3)

    def build(self, input_shape: Any) -> None:
        self.scale = self.add_weight(name="scale", shape=input_shape[-1:], initializer="ones", autocast=False)
        self.offset = self.add_weight(name="offset", shape=input_shape[-1:], initializer="zeros", autocast=False)

    def call(self, inputs: Any) -> Any:
        x = ops.cast(inputs, keras.backend.result_type(self.compute_dtype, "float32"))  # A variance overflows float16.
        axes = list(range(1, len(x.shape) - 1))
        centred = x - ops.mean(x, axes, keepdims=True)
        normal = centred * ops.rsqrt(ops.mean(ops.square(centred), axes, keepdims=True) + self.epsilon)
        return ops.cast(normal * ops.cast(self.scale, x.dtype) + ops.cast(self.offset, x.dtype), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "epsilon": self.epsilon}
