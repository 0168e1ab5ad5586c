"""Residual classifiers on Keras."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from fe._core.errors import check_count
from fe.architecture._shapes import image_shape, wide_blocks
from fe.architecture.tensorflow._norm import batch_norm


def ResNet9(input_size: Sequence[int | None] = (32, 32, 3), classes: int = 10, *, width: int = 64) -> keras.Model:
    """A quick residual classifier for small images. It returns probabilities.

    Args:
        input_size: (height, width, channels), with sides of at least 16, or None for any.
        classes: The number of classes.
        width: The channels of the stem. They double at each of the three stages.
    """
    image = keras.Input(image_shape("input_size", input_size, channels_first=False, minimum=16, any_size=True))
    x = _unit(image, check_count("width", width), "conv0", momentum=0.8)
    for stage in (1, 2, 3):
        width *= 2
        x = _unit(x, width, f"conv{stage}", momentum=0.8, pool=True)
        x = layers.Add()([x, _unit(_unit(x, width, f"residual{stage}_conv1"), width, f"residual{stage}_conv2")])
    head = layers.Dense(check_count("classes", classes), activation="softmax", dtype="float32", name="fc1")
    return keras.Model(image, head(layers.GlobalMaxPooling2D()(x)))


def WideResidualNetwork(
    input_shape: Sequence[int | None],
    depth: int = 28,
    widen_factor: int = 10,
    dropout: float = 0.0,
    classes: int = 10,
    activation: str | None = "softmax",
) -> keras.Model:
    """The wide residual classifier of Zagoruyko and Komodakis (2016).

    Args:
        input_shape: (height, width, channels). A side may be None.
        depth: The number of convolutions: 6n + 4, such as 16, 28 or 40.
        widen_factor: The three stages have 16, 32 and 64 times this many channels.
        dropout: The dropout rate inside each block.
        classes: The number of classes.
        activation: The name of a Keras activation, or None for logits.
    """
    image = keras.Input(image_shape("input_shape", input_shape, channels_first=False, minimum=1, any_size=True))
    x = _wide_conv(image, 16, 3, 1, "conv")
    for index, (before, width, stride) in enumerate(wide_blocks(depth, widen_factor, dropout)):
        name = f"blocks_{index}"
        active = layers.ReLU()(batch_norm(f"{name}_bn1")(x))
        change = layers.ReLU()(batch_norm(f"{name}_bn2")(_wide_conv(active, width, 3, stride, f"{name}_conv1")))
        change = _wide_conv(layers.Dropout(dropout)(change) if dropout else change, width, 3, 1, f"{name}_conv2")
        x = layers.Add()([change, x if before == width else _wide_conv(active, width, 1, stride, f"{name}_shortcut")])
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(batch_norm("bn")(x)))
    head = layers.Dense(check_count("classes", classes), activation=activation, dtype="float32", name="fc")
    return keras.Model(image, head(x))


def _unit(x: Any, width: int, name: str, momentum: float = 0.9, pool: bool = False) -> Any:
    x = layers.Conv2D(width, 3, padding="same", name=name)(x)
    if pool:
        x = layers.MaxPooling2D(2)(x)
    return layers.LeakyReLU(0.1)(batch_norm(f"{name}_bn", momentum)(x))


def _wide_conv(x: Any, width: int, size: int, stride: int, name: str) -> Any:
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2)(x)  # With a stride, "same" would pad only the bottom and the right.
    padding = "same" if stride == 1 else "valid"
    return layers.Conv2D(width, size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=name)(x)
