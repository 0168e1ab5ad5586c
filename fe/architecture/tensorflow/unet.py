"""Segmentation models on Keras."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from fe._core.errors import check_count
from fe.architecture._shapes import image_shape
from fe.architecture.tensorflow._norm import batch_norm


def UNet(input_size: Sequence[int | None] = (128, 128, 1), output_channel: int = 1, *, width: int = 64) -> keras.Model:
    """The U-Net of Ronneberger, Fischer and Brox (2015). It returns a probability for each pixel and output channel.

    Args:
        input_size: (height, width, channels), with sides that are multiples of 16, or None for any such.
        output_channel: The number of masks to predict.
        width: The channels of the first level. They double at each of the four below it.
    """
    return _unet(input_size, output_channel, width, attention=False)


def AttentionUNet(
    input_size: Sequence[int | None] = (128, 128, 1), *, output_channel: int = 1, width: int = 64
) -> keras.Model:
    """A UNet that learns which pixels of each skip connection to let through (Oktay and others, 2018).

    Args:
        input_size: (height, width, channels), with sides that are multiples of 16, or None for any such.
        output_channel: The number of masks to predict.
        width: The channels of the first level. They double at each of the four below it.
    """
    return _unet(input_size, output_channel, width, attention=True)


def _unet(input_size: Sequence[int | None], output_channel: int, width: int, attention: bool) -> keras.Model:
    shape = image_shape("input_size", input_size, channels_first=False, minimum=16, multiple=16, any_size=True)
    check_count("output_channel", output_channel)
    check_count("width", width, minimum=2)
    x = image = keras.Input(shape)
    skips = []
    for level in (1, 2, 3, 4):
        skips.append(_two_convs(x, width, f"enc{level}"))
        x = layers.MaxPooling2D(2)(skips[-1])
        width *= 2
    name = "bottle_neck"
    x = _two_convs(x, width, name)
    for level in (4, 3, 2, 1):
        skip = skips.pop()
        width = skip.shape[-1]
        x = _conv(width, 3, f"{name}_up", activation="relu")(layers.UpSampling2D(2)(x))
        name = f"dec{level}"
        x = _two_convs(layers.Concatenate()([x, _gated(x, skip, f"gate{level}") if attention else skip]), width, name)
    return keras.Model(image, _conv(output_channel, 1, "head", activation="sigmoid", dtype="float32")(x))


def _gated(upsampled: Any, skip: Any, name: str) -> Any:
    def project(x: Any, width: int, role: str) -> Any:
        return batch_norm(f"{name}_{role}_bn")(_conv(width, 1, f"{name}_{role}")(x))

    half = skip.shape[-1] // 2
    both = layers.ReLU()(layers.Add()([project(upsampled, half, "query"), project(skip, half, "key")]))
    return layers.Multiply()([skip, layers.Activation("sigmoid")(project(both, 1, "score"))])


def _two_convs(x: Any, width: int, name: str) -> Any:
    for index in (1, 2):
        x = _conv(width, 3, f"{name}_conv{index}", activation="relu")(x)
    return x


def _conv(width: int, size: int, name: str, **options: Any) -> layers.Layer:
    return layers.Conv2D(width, size, padding="same", kernel_initializer="he_normal", name=name, **options)
