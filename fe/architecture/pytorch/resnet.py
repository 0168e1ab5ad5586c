"""Residual classifiers on torch."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fe._core.errors import check_choice, check_count
from fe.architecture._shapes import image_shape, wide_blocks
from fe.architecture.pytorch._output import full_precision


class ResNet9(nn.Module):
    """A quick residual classifier for small images. It returns probabilities.

    Args:
        input_size: (channels, height, width), with sides of at least 16.
        classes: The number of classes.
        width: The channels of the stem. They double at each of the three stages.
    """

    def __init__(self, input_size: Sequence[int] = (3, 32, 32), classes: int = 10, *, width: int = 64) -> None:
        super().__init__()
        channels, _, _ = image_shape("input_size", input_size, channels_first=True, minimum=16, any_size=True)
        check_count("width", width)
        self.conv0 = nn.Conv2d(channels, width, 3, padding=1)
        self.conv0_bn = nn.BatchNorm2d(width, momentum=0.2)
        self.conv1 = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.conv1_bn = nn.BatchNorm2d(2 * width, momentum=0.2)
        self.residual1 = _Residual(2 * width)
        self.conv2 = nn.Conv2d(2 * width, 4 * width, 3, padding=1)
        self.conv2_bn = nn.BatchNorm2d(4 * width, momentum=0.2)
        self.residual2 = _Residual(4 * width)
        self.conv3 = nn.Conv2d(4 * width, 8 * width, 3, padding=1)
        self.conv3_bn = nn.BatchNorm2d(8 * width, momentum=0.2)
        self.residual3 = _Residual(8 * width)
        self.fc1 = nn.Linear(8 * width, check_count("classes", classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _leaky(self.conv0_bn(self.conv0(x)))
        x = self.residual1(_leaky(self.conv1_bn(functional.max_pool2d(self.conv1(x), 2))))
        x = self.residual2(_leaky(self.conv2_bn(functional.max_pool2d(self.conv2(x), 2))))
        x = self.residual3(_leaky(self.conv3_bn(functional.max_pool2d(self.conv3(x), 2))))
        return full_precision(self.fc1(x.amax((2, 3)))).softmax(-1)


class WideResidualNetwork(nn.Module):
    """The wide residual classifier of Zagoruyko and Komodakis (2016), for images of any size.

    Args:
        depth: The number of convolutions: 6n + 4, such as 16, 28 or 40.
        classes: The number of classes.
        widen_factor: The three stages have 16, 32 and 64 times this many channels.
        dropout: The dropout rate inside each block.
        activation: "softmax", "sigmoid", or None for logits.
        in_channels: The number of channels in an image.
    """

    def __init__(
        self,
        depth: int = 28,
        classes: int = 10,
        widen_factor: int = 10,
        dropout: float = 0.0,
        *,
        activation: str | None = "softmax",
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        blocks = wide_blocks(depth, widen_factor, dropout)
        self._activation = check_choice("activation", activation, ("softmax", "sigmoid", None))
        self.conv = nn.Conv2d(check_count("in_channels", in_channels), 16, 3, padding=1, bias=False)
        self.blocks = nn.Sequential(*(_WideBlock(*block, dropout) for block in blocks))
        self.bn = nn.BatchNorm2d(64 * widen_factor)
        self.fc = nn.Linear(64 * widen_factor, check_count("classes", classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits = full_precision(self.fc(self.bn(self.blocks(self.conv(x))).relu().mean((2, 3))))
        if self._activation is None:
            return logits
        return logits.softmax(-1) if self._activation == "softmax" else logits.sigmoid()


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv1_bn = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2_bn = nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + _leaky(self.conv2_bn(self.conv2(_leaky(self.conv1_bn(self.conv1(x))))))


class _WideBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(before)
        self.conv1 = nn.Conv2d(before, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.shortcut = None if before == width else nn.Conv2d(before, width, 1, stride, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        active = self.bn1(x).relu()
        change = self.conv2(self.dropout(self.bn2(self.conv1(active)).relu()))
        return change + (x if self.shortcut is None else self.shortcut(active))


def _leaky(x: torch.Tensor) -> torch.Tensor:
    return functional.leaky_relu(x, 0.1)
