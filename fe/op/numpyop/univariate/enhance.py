"""Ops that move an image towards, or away from, a duller version of itself."""

import numbers
from typing import Any

import cv2
import numpy as np

from fe._core.errors import check_number
from fe._core.keys import Keys
from fe.op.numpyop.univariate._base import (
    Limits,
    check_limits,
    check_spread,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    StrengthOp,
    by_channels,
    luminance,
)
from fe.op.op import random_op

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _blend(dull: Any, image: np.ndarray, factor: float) -> np.ndarray:
    """`dull` at factor 0, `image` at 1, and more than `image` beyond."""
    return (image * factor + dull * (1 - factor)).clip(0, 1)


def _turn_hue(image: np.ndarray, turns: float) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * turns) % 360
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


class _Enhance(StrengthOp):
    _takes = "unit"

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, limit: float = 0.54) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_spread("limit", limit)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return _blend(self._dull(image), image, 1 + self._amount(random))

    @staticmethod
    def _dull(image: np.ndarray) -> Any:
        raise NotImplementedError


@random_op("from_ranges")
class Brightness(_Enhance):
    """Scale brightness by a random factor from `1 - limit` to `1 + limit`, where 0 is black."""

    @staticmethod
    def _dull(image: np.ndarray) -> Any:
        return 0


@random_op("from_ranges")
class Contrast(_Enhance):
    """Scale contrast by a random factor from `1 - limit` to `1 + limit`, where 0 is the image's mean gray."""

    @staticmethod
    def _dull(image: np.ndarray) -> Any:
        return luminance(image).mean()


@random_op("from_ranges")
class Color(_Enhance):
    """Scale saturation by a random factor from `1 - limit` to `1 + limit`, where 0 is a gray image."""

    _channels = (1, 3)

    @staticmethod
    def _dull(image: np.ndarray) -> Any:
        return cv2.merge([luminance(image)] * image.shape[2]).reshape(image.shape)


@random_op("from_ranges")
class Sharpness(_Enhance):
    """Scale sharpness by a random factor from `1 - limit` to `1 + limit`, where 0 is a smoothed image."""

    @staticmethod
    def _dull(image: np.ndarray) -> Any:
        parts = [cv2.filter2D(part, -1, _SMOOTH) for part in by_channels(image)]
        return (np.dstack(parts) if len(parts) > 1 else parts[0]).reshape(image.shape)


def _check_factor(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, numbers.Real):
        spread = check_number(name, value, at_least=0)
        return max(1 - spread, 0), 1 + spread
    return check_limits(name, value, 0)


@random_op("from_ranges")
class ColorJitter(ImageOp):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: A factor is drawn from this `(low, high)` pair or, for a number, from `1 - it` to `1 + it`.
        contrast: Likewise.
        saturation: Likewise.
        hue: The largest turn of the color wheel either way, up to 0.5, or a `(low, high)` pair.
    """

    _channels = (1, 3)
    _takes = "unit"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        brightness: Limits = 0.2,
        contrast: Limits = 0.2,
        saturation: Limits = 0.2,
        hue: Limits = 0.2,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        limits = [_check_factor(name, value) for name, value in factors.items()]
        self._low, self._high = np.array([*limits, check_limits("hue", check_spread("hue", hue), -0.5, 0.5)]).T

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        amounts = (self._low + (self._high - self._low) * random.random(4)).tolist()
        for step in random.permutation(4).tolist():
            if step < 3:
                image = _blend((Brightness, Contrast, Color)[step]._dull(image), image, amounts[step])
            elif image.shape[2] == 3 and amounts[step]:
                image = _turn_hue(image, amounts[step])
        return image


@random_op("from_ranges")
class RandomBrightnessContrast(ImageOp):
    """Compute `(1 + contrast) * x + brightness * white` for a random contrast and brightness.

    Args:
        brightness_limit: The largest amount either way, or a `(low, high)` pair.
        contrast_limit: Likewise.
        brightness_by_max: If False, the image's mean takes the place of white.
    """

    _takes = "unit"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        brightness_limit: Limits = 0.2,
        contrast_limit: Limits = 0.2,
        brightness_by_max: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._brightness = check_spread("brightness_limit", brightness_limit)
        self._contrast = check_spread("contrast_limit", contrast_limit)
        self._by_max = brightness_by_max

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        gain, offset = 1 + random.uniform(*self._contrast), random.uniform(*self._brightness)
        return gain * image + offset * (1 if self._by_max else image.mean())
