"""A segmentation model for volumes, on Keras."""

from typing import Any

import keras
from keras import layers

from fe.architecture._shapes import unet_widths


def UNet3D(channels: int = 1, classes: int = 2, *, width: int = 32, levels: int = 4) -> keras.Model:
    """A U-Net for (X, Y, Z, channels), with instance normalization. It returns a logit for each voxel and class.

    Args:
        channels: Those of the image.
        classes: The number of classes, with the background.
        width: The channels of the first level. They double at each one below it.
        levels: The number of resolutions. Each side of the input must be a multiple of `2 ** (levels - 1)`.
    """
    *upper, deepest = unet_widths(channels, classes, width, levels)
    x = image = keras.Input((None, None, None, channels))
    skips = []
    for level, size in enumerate(upper, 1):
        skips.append(_level(x, size, f"enc{level}"))
        x = layers.MaxPooling3D(2)(skips[-1])
    x = _level(x, deepest, f"enc{levels}")
    for level, skip in reversed(list(enumerate(skips, 1))):
        x = layers.Conv3DTranspose(skip.shape[-1], 2, strides=2, name=f"up{level}")(x)
        x = _level(layers.Concatenate()([x, skip]), skip.shape[-1], f"dec{level}")
    return keras.Model(image, layers.Conv3D(classes, 1, dtype="float32", name="head")(x))


def _level(x: Any, width: int, name: str) -> Any:
    for index in (1, 2):
        x = layers.Conv3D(
            width, 3, padding="same", use_bias=False, kernel_initializer="he_normal", name=f"{name}_conv{index}"
        )(x)
        x = layers.LeakyReLU(0.01)(layers.GroupNormalization(width, epsilon=1e-5, name=f"{name}_norm{index}")(x))
    return x
