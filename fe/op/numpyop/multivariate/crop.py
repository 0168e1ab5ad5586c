"""Crops that keep the scale and do not look at the labels."""

from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Size,
    Window,
)
from fe.op.op import random_op

__all__ = ["CenterCrop", "Crop", "RandomCrop", "RandomCropFromBorders"]


class FixedSizeCrop(GeometricOp):
    """The base of crops to a given height and width."""

    def __init__(
        self,
        height: int,
        width: int,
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

    def _room(self, size: Size) -> Size:
        """How far the crop can slide in an image of this size."""
        room = Size(size.height - self._size.height, size.width - self._size.width)
        if min(room) < 0:
            raise DataError(
                f"{type(self).__name__} cuts out a part {self._size}, but {self.inputs[0]!r} is only {size}. "
                f"Put PadIfNeeded({self._size.height}, {self._size.width}) or a resize before it, or crop less."
            )
        return room


class CenterCrop(FixedSizeCrop):
    """Cut out the middle `height` by `width` pixels. An odd margin is wider at the bottom and on the right."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        room = self._room(size)
        return Window([room.height // 2], [room.width // 2], self._size)


@random_op("always")
class RandomCrop(FixedSizeCrop):
    """Cut out `height` by `width` pixels at a random place."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        top, left = rng.integers(0, np.add(self._room(size), 1), 2).T
        return Window(top, left, self._size)


class Crop(GeometricOp):
    """Cut out `image[y_min:y_max, x_min:x_max]`, which must lie inside the image."""

    def __init__(
        self,
        x_min: int = 0,
        y_min: int = 0,
        x_max: int = 1024,
        y_max: int = 1024,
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
        left, top = check_count("x_min", x_min, 0), check_count("y_min", y_min, 0)
        self._end = Size(check_count("y_max", y_max, top + 1), check_count("x_max", x_max, left + 1))
        self._window = Window([top], [left], Size(self._end.height - top, self._end.width - left))

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        if self._end.height > size.height or self._end.width > size.width:
            raise DataError(
                f"Crop reaches to y_max={self._end.height} and x_max={self._end.width}, but {self.inputs[0]!r} is "
                f"only {size}. Lower them, or put PadIfNeeded before it."
            )
        return self._window


@random_op("always")
class RandomCropFromBorders(GeometricOp):
    """Trim a random strip from each side, so that samples come out in different sizes.

    Args:
        crop_left: The largest share of the width to trim on the left.
        crop_right: The same on the right.
        crop_top: The largest share of the height to trim at the top.
        crop_bottom: The same at the bottom.
    """

    _per_sample = True

    def __init__(
        self,
        crop_left: float = 0.1,
        crop_right: float = 0.1,
        crop_top: float = 0.1,
        crop_bottom: float = 0.1,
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
        shares = {"crop_top": crop_top, "crop_left": crop_left, "crop_bottom": crop_bottom, "crop_right": crop_right}
        self._shares = np.array([check_number(name, share, at_least=0, at_most=1) for name, share in shares.items()])
        if max(crop_left + crop_right, crop_top + crop_bottom) > 1:
            raise ValueError(f"The shares of opposite sides must add up to 1 at most, but got {shares}.")

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        top, left, bottom, right = rng.integers(0, (self._shares * [*size, *size]).astype(int) + 1, 4)[0].tolist()
        return Window.between(left, top, size.width - right, size.height - bottom, size)
