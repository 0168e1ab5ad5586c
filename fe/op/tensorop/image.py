"""Ops on batches of images and volumes."""

from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.errors import check_choice
from fe._core.keys import Keys
from fe.backend._dispatch import to_number
from fe.backend._math import Tensor
from fe.backend.image import Statistic, normalize, parse_resize, parse_statistics, resize_3d
from fe.op._ranges import Normalizing
from fe.op.tensorop._keywise import KeywiseOp, as_list


class Normalize(KeywiseOp, Normalizing):
    """`(x - mean * max_pixel_value) / (std * max_pixel_value)` on the device, in at least float32.

    The channels are on axis 1 or on the last, whichever has their number.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        max_pixel_value: What `mean` and `std` are fractions of. None is 1 after an op that gives [0, 1], such as the
            Pipeline's ToFloat or Minmax, and otherwise 255.
        channel_axis: Where the channels are if both axes have their number: 1 or -1. None is 1 for torch's images and
            volumes, and otherwise -1.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mean: Statistic = (0.485, 0.456, 0.406),
        std: Statistic = (0.229, 0.224, 0.225),
        max_pixel_value: float | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
        *,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        parse_statistics(mean, std, 255.0 if max_pixel_value is None else max_pixel_value)
        self.channel_axis = check_choice("channel_axis", channel_axis, (None, 1, -1))
        self.mean, self.std, self.max_pixel_value = mean, std, max_pixel_value

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        if state.get("warmup"):
            for tensor in as_list(data):
                self.check_range(to_number(tensor))
        return super().forward(data, state)

    def _apply(self, tensor: Tensor) -> Tensor:
        return normalize(tensor, self.mean, self.std, self.max_pixel_value or 255.0, channel_axis=self.channel_axis)


class Resize3D(KeywiseOp):
    """Resizes batches of volumes: (N, C, D, H, W) on torch, and (N, D, H, W, C) on TensorFlow.

    Args:
        output_shape: The new depth, height and width.
        resize_mode: "nearest" copies voxels and keeps the dtype. "area" averages those that each new voxel touches.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        output_shape: Sequence[int],
        resize_mode: str = "nearest",
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.output_shape = parse_resize(output_shape, resize_mode)
        self.resize_mode = resize_mode

    def _apply(self, tensor: Tensor) -> Tensor:
        return resize_3d(tensor, self.output_shape, self.resize_mode)
