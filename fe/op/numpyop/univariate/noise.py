"""Ops that add the faults of sensors and of storage."""

from functools import partial

import cv2
import numpy as np

from fe._core.errors import DataError, check_choice, check_number
from fe._core.keys import Keys
from fe.op.numpyop.univariate._base import (
    Limits,
    check_limits,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    WrappedOp,
    from_unit,
    full_scale,
    to_unit,
)
from fe.op.op import random_op


@random_op("always")
class GaussianNoise(ImageOp):
    """Add normal noise to every value.

    Amounts are on a scale where white is 255. On a float image, amounts that are all at most 1 are in its own units.

    Args:
        var_limit: The `(low, high)` range of the variance. One number is the range from 0 to it.
        mean: The mean of the noise.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        var_limit: Limits = (10.0, 50.0),
        mean: float = 0.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._variance = check_limits("var_limit", var_limit, 0, start=0)
        self._mean = check_number("mean", mean)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        noise = random.uniform(*self._variance) ** 0.5 * random.standard_normal(image.shape, np.float32) + self._mean
        scale = full_scale(image, max(self._variance[1], abs(self._mean)))
        return from_unit(to_unit(self, image) + noise / scale, image.dtype)


@random_op("from_ranges")
class MultiplicativeNoise(ImageOp):
    """Multiply by random factors.

    Args:
        multiplier: A factor, or a `(low, high)` pair to draw it from.
        per_channel: Whether each channel has its own factor.
        elementwise: Whether each pixel has its own factor.
    """

    _takes = "unit"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        multiplier: Limits = (0.9, 1.1),
        per_channel: bool = False,
        elementwise: bool = False,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_limits("multiplier", multiplier, 0)
        self._varies = (elementwise, elementwise, per_channel)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return image * random.uniform(*self._limits, np.where(self._varies, image.shape, 1)).astype(np.float32)


@random_op("always")
class ISONoise(WrappedOp):
    """Add the grain of a camera's sensor to an RGB image. Needs the albumentations extra.

    Args:
        color_shift: The `(low, high)` range of the noise in hue, as a fraction of a full turn.
        intensity: The range of the strength of all the noise.
    """

    _channels = (3,)

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        color_shift: Limits = (0.01, 0.05),
        intensity: Limits = (0.1, 0.5),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._wrap(
            "ISONoise",
            color_shift=check_limits("color_shift", color_shift, 0, 1),
            intensity=check_limits("intensity", intensity, 0),
        )


@random_op("from_ranges")
class Downscale(ImageOp):
    """Lose detail by shrinking the image by a random factor and enlarging it again.

    Args:
        interpolation: An OpenCV flag, such as `cv2.INTER_AREA`, for both steps.
    """

    _takes = "opencv"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        scale_min: float = 0.25,
        scale_max: float = 0.25,
        interpolation: int = cv2.INTER_NEAREST,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._scale = check_limits("(scale_min, scale_max)", (scale_min, scale_max), 0, 1)
        self._interpolation = check_choice("interpolation", interpolation, range(cv2.INTER_NEAREST_EXACT + 1))

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        scale, size = random.uniform(*self._scale), image.shape[1::-1]
        small = [max(round(side * scale), 1) for side in size]
        resize = partial(cv2.resize, interpolation=self._interpolation)
        return np.dstack([resize(resize(channel, small), size) for channel in np.moveaxis(image, 2, 0)])


@random_op("from_ranges")
class ImageCompression(ImageOp):
    """Encode the image at a random quality from 1 to 100, and decode it again.

    Args:
        compression_type: "jpeg" or "webp", or 0 or 1 for the same.
    """

    _channels = (1, 3)
    _takes = "uint8"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        quality_lower: int = 99,
        quality_upper: int = 100,
        compression_type: str | int = "jpeg",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._quality = check_limits("(quality_lower, quality_upper)", (quality_lower, quality_upper), 0, 100)
        webp = check_choice("compression_type", compression_type, ["jpeg", "webp", 0, 1]) in ("webp", 1)
        self._suffix, self._option = (".webp", cv2.IMWRITE_WEBP_QUALITY) if webp else (".jpg", cv2.IMWRITE_JPEG_QUALITY)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        quality = int(random.integers(*self._quality, endpoint=True))
        done, encoded = cv2.imencode(self._suffix, image[..., ::-1], [self._option, max(quality, 1)])
        if not done:
            raise DataError(f"An image of shape {image.shape} is too large for a {self._suffix} file. Resize it first.")
        return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB if image.shape[2] == 3 else cv2.IMREAD_GRAYSCALE)
