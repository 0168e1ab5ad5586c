"""Read the many forms in which images, masks, boxes and text are given. Results never share memory with them."""

import re
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError
from fe.backend._dispatch import to_number
from fe.backend._math import math_of

_CHANNELS = (1, 3, 4)
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


class Marked(NamedTuple):
    """A mask, or the coordinates of a box or a point, with its label."""

    values: np.ndarray
    label: str = ""


def read_text(value: Any) -> str:
    """Strings, numbers and tensors of either as text that any file format can hold."""
    if hasattr(value, "shape"):
        value = to_number(value).tolist()
    if isinstance(value, list | tuple):
        return ", ".join(map(read_text, value))
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    return _UNPRINTABLE.sub(" ", value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def read_image(image: Any) -> np.ndarray:
    """An image as (H, W, C), with 1, 3 or 4 channels."""
    pixels = _numbers(image, "An image")
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.size and pixels.ndim == 2:
        return pixels[..., None]
    if pixels.size and pixels.ndim == 3:
        for axis in _channel_axes(image):
            if pixels.shape[axis] in _CHANNELS:
                return np.moveaxis(pixels, axis, -1)
    raise DataError(
        f"An image needs a height, a width and 1, 3 or 4 channels or none, but got shape {pixels.shape}. "
        "Show a batch with BatchDisplay, and a stack of masks with `masks`."
    )


def to_unit(pixels: np.ndarray) -> np.ndarray:
    """Values from 0 to 1. Those that are not already, nor 8-bit colour, are stretched to fill that range."""
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and (low == high or (pixels.dtype.kind in "iu" and pixels.shape[2:] > (1,))):
        low, high = 0, 255
    return np.nan_to_num((values - low) / ((high - low) or 1), nan=0, posinf=1, neginf=0)


def read_masks(masks: Any, size: tuple[int, ...] | None) -> list[Marked]:
    """Masks as a list of (H, W) arrays. `size` is that of the image, if there is one."""
    if isinstance(masks, list | tuple):
        if len(masks) == 2 and isinstance(masks[1], str | bytes):
            return [Marked(mask.values, read_text(masks[1])) for mask in read_masks(masks[0], size)]
        if not masks or not _is_row(masks[0]):
            return [mask for item in masks for mask in read_masks(item, size)]
    values = _numbers(masks, "A mask")
    if values.ndim == 2:
        return [Marked(values)] if values.size else []
    if values.ndim != 3:
        raise DataError(f"Masks need a height, a width and perhaps a channel for each, but got shape {values.shape}.")
    stacks = [np.moveaxis(values, axis, 0) for axis in _channel_axes(masks)]
    stack = min(stacks, key=lambda found: (found.shape[1:] != size, len(found) != 1))
    return [Marked(mask) for mask in stack if mask.size]


def read_rows(rows: Any, width: int, form: str) -> list[Marked]:
    """Boxes or points: rows of `width` numbers, each of which may end in a label. One row may come on its own."""
    rows = to_number(rows).tolist() if hasattr(rows, "shape") else rows
    if not isinstance(rows, list | tuple):
        raise DataError(f"{form}, but got {rows!r}.")
    marked = []
    for given in [rows] if rows and _is_scalar(rows[0]) else rows:
        row = to_number(given).tolist() if hasattr(given, "shape") else given
        try:
            if len(row) not in (width, width + 1):
                raise ValueError
            values = np.array([float(number) for number in row[:width]])
        except (TypeError, ValueError):
            raise DataError(f"{form}, but got {row!r}.") from None
        marked.append(Marked(values, read_text(row[width:])))
    return marked


def _channel_axes(value: Any) -> tuple[int, int]:
    """Where the channels of one sample may be, with its framework's habit first."""
    return (-1, 0) if math_of(value).channel_axis == -1 else (0, -1)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple) and not len(getattr(value, "shape", ()))


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_scalar, value))


def _numbers(value: Any, what: str) -> np.ndarray:
    array = np.array(to_number(value))
    if array.dtype.kind not in "biuf":
        raise DataError(f"{what} must hold numbers, but got {array.dtype} values. Show words with `text`.")
    return array
