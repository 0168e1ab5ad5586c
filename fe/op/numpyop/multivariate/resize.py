"""Ops that change the size of the whole image."""

from collections.abc import Sequence
from typing import Any

import cv2

from fe._core.errors import check_count
from fe._core.keys import Keys, to_list
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import Range, parse_interpolation, parse_range
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import Geometry, Scale, Size
from fe.op.op import random_op


def _times(size: Size, factor: float) -> Size:
    return Size(max(1, round(size.height * factor)), max(1, round(size.width * factor)))


class Resize(GeometricOp):
    """Resize to `height` by `width`, whatever the aspect ratio.

    Args:
        height: The height of the result.
        width: The width of the result.
        interpolation: An OpenCV flag, or a name such as "bilinear" or "area". Masks take the nearest pixel.
    """

    def __init__(
        self,
        height: int,
        width: int,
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
        size = Size(check_count("height", height), check_count("width", width))
        self._scale = Scale(size, parse_interpolation(interpolation))

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return self._scale


class _SideResize(GeometricOp):
    def __init__(
        self,
        max_size: int | Sequence[int] = 1024,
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
        self._lengths = [check_count("max_size", length) for length in to_list(max_size) or [max_size]]
        self._interpolation = parse_interpolation(interpolation)
        self._per_sample |= len(self._lengths) > 1

    def _side(self, size: Size) -> int:
        raise NotImplementedError

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        choice = rng.integers(0, len(self._lengths))[0] if len(self._lengths) > 1 else 0
        return Scale(_times(size, self._lengths[choice] / self._side(size)), self._interpolation)


@random_op("from_ranges")
class LongestMaxSize(_SideResize):
    """Enlarge or shrink until the longer side is `max_size`, keeping the aspect ratio.

    Args:
        max_size: The length of that side, or a list of lengths to draw from.
        interpolation: An OpenCV flag or its name.
    """

    def _side(self, size: Size) -> int:
        return max(size)


@random_op("from_ranges")
class SmallestMaxSize(_SideResize):
    """Enlarge or shrink until the shorter side is `max_size`, keeping the aspect ratio.

    Args:
        max_size: The length of that side, or a list of lengths to draw from.
        interpolation: An OpenCV flag or its name.
    """

    def _side(self, size: Size) -> int:
        return min(size)


@random_op("from_ranges")
class RandomScale(GeometricOp):
    """Resize by a random factor, so that samples come out in different sizes.

    Args:
        scale_limit: The factor is 1 plus a draw from (-scale_limit, scale_limit), or from a (low, high) pair.
        interpolation: An OpenCV flag or its name.
    """

    _per_sample = True

    def __init__(
        self,
        scale_limit: Range = 0.1,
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
        self._change = parse_range("scale_limit", scale_limit, above=-1, signed=True)
        self._interpolation = parse_interpolation(interpolation)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Scale(_times(size, 1 + rng.uniform(*self._change).item()), self._interpolation)
