"""Ops that map each level of brightness to another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    Limits,
    SampleOp,
    check_limits,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    as_images,
    full_scale,
    recast,
    white,
)
from fe.op.op import random_op


class AutoContrast(ImageOp):
    """Stretch each channel so that it runs from black to white. A constant channel stays as it is."""

    _takes = "unit"

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        for channel in np.moveaxis(image, 2, 0):
            low, high = channel.min(), channel.max()
            if low < high:
                channel[...] = (channel - low) / (high - low)
        return image


class InvertImg(ColumnOp):
    """Subtract the image from white."""

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        return white(self, as_images(self, batch)) - batch


@random_op("from_ranges")
class Solarize(ImageOp):
    """Invert the values that are at least `threshold`.

    Args:
        threshold: A value, or a `(low, high)` pair to draw it from, on a scale where white is 255. On a float image, a
            threshold of at most 1 is in its own units.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, threshold: Limits = 128
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_limits("threshold", threshold, 0, 256)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        top = white(self, image)
        threshold = random.uniform(*self._limits) * top / full_scale(image, self._limits[1])
        return np.where(image >= threshold, top - image, image)


@random_op("from_ranges")
class Posterize(ImageOp):
    """Keep the highest bits of each 8-bit value.

    Args:
        num_bits: How many, from 0 to 8: a number, a `(low, high)` pair to draw it from, or three of either for RGB.
    """

    _takes = "uint8"

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, num_bits: int | Sequence[Any] = 4
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        each = num_bits if isinstance(num_bits, Sequence) and len(num_bits) == 3 else [num_bits]
        ends = [[check_count("num_bits", end, 0) for end in check_limits("num_bits", bits, 0, 8)] for bits in each]
        self._least, self._most = np.array(ends).T
        self._channels = (3,) if len(each) == 3 else ()

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return image & (0xFF00 >> random.integers(self._least, self._most + 1)).astype(np.uint8)


@random_op("from_ranges")
class RandomGamma(ImageOp):
    """Raise values, taken as fractions of white, to a random power.

    Args:
        gamma_limit: The `(low, high)` range of the power, times 100. One number is the range between it and 100.
    """

    _takes = "unit"

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, gamma_limit: Limits = (80, 120)
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_limits("gamma_limit", gamma_limit, 1, start=100)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return image ** (random.uniform(*self._limits) / 100)


@random_op("from_ranges")
class CLAHE(ImageOp):
    """Equalize lightness tile by tile, with a limit on contrast.

    Args:
        clip_limit: The `(low, high)` range of that limit. One number is the range from 1 to it.
        tile_grid_size: The number of tiles across and down.
    """

    _channels = (1, 3)
    _takes = "uint8"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        clip_limit: Limits = 4.0,
        tile_grid_size: Sequence[int] = (8, 8),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_limits("clip_limit", clip_limit, 0, start=1)
        across, down = np.broadcast_to(tile_grid_size, 2).tolist()
        self._grid = check_count("tile_grid_size", across), check_count("tile_grid_size", down)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        clahe = cv2.createCLAHE(random.uniform(*self._limits), self._grid)
        if image.shape[2] == 1:
            return clahe.apply(image)
        lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
        lab[..., 0] = clahe.apply(lab[..., 0])
        return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def _equalizing_table(values: np.ndarray, eq_mode: str) -> np.ndarray:
    """The new value of each of the 256 levels, by OpenCV's formula or by Pillow's."""
    counts = np.bincount(values.ravel(), minlength=256)
    used, up_to = counts[counts > 0], counts.cumsum()
    if eq_mode == "cv" and len(used) > 1:
        return np.rint((up_to - used[0]) * 255 / used[1:].sum()).clip(0, 255)
    if eq_mode == "pil" and (step := used[:-1].sum() // 255):
        return ((up_to - counts + step // 2) // step).clip(0, 255)
    return np.arange(256)


class Equalize(SampleOp):
    """Spread the 8-bit values so that their histogram is flat.

    Args:
        eq_mode: "cv" for OpenCV's formula, or "pil" for Pillow's.
        by_channels: Whether to equalize each channel, or else the luminance of an RGB image.
        mask: An (H, W) or (H, W, C) array that is nonzero at the pixels to count, or a function that returns one when
            called as `mask(image=image, **params)`.
        mask_params: Keys of the sample to pass to that function, by name.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        eq_mode: str = "cv",
        by_channels: bool = True,
        mask: np.ndarray | Callable[..., Any] | None = None,
        mask_params: Keys = (),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._formula = check_choice("eq_mode", eq_mode, ["cv", "pil"])
        self._by_channels, self._mask = by_channels, mask
        self._params = parse_keys(mask_params, "mask_params")
        if callable(mask):
            self._draws_from_host = True
        elif self._params:
            raise ValueError("mask_params are passed to a function, so `mask` must be one.")
        self.inputs += self._params

    def _run(self, values: Sequence[Any], state: Mapping[str, Any]) -> list[Any]:
        count = len(values) - len(self._params)
        params = dict(zip(self._params, values[count:], strict=True))
        return [self._equalize(np.asarray(value), params) for value in values[:count]]

    def _equalize(self, original: np.ndarray, params: Mapping[str, Any]) -> np.ndarray:
        image = recast(self, as_images(self, original[None], () if self._by_channels else (1, 3))[0], np.uint8).copy()
        by_luminance = not self._by_channels and image.shape[2] == 3
        if by_luminance:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
        planes = image[..., :1] if by_luminance else image
        mask = self._mask(image=original, **params) if callable(self._mask) else self._mask
        if mask is not None:
            mask = np.atleast_3d(mask) != 0
            if mask.shape not in (planes.shape, (*planes.shape[:2], 1)):
                raise DataError(
                    f"Equalize needs a mask of shape {planes.shape[:2]} or {planes.shape}, not {mask.shape}."
                )
        for index, plane in enumerate(np.moveaxis(planes, 2, 0)):
            counted = plane if mask is None else plane[mask[..., index % mask.shape[2]]]
            plane[...] = _equalizing_table(counted, self._formula).astype(np.uint8).take(plane)
        if by_luminance:
            image = cv2.cvtColor(image, cv2.COLOR_YCrCb2RGB)
        return recast(self, image, original.dtype).reshape(original.shape)
