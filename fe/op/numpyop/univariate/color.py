"""Ops that change the colors of RGB images."""

import cv2
import numpy as np

from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import (
    Limits,
    check_spread,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    as_images,
    from_unit,
    full_scale,
    luminance,
    to_unit,
)
from fe.op.op import random_op

_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]], np.float32)


class ToGray(ImageOp):
    """Set all three channels to `0.299 R + 0.587 G + 0.114 B`. A one-channel image stays as it is."""

    _channels = (1, 3)
    _takes = "opencv"

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        images = as_images(self, batch, self._channels)
        if images.shape[3] == 1:
            return batch
        if images.dtype != np.uint8:
            return super()._transform(batch, rng)
        tall = np.ascontiguousarray(images).reshape(-1, *images.shape[2:])
        return cv2.cvtColor(luminance(tall), cv2.COLOR_GRAY2RGB).reshape(batch.shape)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        gray = luminance(image.astype(np.float32))
        return (gray if image.dtype.kind == "f" else np.rint(gray)).repeat(3, axis=2)


class ToSepia(ImageOp):
    """Tint an RGB image brown, like an old photograph."""

    _channels = (3,)
    _takes = "unit"

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return cv2.transform(image, _SEPIA)


@random_op("always")
class ChannelShuffle(ImageOp):
    """Put the channels in a random order."""

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return image[..., random.permutation(image.shape[2])]


@random_op("from_ranges")
class RGBShift(ImageOp):
    """Add a random amount to each of red, green and blue.

    Each limit is the largest shift either way, or a `(low, high)` pair, on a scale where white is 255. On a float
    image, limits that are all at most 1 are in its own units.
    """

    _channels = (3,)

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        r_shift_limit: Limits = 20,
        g_shift_limit: Limits = 20,
        b_shift_limit: Limits = 20,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        limits = zip("rgb", (r_shift_limit, g_shift_limit, b_shift_limit), strict=True)
        self._limits = np.array([check_spread(f"{name}_shift_limit", limit) for name, limit in limits])

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        shift = random.uniform(*self._limits.T) / full_scale(image, np.abs(self._limits).max())
        return from_unit(to_unit(self, image) + shift.astype(np.float32), image.dtype)


@random_op("from_ranges")
class HueSaturationValue(ImageOp):
    """Add random amounts to hue, saturation and value. Gray pixels stay gray.

    Each limit is the largest shift either way, or a `(low, high)` pair, on OpenCV's 8-bit scales: 180 is a full turn of
    hue, and 255 is full saturation or value.
    """

    _channels = (1, 3)
    _takes = "unit"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        hue_shift_limit: Limits = 20,
        sat_shift_limit: Limits = 30,
        val_shift_limit: Limits = 20,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        limits = {"hue": hue_shift_limit, "sat": sat_shift_limit, "val": val_shift_limit}
        self._limits = [check_spread(f"{name}_shift_limit", limit) for name, limit in limits.items()]

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        turn, color, light = (random.uniform(*limits) for limits in self._limits)
        if image.shape[2] == 1:
            return image + light / 255
        hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
        saturation = (saturation + color / 255).clip(0, 1) * (saturation > 0)
        hsv = cv2.merge([(hue + 2 * turn) % 360, saturation, (value + light / 255).clip(0, 1)])
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
