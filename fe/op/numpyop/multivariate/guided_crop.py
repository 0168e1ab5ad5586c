"""Random crops that a mask or boxes guide."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from fe._core.errors import DataError, check_count, check_number
from fe._core.keys import Keys, to_list
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._annotations import read_rows
from fe.op.numpyop.multivariate._arguments import (
    parse_interpolation,
    parse_pair,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, is_mask, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Rect,
    Scale,
    Size,
    Window,
)
from fe.op.numpyop.multivariate.crop import FixedSizeCrop
from fe.op.op import random_op


@random_op("always")
class CropNonEmptyMaskIfExists(FixedSizeCrop):
    """Cut out a random part that holds some of the mask, or any part if the mask is empty.

    Args:
        height: The height of the result.
        width: The width of the result.
        ignore_values: Labels that count as empty, besides 0.
        ignore_channels: Channels of the mask that count as empty.
    """

    def __init__(
        self,
        height: int,
        width: int,
        ignore_values: Sequence[float] | None = None,
        ignore_channels: Sequence[int] | None = None,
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
        super().__init__(height, width, **shared(locals()))
        if not (mask_in or masks_in):
            raise ValueError("CropNonEmptyMaskIfExists needs mask_in or masks_in. Without a mask, use RandomCrop.")
        self._empty = [0, *(check_number("ignore_values", value) for value in to_list(ignore_values))]
        self._ignored = [check_count("ignore_channels", channel, 0) for channel in to_list(ignore_channels)]

    def _filled(self, mask: np.ndarray) -> np.ndarray | np.bool:
        filled = np.isin(np.atleast_3d(mask), self._empty, invert=True)
        if max(self._ignored, default=0) >= filled.shape[2]:
            raise DataError(f"ignore_channels is {self._ignored}, counted from 0, but the mask is {mask.shape}.")
        filled[..., self._ignored] = False
        return filled.any(axis=2)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        room = np.array(self._room(size))
        corners = []
        for row, draws in enumerate(rng.uniform(size=3)):
            masks = [given[role][row] for role in given if is_mask(role)]
            masks.extend(given["masks"][row] if "masks" in given else ())
            pixels = np.flatnonzero(np.any([self._filled(mask) for mask in masks], axis=0))
            first, last = np.zeros(2, int), room
            if len(pixels):
                pixel = np.array(divmod(pixels[int(draws[0] * len(pixels))], size.width))
                first, last = np.maximum(pixel - self._size + 1, 0), np.minimum(pixel, room)
            corners.append(first + (draws[1:] * (last - first + 1)).astype(int))
        top, left = np.transpose(corners)
        return Window(top, left, self._size)


@random_op("always")
class BBoxSafeRandomCrop(GeometricOp):
    """Cut out a random part that holds all the boxes, so that samples come out in different sizes.

    Args:
        erosion_rate: The share of the width and of the height that the boxes span which may be lost, half on each
            side. A sample without boxes may lose that share of the image.
    """

    _per_sample = True

    def __init__(
        self,
        erosion_rate: float = 0.0,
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
        if not bbox_in:
            raise ValueError(f"{type(self).__name__} needs bbox_in, the key of the boxes to keep in view.")
        self._erosion = check_number("erosion_rate", erosion_rate, at_least=0, at_most=1)

    def _bounds(self, size: Size, rng: SampleRandom, given: Given) -> tuple[float, float, float, float]:
        end = np.array(size[::-1])
        low, high = (side.clip(0, end) for side in self._boxes.corners(given["bbox"][0], size, self._keys["bbox"]))
        seen = (high > low).all(axis=1)
        low, high = (low[seen].min(axis=0), high[seen].max(axis=0)) if seen.any() else (np.zeros(2), end)
        margin = (high - low) * self._erosion / 2
        before, after = rng.uniform(size=(2, 2))[0]
        x_min, y_min = before * np.floor(low + margin + 1)
        x_max, y_max = end - after * np.floor(end - high + margin + 1)
        return x_min, y_min, x_max, y_max

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Window.between(*self._bounds(size, rng, given), size)


@random_op("always")
class RandomSizedBBoxSafeCrop(BBoxSafeRandomCrop):
    """Cut out a random part that holds all the boxes, and resize it.

    Args:
        height: The height of the result.
        width: The width of the result.
        erosion_rate: As in `BBoxSafeRandomCrop`.
        interpolation: An OpenCV flag or its name.
    """

    def __init__(
        self,
        height: int,
        width: int,
        erosion_rate: float = 0.0,
        interpolation: int | str = cv2.INTER_LINEAR,
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        bbox_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
        bbox_out: str | None = None,
        bbox_params: Any = None,
    ) -> None:
        super().__init__(erosion_rate, **shared(locals()))
        self._size = Size(check_count("height", height), check_count("width", width))
        self._interpolation = parse_interpolation(interpolation)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Scale(self._size, self._interpolation, [Rect.between(*self._bounds(size, rng, given), size)])


@random_op("always")
class RandomCropNearBBox(GeometricOp):
    """Cut out a box whose sides have each been shifted at random, so that samples come out in different sizes.

    Args:
        cropping_bbox_in: The key of that box: x_min, y_min, x_max, y_max in pixels, whatever `bbox_params` says.
        max_part_shift: The largest shift, as a share of the box's size: one number, or (vertical, horizontal).
    """

    _per_sample = True

    def __init__(
        self,
        cropping_bbox_in: str,
        max_part_shift: float | tuple[float, float] = 0.3,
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
        if not isinstance(cropping_bbox_in, str):
            raise TypeError(f"cropping_bbox_in takes the key of a box, but got {cropping_bbox_in!r}.")
        self._keys["cropping_bbox"] = cropping_bbox_in
        self.inputs.append(cropping_bbox_in)
        shares = parse_pair("max_part_shift", max_part_shift)
        self._shares = np.array(
            [check_number("max_part_shift", share, at_least=0, at_most=1) for share in shares[::-1]]
        )

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        key, box = self._keys["cropping_bbox"], given["cropping_bbox"][0]
        rows = read_rows(np.atleast_2d(box), 4, key)
        corners = rows.reshape(-1, 2)
        if len(rows) != 1 or not (corners[0].clip(0) < np.minimum(corners[1], size[::-1])).all():
            raise DataError(
                f"{key!r} must be one box, as x_min, y_min, x_max, y_max in pixels, that overlaps the image, "
                f"which is {size}. But it is {box.tolist()}."
            )
        corners = corners + rng.uniform(-1, 1, (2, 2))[0] * self._shares * (corners[1] - corners[0])
        x_min, y_min, x_max, y_max = np.sort(corners, axis=0).ravel()
        return Window.between(x_min, y_min, x_max, y_max, size)
