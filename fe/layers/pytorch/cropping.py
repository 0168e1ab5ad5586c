"""Cropping on torch."""

from collections.abc import Sequence

import torch
from torch import nn

from fe.layers._settings import parse_margins


class Cropping2D(nn.Module):
    """Cut the borders off (N, channels, height, width) images.

    Args:
        cropping: The pixels to remove from each side: one number, (height, width) or ((top, bottom), (left, right)).
    """

    def __init__(self, cropping: int | Sequence[int | Sequence[int]] = 0) -> None:
        super().__init__()
        self.cropping = parse_margins("cropping", cropping)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        (top, bottom), (left, right) = self.cropping
        height, width = x.shape[-2:]
        if top + bottom >= height or left + right >= width:
            raise ValueError(f"Cropping2D({self.cropping}) leaves nothing of an image of {height} by {width} pixels.")
        return x[..., top : height - bottom, left : width - right]

    def extra_repr(self) -> str:
        return f"cropping={self.cropping}"
