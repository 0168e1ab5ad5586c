"""Padding on Keras."""

from collections.abc import Sequence
from typing import Any

import keras

from fe.layers._settings import parse_margins


@keras.saving.register_keras_serializable("fe")
class ReflectionPadding2D(keras.layers.Layer):
    """Pad (N, height, width, channels) images with their mirror image, without repeating the edge.

    Args:
        padding: The pixels to add on each side: one number, (height, width) or ((top, bottom), (left, right)).
        **kwargs: What every Keras layer takes, such as `name`.
    """

    def __init__(self, padding: int | Sequence[int | Sequence[int]] = (1, 1), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.padding = parse_margins("padding", padding)
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: Any) -> None:
        if any(side is not None and max(pad) >= side for side, pad in zip(input_shape[1:3], self.padding, strict=True)):
            raise ValueError(f"padding {self.padding} must be smaller than the image, whose shape is {input_shape}.")

    def call(self, inputs: Any) -> Any:
        return keras.ops.pad(inputs, ((0, 0), *self.padding, (0, 0)), mode="reflect")

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        batch, *sides, channels = input_shape
        padded = (None if side is None else side + sum(pad) for side, pad in zip(sides, self.padding, strict=True))
        return batch, *padded, channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "padding": self.padding}
