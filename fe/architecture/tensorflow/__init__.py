"""Ready-made Keras models. Images are (height, width, channels)."""

from fe._core.imports import require

require("tensorflow", "tensorflow", __name__)

from fe.architecture.tensorflow.lenet import LeNet  # noqa: E402

__all__ = ["LeNet"]
