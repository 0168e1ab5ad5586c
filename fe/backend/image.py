"""Functions on images and volumes. torch has the channels first; TensorFlow and NumPy have them last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import check_choice, check_count, check_number
from fe.backend._align import along
from fe.backend._math import Math, Tensor, math_of

__all__ = ["get_image_dims", "normalize", "resize_3d"]

Statistic = float | Sequence[float]


def get_image_dims(tensor: Tensor) -> tuple[Any, Any, Any]:
    """The channels, height and width of an image or of a batch of images."""
    math = math_of(tensor)
    sizes = math.shape(math.convert(tensor))
    if len(sizes) not in (3, 4):
        raise ValueError(f"Expected an image with a channel axis, or a batch of them, but the shape is {sizes}.")
    first, second, third = sizes[-3:]
    return (first, second, third) if math.channel_axis == 1 else (third, first, second)


def normalize(
    tensor: Tensor,
    mean: Statistic = (0.485, 0.456, 0.406),
    std: Statistic = (0.229, 0.224, 0.225),
    max_pixel_value: float = 255.0,
    epsilon: float = 1e-7,
    *,
    channel_axis: int | None = None,
) -> Tensor:
    """`(tensor - mean * max_pixel_value) / (std * max_pixel_value)`, in at least float32.

    Args:
        tensor: An image or a batch. The channels are last, or on axis 1 of a batch or axis 0 of an image, whichever
            has their number.
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        max_pixel_value: What `mean` and `std` are fractions of. Use 1 for images that are already in [0, 1].
        epsilon: The smallest divisor.
        channel_axis: Where they are if both axes have that size: 1 or -1. None is 1 for a torch batch, else -1.
    """
    offsets, scales = parse_statistics(mean, std, max_pixel_value)
    math = math_of(tensor)
    x = math.precise(tensor)
    offset, scale = (math.constant(values, x) for values in (offsets, np.maximum(scales, epsilon)))
    if offsets.size == 1:
        return (x - offset[0]) / scale[0]
    rank = len(x.shape)
    options = (-1, 1 if rank > 3 else 0) if rank > 2 else (-1,)[:rank]
    if check_choice("channel_axis", channel_axis, (None, 1, -1)) == 1 or (
        channel_axis is None and rank > 3 and math.channel_axis == 1
    ):
        options = options[::-1]
    axis = next((axis for size in (offsets.size, None) for axis in options if x.shape[axis] == size), None)
    if axis is None:
        raise ValueError(
            f"mean and std are for {offsets.size} channels, but the tensor has shape {tuple(x.shape)}. "
            "Give one value for each channel, or a single number for all."
        )
    return (x - along(math, offset, axis, rank)) / along(math, scale, axis, rank)


def parse_statistics(mean: Statistic, std: Statistic, max_pixel_value: float) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract and what to divide by, as two vectors of one length."""
    check_number("max_pixel_value", max_pixel_value, above=0)
    means, stds = (np.asarray(value, np.float64).reshape(-1) for value in (mean, std))
    if not (np.isfinite(means).all() and np.isfinite(stds).all() and (stds >= 0).all()):
        raise ValueError(f"mean and std must be finite numbers, and std not negative, but got {mean} and {std}.")
    if 0 in (means.size, stds.size) or len({means.size, stds.size} - {1}) > 1:
        raise ValueError(f"mean and std take one number or one for each channel, but got {mean} and {std}.")
    means, stds = np.broadcast_arrays(means, stds)
    return means * max_pixel_value, stds * max_pixel_value


def resize_3d(tensor: Tensor, output_shape: Sequence[int], resize_mode: str = "nearest") -> Tensor:
    """A batch of volumes at another size.

    Args:
        tensor: (N, C, D, H, W) on torch, and (N, D, H, W, C) otherwise.
        output_shape: The new depth, height and width.
        resize_mode: "nearest" copies voxels and keeps the dtype. "area" averages those that each new voxel touches.
    """
    sides = parse_resize(output_shape, resize_mode)
    math = math_of(tensor)
    x = math.convert(tensor)
    if len(x.shape) != 5:
        raise ValueError(f"Expected a batch of volumes with a channel axis, 5 axes in all, but got {tuple(x.shape)}.")
    for axis, side in enumerate(sides, 2 if math.channel_axis == 1 else 1):
        places = math.arange(side, x)
        size = math.constant(math.shape(x)[axis], places)
        starts = places * size // side
        if resize_mode == "nearest":
            x = math.take(x, starts, axis)
        else:
            x = _average_spans(math, math.floating(x), axis, starts, ((places + 1) * size + side - 1) // side)
    return x


def parse_resize(output_shape: Sequence[int], resize_mode: str) -> list[int]:
    """The three sides of `output_shape`, once both arguments are checked."""
    check_choice("resize_mode", resize_mode, ("nearest", "area"))
    if np.shape(output_shape) != (3,):
        raise ValueError(f"output_shape must be (depth, height, width), but got {output_shape!r}.")
    return [check_count("Each side of output_shape", side) for side in output_shape]


def _average_spans(math: Math, x: Tensor, axis: int, starts: Tensor, ends: Tensor) -> Tensor:
    sources = math.arange(math.shape(x)[axis], x)[:, None]
    weights = math.constant((sources >= starts) & (sources < ends), x) / math.constant(ends - starts, x)
    swap = list(range(len(x.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    return math.permute(math.matmul(math.permute(x, swap), weights), swap)
