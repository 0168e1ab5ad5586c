"""Ready-made Keras models. Images are (height, width, channels)."""

from fe._core.imports import require

require("tensorflow", "tensorflow", __name__)

from fe.architecture.tensorflow.lenet import LeNet  # noqa: E402
from fe.architecture.tensorflow.resnet import ResNet9, WideResidualNetwork  # noqa: E402
from fe.architecture.tensorflow.unet import AttentionUNet, UNet  # noqa: E402
from fe.architecture.tensorflow.unet3d import UNet3D  # noqa: E402

__all__ = ["AttentionUNet", "LeNet", "ResNet9", "UNet", "UNet3D", "WideResidualNetwork"]
