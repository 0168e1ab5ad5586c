"""Turn batches and weights into 8-bit pictures."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from fe._core.errors import DataError
from fe._display._output import to_array
from fe._display.display import Display
from fe.backend._dispatch import to_number
from fe.backend._math import math_of

_CHANNELS = (1, 3, 4)
_LONGEST_WEIGHT_SIDE = 256


def to_pictures(value: Any, key: str, batched: bool, limit: int) -> list[np.ndarray]:
    """Up to `limit` uint8 pictures of shape (H, W, C). Unless `batched`, the value may also be a single picture."""
    if isinstance(value, Display):
        return [to_array(value.prepare())]
    if isinstance(value, list | tuple):
        return [picture for item in value[:limit] for picture in to_pictures(item, key, False, limit)][:limit]
    array = to_number(value)
    shape = array.shape
    if not batched and (array.ndim == 2 or (array.ndim == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS))):
        array = array[None]
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4:  # Where either axis could hold the channels, the framework's custom decides.
        first, last = array.shape[1] in _CHANNELS, array.shape[3] in _CHANNELS
        if first and (not last or math_of(value).channel_axis == 1):
            array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS or array.dtype.kind not in "biuf" or not array.size:
        raise DataError(
            f"TensorBoard cannot show {key!r} as images: it is {array.dtype} of shape {shape}. It takes (N, H, W), "
            "(N, H, W, C) or (N, C, H, W) with 1, 3 or 4 channels, or a display from fe.util."
        )
    return list(_to_bytes(array[:limit]))


def _to_bytes(array: np.ndarray, stretch: bool = False) -> np.ndarray:
    """uint8 as it is, [0, 1] as [0, 255], and any other range stretched to that. What is not finite is black."""
    if array.dtype == np.uint8:
        return array
    values = array.astype(np.float64)
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0.0, 1.0)
    if not stretch and low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    return np.rint((np.where(finite, values, low) - low) / (high - low or 1) * 255).astype(np.uint8)


def tile(pictures: list[np.ndarray], gap: int = 0, square: bool = False) -> np.ndarray:
    """The pictures in the rows of a grid that is about square, or exactly so."""
    height, width, channels = np.max([picture.shape for picture in pictures], axis=0)
    columns = math.ceil(math.sqrt(len(pictures)))
    rows = columns if square else math.ceil(len(pictures) / columns)
    grid = np.zeros((rows * (height + gap) - gap, columns * (width + gap) - gap, channels), np.uint8)
    for number, picture in enumerate(pictures):
        top, left = number // columns * (height + gap), number % columns * (width + gap)
        cell = grid[top : top + picture.shape[0], left : left + picture.shape[1]]
        cell[..., 3:] = 255
        cell[..., : max(picture.shape[2], 3)] = picture
    return grid


def paint(weight: np.ndarray, channels_first: bool) -> np.ndarray:
    """A weight in gray, from black at its lowest to white at its highest. A large one is cut to its first part."""
    values = _to_bytes(weight, stretch=True)
    if values.ndim == 4:  # A tile for each pair of output and input channels.
        kernels = values if channels_first else values.transpose(3, 2, 0, 1)
        kernels = kernels.reshape(-1, *kernels.shape[2:], 1)
        across = max(_LONGEST_WEIGHT_SIDE // (max(kernels.shape[1:3]) + 1), 1)
        return tile(list(kernels[: across**2]), gap=1)
    rows = values.reshape(len(values) if values.ndim > 1 else 1, -1)
    return rows[:_LONGEST_WEIGHT_SIDE, :_LONGEST_WEIGHT_SIDE, None]


def _to_image(picture: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(picture[..., 0] if picture.shape[2] == 1 else picture))


def thumbnail(picture: np.ndarray, side: int) -> np.ndarray:
    """A square RGB version of `picture`."""
    return np.asarray(_to_image(picture).convert("RGB").resize((side, side)))


def to_png(picture: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    _to_image(picture).save(buffer, "PNG")
    return buffer.getvalue()
