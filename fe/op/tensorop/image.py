"""Ops on batches of images and volumes."""

from collections.abc import Sequence

from fe._core.keys import Keys
from fe.backend._math import Tensor
from fe.backend.image import Statistic, normalize, parse_resize, parse_statistics, resize_3d
from fe.op.tensorop._keywise import KeywiseOp


class Normalize(KeywiseOp):
    """`(x - mean * max_pixel_value) / (std * max_pixel_value)` on the device, in at least float32.

    The channels are on the last axis, or on axis 1 if the last has another size.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        max_pixel_value: What `mean` and `std` are fractions of. Use 1 for images that are already in [0, 1].
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mean: Statistic = (0.485, 0.456, 0.406),
        std: Statistic = (0.229, 0.224, 0.225),
        max_pixel_value: float = 255.0,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        parse_statistics(mean, std, max_pixel_value)
        self.mean, self.std, self.max_pixel_value = mean, std, max_pixel_value

    def _apply(self, tensor: Tensor) -> Tensor:
        return normalize(tensor, self.mean, self.std, self.max_pixel_value)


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
