"""A segmentation model for volumes, on torch."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from fe.architecture._shapes import unet_widths
from fe.architecture.pytorch._output import full_precision


class UNet3D(nn.Module):
    """A U-Net for (channels, X, Y, Z), with instance normalization. It returns a logit for each voxel and class.

    Args:
        channels: Those of the image.
        classes: The number of classes, with the background.
        width: The channels of the first level. They double at each one below it.
        levels: The number of resolutions. Each side of the input must be a multiple of `2 ** (levels - 1)`.
    """

    def __init__(self, channels: int = 1, classes: int = 2, *, width: int = 32, levels: int = 4) -> None:
        super().__init__()
        widths = unet_widths(channels, classes, width, levels)
        upwards = list(itertools.pairwise(reversed(widths)))
        self.encoders = nn.ModuleList(itertools.starmap(_level, itertools.pairwise([channels, *widths])))
        self.ups = nn.ModuleList(nn.ConvTranspose3d(deep, shallow, 2, stride=2) for deep, shallow in upwards)
        self.decoders = nn.ModuleList(itertools.starmap(_level, upwards))
        self.head = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim != 5 or any(side % 2 ** len(self.ups) for side in x.shape[2:]):
            raise ValueError(
                f"UNet3D takes (N, C, X, Y, Z), with sides that are multiples of {2 ** len(self.ups)}, but got "
                f"{tuple(x.shape)}. Crop the volume, or run it through a SlidingSlicer."
            )
        skips = [x := self.encoders[0](x)]
        for encoder in itertools.islice(self.encoders, 1, None):
            skips.append(x := encoder(functional.max_pool3d(x, 2)))
        for up, decoder, skip in zip(self.ups, self.decoders, skips[-2::-1], strict=True):
            x = decoder(torch.cat([up(x), skip], 1))
        return full_precision(self.head(x))


def _level(before: int, width: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (before, width):
        conv = nn.Conv3d(channels, width, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        layers.extend([conv, nn.GroupNorm(width, width), nn.LeakyReLU(0.01)])
    return layers
