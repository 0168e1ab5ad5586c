"""Ops that hide parts of an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    Limits,
    check_limits,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    as_images,
)
from fe.op.op import Op, random_op


def _check_fill(fill_value: Any) -> np.ndarray:
    return np.array([check_number("fill_value", value) for value in np.ravel(fill_value)])


def _fill_for(op: Op, fill: np.ndarray, images: np.ndarray) -> np.ndarray:
    """`fill` in the images' type."""
    cast = fill.astype(images.dtype)
    if len(fill) not in (1, images.shape[3]) or (images.dtype.kind != "f" and np.abs(cast - fill).max() >= 1):
        raise DataError(
            f"{type(op).__name__} cannot put fill_value={fill.tolist()} into {images.dtype} images of shape "
            f"{images.shape[1:]}. Give one value that the type holds, or one for each channel."
        )
    return cast


def _check_side(name: str, least: float | None, most: float) -> tuple[float, float]:
    """The limits of a hole's side, both in pixels or both fractions of the image."""
    low, high = check_limits(f"(min_{name}, max_{name})", (most if least is None else least, most), 0)
    if not (0 < low <= high < 1 or (low >= 1 and low % 1 == high % 1 == 0)):
        raise ValueError(
            f"min_{name} and max_{name} must both be whole numbers of pixels, or both fractions between 0 and 1, "
            f"but got {low} and {high}."
        )
    return low, high


def _pixels(limits: tuple[float, float], side: int) -> list[int]:
    return [min(max(int(limit * side if limit < 1 else limit), 1), side) for limit in limits]


@random_op("always")
class CoarseDropout(ColumnOp):
    """Fill random rectangles, which lie wholly inside the image.

    Each `min_` argument defaults to its `max_`. Heights and widths are in pixels or, below 1, fractions of the image.

    Args:
        fill_value: One value, or one for each channel.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        max_holes: int = 8,
        max_height: float = 8,
        max_width: float = 8,
        min_holes: int | None = None,
        min_height: float | None = None,
        min_width: float | None = None,
        fill_value: float | Sequence[float] = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        most = check_count("max_holes", max_holes)
        least = most if min_holes is None else check_count("min_holes", min_holes, 0)
        self._holes = check_limits("(min_holes, max_holes)", (least, most))
        self._sides = _check_side("height", min_height, max_height), _check_side("width", min_width, max_width)
        self._fill = _check_fill(fill_value)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        images = as_images(self, batch).copy()
        count, height, width, channels = images.shape
        fill = _fill_for(self, self._fill, images)
        least, most = self._holes
        small, large = np.array([_pixels(self._sides[0], height), _pixels(self._sides[1], width)]).T
        draws = rng.uniform(size=(most, 5))
        samples, holes = np.nonzero(np.arange(most) < least + (draws[:, :1, 0] * (most + 1 - least)).astype(int))
        draws = draws[samples, holes]
        sizes = small + (draws[:, 1:3] * (large + 1 - small)).astype(int)
        corners = (draws[:, 3:] * ((height + 1, width + 1) - sizes)).astype(int)
        if (small == large).all():
            # A view of every place that a hole can take lets one assignment fill them all.
            shape = (count, height + 1 - small[0], width + 1 - small[1], *small, channels)
            strides = (*images.strides[:3], *images.strides[1:])
            places = np.ndarray(shape, images.dtype, images.data, strides=strides)
            places[samples, corners[:, 0], corners[:, 1]] = np.full(shape[3:], fill)
        else:
            value = fill[0] if len(fill) == 1 else fill
            for sample, top, left, bottom, right in np.column_stack([samples, corners, corners + sizes]).tolist():
                images[sample, top:bottom, left:right] = value
        return images.reshape(batch.shape)


@random_op("always")
class ChannelDropout(ColumnOp):
    """Fill randomly chosen channels.

    Args:
        channel_drop_range: The least and the most channels to fill. At least one must be left.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        channel_drop_range: Sequence[int] = (1, 1),
        fill_value: float = 0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._range = [
            check_count("channel_drop_range", end, 0) for end in check_limits("channel_drop_range", channel_drop_range)
        ]
        self._fill = _check_fill(fill_value)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        images = as_images(self, batch)
        least, most = self._range
        if most >= images.shape[3]:
            raise DataError(
                f"ChannelDropout would fill all of an image of shape {batch.shape[1:]}. "
                f"Keep channel_drop_range below its channel count, {images.shape[3]}."
            )
        dropped = rng.bits(images.shape[3]).argsort() < rng.integers(least, most + 1, 1)
        return np.where(dropped[:, None, None], _fill_for(self, self._fill, images), images).reshape(batch.shape)


@random_op("always")
class RandomShapes(ImageOp):
    """Lay see-through rectangles, ellipses and triangles over the image.

    Args:
        max_shapes: The most shapes to draw. There is at least one.
        max_size: The longest side of a shape, in pixels. None allows the whole image.
        intensity_range: The range of a shape's values, from 0 to 255, or one such range for each channel.
        transparency_range: The range of how much of the image shows through a shape, from 0 to 1.
    """

    _takes = "unit"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        max_shapes: int = 3,
        max_size: int | None = None,
        intensity_range: Sequence[Any] = (0, 254),
        transparency_range: Limits = (0.1, 0.9),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._most = check_count("max_shapes", max_shapes)
        self._size = None if max_size is None else check_count("max_size", max_size)
        ranges = intensity_range if np.ndim(intensity_range) == 2 else [intensity_range]
        self._intensity = np.array([check_limits("intensity_range", limits, 0, 255) for limits in ranges]).T / 255
        self._channels = (len(ranges),) if len(ranges) > 1 else ()
        self._transparency = check_limits("transparency_range", transparency_range, 0, 1)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        sides = np.array(image.shape[:2])
        for _ in range(random.integers(1, self._most + 1)):
            height, width = size = random.integers(1, np.minimum(sides, self._size or sides) + 1)
            top, left = random.integers(0, sides - size + 1)
            y, x = ((np.arange(side) + 0.5) * 2 / side - 1 for side in size)
            outlines = np.ones(size, bool), y[:, None] ** 2 + x**2 <= 1, 2 * np.abs(x) <= y[:, None] + 1
            inside, box = outlines[random.integers(3)], image[top : top + height, left : left + width]
            clear = random.uniform(*self._transparency)
            low, high = self._intensity
            box[inside] = clear * box[inside] + (1 - clear) * random.uniform(low, high, image.shape[2])
        return image
