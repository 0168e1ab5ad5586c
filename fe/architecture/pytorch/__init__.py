"""Ready-made torch models. Images are (channels, height, width)."""

from fe._core.imports import require

require("torch", "torch", __name__)

from fe.architecture.pytorch.lenet import LeNet  # noqa: E402
from fe.architecture.pytorch.resnet import ResNet9, WideResidualNetwork  # noqa: E402
from fe.architecture.pytorch.unet import AttentionUNet, UNet  # noqa: E402
from fe.architecture.pytorch.unet3d import UNet3D  # noqa: E402

__all__ = ["AttentionUNet", "LeNet", "ResNet9", "UNet", "UNet3D", "WideResidualNetwork"]
