"""Copy and resample pixels of any dtype and any number of channels, of which OpenCV itself takes only some."""

from collections.abc import Callable

import cv2
import numpy as np

from fe._core.errors import DataError

NEAREST = (cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT)

Sampler = Callable[[np.ndarray, list[float]], np.ndarray]
"""An OpenCV call on an image of up to four channels, and the value of each channel beyond the image's edge."""

_NATIVE = frozenset(map(np.dtype, ["uint8", "uint16", "int16", "float32", "float64"]))


def fill_for(image: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """`fill` as one pixel of `image`, whose last axis is its channels."""
    channels = image.shape[-1]
    if fill.size not in (1, channels):
        raise DataError(
            f"The fill value {fill.tolist()} has {fill.size} numbers, but the array has {channels} "
            f"channel{'s' * (channels != 1)}. Give one number, or one for each channel."
        )
    pixel = np.empty(channels, image.dtype)
    with np.errstate(invalid="ignore"):
        pixel[:] = fill
    if image.dtype.kind != "f" and not (np.abs(pixel - fill.astype(float)) < 1).all():
        raise DataError(f"The fill value {fill.tolist()} does not fit in {image.dtype}. Change it, or the dtype.")
    return pixel


def resample(image: np.ndarray, sampler: Sampler, nearest: bool, fill: np.ndarray | None = None) -> np.ndarray:
    """Run `sampler` on an (H, W, C) image. The result keeps the dtype, and with `nearest` the exact values."""
    channels = image.shape[2]
    pixel = None if fill is None else fill_for(image, fill)
    if channels <= 4 and image.dtype in _NATIVE:
        result = sampler(image, [] if pixel is None else pixel.tolist())
        return result if result.ndim == 3 else result[..., None]
    if nearest:
        return _gather(image, sampler, pixel)
    work = image if image.dtype in _NATIVE else image.astype(np.float32 if image.itemsize <= 2 else np.float64)
    values = [0] * channels if pixel is None else pixel.astype(float).tolist()
    result = np.dstack([sampler(work[..., at : at + 4], values[at : at + 4]) for at in range(0, channels, 4)])
    if image.dtype.kind == "b":
        return result >= 0.5
    if result.dtype != image.dtype and image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        result = np.rint(result).clip(limits.min, np.nextafter(limits.max + 1.0, 0) // 1)
    return result.astype(image.dtype, copy=False)


def _gather(image: np.ndarray, sampler: Sampler, pixel: np.ndarray | None) -> np.ndarray:
    """Resample an image of pixel numbers, and look those up."""
    height, width, channels = image.shape
    sources = sampler(np.arange(height * width, dtype=np.int32).reshape(height, width), [-1])
    result = image.reshape(-1, channels).take(sources, axis=0)
    if pixel is not None:
        result[sources < 0] = pixel
    return result


def whole_pixels(batch: np.ndarray) -> np.ndarray:
    """An (N, H, W, C) batch as (N, H, W, 1) opaque pixels, which NumPy copies far faster than short rows."""
    return np.ascontiguousarray(batch).view(f"V{batch.shape[3] * batch.itemsize}")


def _tall_image(batch: np.ndarray) -> np.ndarray | None:
    """A batch as one image of N * H rows, in a dtype that OpenCV can copy. None if there is no such view."""
    dtype = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.float64}.get(batch.itemsize)
    if dtype is None or batch.shape[3] > 4:
        return None
    return batch.view(dtype).reshape(-1, *batch.shape[2:])


def mirror(batch: np.ndarray) -> np.ndarray:
    """An (N, H, W, C) batch with left and right swapped."""
    tall = _tall_image(batch)
    if tall is None:
        return batch.take(np.arange(batch.shape[2])[::-1], axis=2)
    return cv2.flip(tall, 1).view(batch.dtype).reshape(batch.shape)


def extend(batch: np.ndarray, top: int, bottom: int, left: int, right: int, mode: int) -> np.ndarray:
    """An (N, H, W, C) batch with margins that repeat its pixels as the OpenCV border `mode` does."""
    count, height, width, channels = batch.shape
    tall = _tall_image(batch)
    if tall is None:
        wide = batch.take(_border_sources(width, left, right, mode), axis=2)
    else:
        above, below = (top, bottom) if count == 1 else (0, 0)
        wide = cv2.copyMakeBorder(tall, above, below, left, right, mode)
        wide = wide.view(batch.dtype).reshape(count, -1, left + width + right, channels)
    if wide.shape[1] == top + height + bottom:
        return wide
    return wide.take(_border_sources(height, top, bottom, mode), axis=1)


def _border_sources(length: int, before: int, after: int, mode: int) -> np.ndarray:
    """Which row of the image each row of the padded image shows. Likewise for columns."""
    return cv2.copyMakeBorder(np.arange(length, dtype=np.int32)[None], 0, 0, before, after, mode)[0]
