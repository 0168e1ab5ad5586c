"""Moving TensorFlow tensors."""

from typing import Any

import tensorflow as tf


def move(tensor: Any, kind: str, index: int | None) -> Any:
    """`tensor` on a device of this `kind`: "cpu", "gpu", or another that TensorFlow knows."""
    devices = tf.config.list_logical_devices(kind.upper())
    if (index or 0) >= len(devices):  # TensorFlow would quietly use another.
        raise ValueError(f"TensorFlow has {len(devices)} {kind.upper()} devices, so none with the index {index or 0}.")
    with tf.device(devices[index or 0].name):
        return tf.identity(tensor)
