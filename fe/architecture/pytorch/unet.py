"""Segmentation models on torch."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fe._core.errors import check_count
from fe.architecture._shapes import image_shape
from fe.architecture.pytorch._output import full_precision


class UNet(nn.Module):
    """The U-Net of Ronneberger, Fischer and Brox (2015). It returns a probability for each pixel and output channel.

    Args:
        input_size: (channels, height, width), with sides that are multiples of 16.
        output_channel: The number of masks to predict.
        width: The channels of the first level. They double at each of the four below it.
    """

    def __init__(self, input_size: Sequence[int] = (1, 128, 128), output_channel: int = 1, *, width: int = 64) -> None:
        super().__init__()
        channels, _, _ = image_shape(
            "input_size", input_size, channels_first=True, minimum=16, multiple=16, any_size=True
        )
        check_count("output_channel", output_channel)
        check_count("width", width, minimum=2)
        self.enc1 = _Level(channels, width)
        self.enc2 = _Level(width, 2 * width)
        self.enc3 = _Level(2 * width, 4 * width)
        self.enc4 = _Level(4 * width, 8 * width)
        self.bottle_neck = _Level(8 * width, 16 * width, upsample=True)
        self.dec4 = _Level(16 * width, 8 * width, upsample=True)
        self.dec3 = _Level(8 * width, 4 * width, upsample=True)
        self.dec2 = _Level(4 * width, 2 * width, upsample=True)
        self.dec1 = nn.Sequential(*_two_convs(2 * width, width), _conv(width, output_channel, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for encoder in (self.enc1, self.enc2, self.enc3, self.enc4):
            skips.append(encoder(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottle_neck(x)
        for index, decoder in enumerate((self.dec4, self.dec3, self.dec2, self.dec1)):
            x = decoder(torch.cat([x, self._skip(index, x, skips.pop())], 1))
        return full_precision(x).sigmoid()

    def _skip(self, index: int, upsampled: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return skip


class AttentionUNet(UNet):
    """A UNet that learns which pixels of each skip connection to let through (Oktay and others, 2018).

    Args:
        input_size: (channels, height, width), with sides that are multiples of 16.
        output_channel: The number of masks to predict.
        width: The channels of the first level. They double at each of the four below it.
    """

    def __init__(self, input_size: Sequence[int] = (1, 128, 128), *, output_channel: int = 1, width: int = 64) -> None:
        super().__init__(input_size, output_channel, width=width)
        self.gates = nn.ModuleList(_Gate(times * width) for times in (8, 4, 2, 1))

    def _skip(self, index: int, upsampled: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.gates[index](upsampled, skip)


class _Level(nn.Module):
    def __init__(self, before: int, width: int, upsample: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(*_two_convs(before, width))
        if upsample:
            self.layers.extend([nn.Upsample(scale_factor=2), _conv(width, width // 2, 3), nn.ReLU()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


class _Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Sequential(_conv(width, width // 2, 1), nn.BatchNorm2d(width // 2))
        self.key = nn.Sequential(_conv(width, width // 2, 1), nn.BatchNorm2d(width // 2))
        self.score = nn.Sequential(_conv(width // 2, 1, 1), nn.BatchNorm2d(1))

    def forward(self, upsampled: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return skip * self.score((self.query(upsampled) + self.key(skip)).relu()).sigmoid()


def _two_convs(before: int, width: int) -> list[nn.Module]:
    return [_conv(before, width, 3), nn.ReLU(), _conv(width, width, 3), nn.ReLU()]


def _conv(before: int, width: int, size: int) -> nn.Conv2d:
    conv = nn.Conv2d(before, width, size, padding=size // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    nn.init.zeros_(conv.bias)
    return conv
