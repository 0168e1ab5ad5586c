"""Ops that blur an image."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from fe._core.keys import Keys
from fe.op.numpyop.univariate._base import (
    Limits,
    check_limits,
    check_spread,
)
from fe.op.numpyop.univariate._image import (
    ImageOp,
    WrappedOp,
)
from fe.op.op import random_op


def _kernel_sizes(blur_limit: Any) -> range:
    """The odd sizes in a `(low, high)` pair, or from 3 up to one number."""
    low, high = check_limits("blur_limit", blur_limit, 0, start=3)
    sizes = range(math.ceil(low) | 1, int(high) + 1, 2)
    if not sizes:
        raise ValueError(f"A kernel's size is odd, so blur_limit must include an odd number, but got {blur_limit}.")
    return sizes


def _pick(sizes: Sequence[int], random: np.random.Generator) -> int:
    return sizes[int(random.integers(len(sizes)))]


@random_op("from_ranges")
class Blur(ImageOp):
    """Average over a square of random size or, if `advanced`, over a random generalized Gaussian.

    Args:
        blur_limit: The `(low, high)` range of the kernel's odd size. One number is the range from 3 to it.
        advanced: Whether to use the Gaussian, which the other arguments describe.
        sigmaX_limit: The range of its standard deviation along one axis, in pixels.
        sigmaY_limit: The same along the other.
        rotate_limit: The largest turn of those axes either way, in degrees, or a `(low, high)` pair.
        beta_limit: The range of its shape: 1 is normal, and more is flatter. Each side of 1 is drawn equally often.
        noise_limit: The range of a random factor on each weight.
    """

    _takes = "opencv"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        blur_limit: int | Sequence[int] = 7,
        advanced: bool = False,
        sigmaX_limit: Limits = (0.2, 1.0),
        sigmaY_limit: Limits = (0.2, 1.0),
        rotate_limit: Limits = 90,
        beta_limit: Limits = (0.5, 8.0),
        noise_limit: Limits = (0.9, 1.1),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._sizes, self._advanced = _kernel_sizes(blur_limit), advanced
        self._gaussian = (
            check_limits("sigmaX_limit", sigmaX_limit, 0, start=0),
            check_limits("sigmaY_limit", sigmaY_limit, 0, start=0),
            check_spread("rotate_limit", rotate_limit),
            check_limits("beta_limit", beta_limit, 0),
            check_limits("noise_limit", noise_limit, 1e-6),
        )
        if not advanced and self._gaussian != ((0.2, 1.0), (0.2, 1.0), (-90, 90), (0.5, 8.0), (0.9, 1.1)):
            raise ValueError("The sigma, rotate, beta and noise limits describe the Gaussian, so pass advanced=True.")

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        size = _pick(self._sizes, random)
        if not self._advanced:
            return cv2.blur(image, (size, size))
        *geometry, (low, high), noise = self._gaussian
        sigma_x, sigma_y, degrees = (random.uniform(*limits) for limits in geometry)
        if low < 1 < high:
            low, high = (low, 1) if random.random() < 0.5 else (1, high)
        y, x = np.mgrid[:size, :size] - size // 2
        turned = (x + 1j * y) * np.exp(-1j * math.radians(degrees))
        distance = (turned.real / max(sigma_x, 1e-3)) ** 2 + (turned.imag / max(sigma_y, 1e-3)) ** 2
        kernel = np.exp(-0.5 * distance ** random.uniform(low, high)) * random.uniform(*noise, (size, size))
        return cv2.filter2D(image, -1, kernel / kernel.sum())


@random_op("from_ranges")
class GaussianBlur(ImageOp):
    """Blur with a Gaussian of random size and width.

    Args:
        blur_limit: The `(low, high)` range of the kernel's odd size. One number is the range from 3 to it, and 0
            derives the size from sigma.
        sigma_limit: The `(low, high)` range of the standard deviation. One number is the range from 0 to it, and 0
            derives sigma from the size.
    """

    _takes = "opencv"

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        blur_limit: int | Sequence[int] = 3,
        sigma_limit: Limits = 0.0,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._sizes = _kernel_sizes(blur_limit) if np.any(blur_limit) else range(1)
        self._sigma = check_limits("sigma_limit", sigma_limit, 0, start=0)
        if not np.any(blur_limit) and not self._sigma[1]:
            raise ValueError("blur_limit and sigma_limit cannot both be 0, as each is then derived from the other.")

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        size = _pick(self._sizes, random)
        return cv2.GaussianBlur(image, (size, size), random.uniform(*self._sigma))


@random_op("from_ranges")
class MedianBlur(ImageOp):
    """Take the median over a square of random size.

    Args:
        blur_limit: The `(low, high)` range of its odd size. One number is the range from 3 to it.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, blur_limit: int | Sequence[int] = 5
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._sizes = _kernel_sizes(blur_limit)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        size = _pick(self._sizes, random)
        if image.dtype == np.uint8 or (size <= 5 and image.dtype in (np.uint16, np.float32)):
            return np.dstack([cv2.medianBlur(channel, size) for channel in np.moveaxis(image, 2, 0)])
        from scipy.ndimage import median_filter

        return median_filter(image.astype(np.float64), (size, size, 1), mode="nearest")


@random_op("always")
class MotionBlur(WrappedOp):
    """Smear along a line of random length and direction. Needs the albumentations extra.

    Args:
        blur_limit: The `(low, high)` range of the kernel's odd size. One number is the range from 3 to it.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, blur_limit: int | Sequence[int] = 7
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        sizes = _kernel_sizes(blur_limit)
        self._wrap("MotionBlur", blur_limit=(sizes[0], sizes[-1]))


@random_op("from_ranges")
class Defocus(WrappedOp):
    """Blur with a disc, as a lens does when out of focus. Needs the albumentations extra.

    Args:
        radius: The `(low, high)` range of the disc's radius, in pixels. One number is the range from 1 to it.
        alias_blur: The range of the sigma that softens the disc's edge. One number is the range from 0 to it.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        radius: int | Sequence[int] = (3, 10),
        alias_blur: Limits = (0.1, 0.5),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._wrap(
            "Defocus",
            radius=check_limits("radius", radius, 1, start=1),
            alias_blur=check_limits("alias_blur", alias_blur, 0, start=0),
        )


@random_op("from_ranges")
class ZoomBlur(WrappedOp):
    """Average ever larger crops of the centre, as when zooming during an exposure. Needs the albumentations extra.

    Args:
        max_factor: The `(low, high)` range of the largest zoom. One number is the range from 1 to it.
        step_factor: The step between zooms, or a `(low, high)` pair to draw it from.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        mode: Keys = None,
        ds_id: Keys = None,
        max_factor: Limits = (1, 1.31),
        step_factor: Limits = (0.01, 0.03),
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._wrap(
            "ZoomBlur",
            max_factor=check_limits("max_factor", max_factor, 1, start=1),
            step_factor=check_limits("step_factor", step_factor, 1e-4),
        )
