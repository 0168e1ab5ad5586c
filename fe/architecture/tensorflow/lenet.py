"""LeNet on Keras."""

from collections.abc import Sequence

import keras
from keras import layers

from fe._core.errors import check_count
from fe.architecture._shapes import image_shape


def LeNet(input_shape: Sequence[int] = (28, 28, 1), classes: int = 10) -> keras.Model:
    """A small classifier: three convolutions and two dense layers. It returns probabilities.

    Args:
        input_shape: (height, width, channels), with sides of at least 18.
        classes: The number of classes.
    """
    return keras.Sequential(
        [
            keras.Input(image_shape("input_shape", input_shape, channels_first=False, minimum=18)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Conv2D(64, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(check_count("classes", classes), activation="softmax", dtype="float32"),
        ]
    )
