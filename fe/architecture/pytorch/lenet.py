"""LeNet on torch."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from fe._core.errors import check_count
from fe.architecture._shapes import image_shape
from fe.architecture.pytorch._output import full_precision


class LeNet(nn.Module):
    """A small classifier: three convolutions and two dense layers. It returns probabilities.

    Args:
        input_shape: (channels, height, width), with sides of at least 18.
        classes: The number of classes.
    """

    def __init__(self, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> None:
        super().__init__()
        channels, *sides = image_shape("input_shape", input_shape, channels_first=True, minimum=18)
        height, width = (((side - 2) // 2 - 2) // 2 - 2 for side in sides)
        self.conv1 = nn.Conv2d(channels, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.fc1 = nn.Linear(64 * height * width, 64)
        self.fc2 = nn.Linear(64, check_count("classes", classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Pooling before the ReLU gives the same values, with a quarter of the work.
        x = functional.max_pool2d(self.conv1(x), 2).relu()
        x = functional.max_pool2d(self.conv2(x), 2).relu()
        x = self.conv3(x).relu().flatten(1)
        return full_precision(self.fc2(self.fc1(x).relu())).softmax(-1)
