"""Ops that slant or shift an image. Pixels are moved, not blended, so a mask given as a key keeps its labels."""

from collections.abc import Sequence

import numpy as np

from fe._core.keys import Keys
from fe.op.numpyop.univariate._base import (
    check_spread,
)
from fe.op.numpyop.univariate._image import (
    StrengthOp,
)
from fe.op.op import random_op

__all__ = ["ShearX", "ShearY", "TranslateX", "TranslateY"]


def warp(image: np.ndarray, matrix: Sequence[Sequence[float]]) -> np.ndarray:
    """Give each pixel the value nearest to `matrix @ (x, y, 1)`, measured from the centre, or 0 outside the image."""
    height, width, channels = image.shape
    middle_x, middle_y = (width - 1) / 2, (height - 1) / 2
    x, y = np.arange(width) - middle_x, np.arange(height)[:, None] - middle_y
    (xx, xy, x0), (yx, yy, y0) = matrix
    # A border of zeros takes every place that lies outside.
    columns = (xx * x + (xy * y + x0 + middle_x + 1.5)).astype(np.intp).clip(0, width + 1)
    rows = (yx * x + (yy * y + y0 + middle_y + 1.5)).astype(np.intp).clip(0, height + 1)
    framed = np.zeros((height + 2, width + 2, channels), image.dtype)
    framed[1:-1, 1:-1] = image
    return framed.reshape(-1, channels).take(rows * (width + 2) + columns, axis=0)


class _Shear(StrengthOp):
    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, shear_coef: float = 0.3
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_spread("shear_coef", shear_coef)


@random_op("from_ranges")
class ShearX(_Shear):
    """Slide rows sideways, in proportion to their distance from the middle. Bare places are 0.

    Args:
        shear_coef: The most that a row slides, either way, for each pixel of that distance.
    """

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return warp(image, [(1, self._amount(random), 0), (0, 1, 0)])


@random_op("from_ranges")
class ShearY(_Shear):
    """Slide columns up or down, in proportion to their distance from the middle. Bare places are 0.

    Args:
        shear_coef: The most that a column slides, either way, for each pixel of that distance.
    """

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return warp(image, [(1, 0, 0), (self._amount(random), 1, 0)])


class _Translate(StrengthOp):
    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, shift_limit: float = 0.2
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._limits = check_spread("shift_limit", shift_limit)


@random_op("from_ranges")
class TranslateX(_Translate):
    """Shift the image sideways by whole pixels. Bare places are 0.

    Args:
        shift_limit: The largest shift either way, as a fraction of the width.
    """

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return warp(image, [(1, 0, -round(self._amount(random) * image.shape[1])), (0, 1, 0)])


@random_op("from_ranges")
class TranslateY(_Translate):
    """Shift the image up or down by whole pixels. Bare places are 0.

    Args:
        shift_limit: The largest shift either way, as a fraction of the height.
    """

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return warp(image, [(1, 0, 0), (0, 1, -round(self._amount(random) * image.shape[0]))])
