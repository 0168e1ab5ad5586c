"""Random crops that are then resized to one size."""

import math
from typing import Any

import cv2

from fe._core.errors import DataError, check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import (
    Range,
    parse_interpolation,
    parse_range,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Rect,
    Scale,
    Size,
)
from fe.op.op import random_op

_ATTEMPTS = 10


def _placed(height: int, width: int, size: Size, down: float, across: float) -> Rect:
    """A block at the given shares, from 0 up to 1, of the way that it can slide."""
    return Rect(int(down * (size.height - height + 1)), int(across * (size.width - width + 1)), height, width)


@random_op("always")
class RandomResizedCrop(GeometricOp):
    """Cut out a part of random area and shape, and resize it: the usual augmentation for ImageNet.

    If ten draws give no part that fits, it takes the largest central one whose shape is within `ratio`.

    Args:
        height: The height of the result.
        width: The width of the result.
        scale: The range of the part's area, as a share of the image's.
        ratio: The range of its width divided by its height, drawn on a log scale.
        interpolation: An OpenCV flag or its name.
    """

    def __init__(
        self,
        height: int,
        width: int,
        scale: Range = (0.08, 1.0),
        ratio: Range = (0.75, 4 / 3),
        interpolation: int | str = cv2.INTER_LINEAR,
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
        bbox_out: str | None = None,
        keypoints_out: str | None = None,
        bbox_params: Any = None,
        keypoint_params: Any = None,
    ) -> None:
        super().__init__(**shared(locals()))
        self._size = Size(check_count("height", height), check_count("width", width))
        self._areas = parse_range("scale", scale)
        for area in self._areas:
            check_number("scale", area, at_least=0, at_most=1)
        self._ratios = parse_range("ratio", ratio, above=0)
        self._interpolation = parse_interpolation(interpolation)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        rects = [self._rect(size, *draws) for draws in rng.uniform(size=2 + 2 * _ATTEMPTS).tolist()]
        return Scale(self._size, self._interpolation, rects)

    def _rect(self, size: Size, down: float, across: float, *draws: float) -> Rect:
        (smallest, largest), (tallest, widest) = self._areas, self._ratios
        for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
            area = size.height * size.width * (smallest + (largest - smallest) * area_draw)
            ratio = tallest * (widest / tallest) ** ratio_draw
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= size.height and 0 < width <= size.width:
                return _placed(height, width, size, down, across)
        height, width = min(size.height, round(size.width / tallest)), min(size.width, round(size.height * widest))
        return _placed(max(height, 1), max(width, 1), size, 0.5, 0.5)


@random_op("always")
class RandomSizedCrop(GeometricOp):
    """Cut out a part of random height and fixed shape at a random place, and resize it.

    Args:
        min_max_height: The range of the part's height in pixels, both ends included. The largest part must fit.
        height: The height of the result.
        width: The width of the result.
        w2h_ratio: The part's width divided by its height.
        interpolation: An OpenCV flag or its name.
    """

    def __init__(
        self,
        min_max_height: tuple[int, int],
        height: int,
        width: int,
        w2h_ratio: float = 1.0,
        interpolation: int | str = cv2.INTER_LINEAR,
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
        bbox_out: str | None = None,
        keypoints_out: str | None = None,
        bbox_params: Any = None,
        keypoint_params: Any = None,
    ) -> None:
        super().__init__(**shared(locals()))
        self._heights = [check_count("min_max_height", end) for end in parse_range("min_max_height", min_max_height)]
        self._size = Size(check_count("height", height), check_count("width", width))
        self._ratio = check_number("w2h_ratio", w2h_ratio, above=0)
        self._interpolation = parse_interpolation(interpolation)

    def _part(self, height: int) -> Size:
        return Size(height, max(1, round(height * self._ratio)))

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        low, high = self._heights
        largest = self._part(high)
        if largest.height > size.height or largest.width > size.width:
            raise DataError(
                f"RandomSizedCrop cuts out parts up to {largest}, but {self.inputs[0]!r} is only {size}. "
                "Lower min_max_height or w2h_ratio, or put PadIfNeeded before it."
            )
        rects = [
            _placed(*self._part(low + int(draw * (high - low + 1))), size, down, across)
            for draw, down, across in rng.uniform(size=3).tolist()
        ]
        return Scale(self._size, self._interpolation, rects)
