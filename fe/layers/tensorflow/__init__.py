"""Layers for Keras models. Import this package before loading a `.keras` file that holds one."""

from fe._core.imports import require

require("tensorflow", "tensorflow", __name__)

from fe.layers.tensorflow.hadamard import HadamardCode  # noqa: E402
from fe.layers.tensorflow.normalization import InstanceNormalization  # noqa: E402
from fe.layers.tensorflow.padding import ReflectionPadding2D  # noqa: E402

__all__ = ["HadamardCode", "InstanceNormalization", "ReflectionPadding2D"]
