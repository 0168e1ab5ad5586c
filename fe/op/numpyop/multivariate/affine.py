"""Random rotation, scaling, shear and translation about the image's centre."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from fe._core.errors import check_choice
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import (
    Fill,
    Range,
    is_number,
    parse_border,
    parse_interpolation,
    parse_range,
    parse_sampling,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Sampling,
    Size,
    Warp,
    shift,
)
from fe.op.op import random_op

_AxisRanges = Range | Mapping[str, Range] | None


def _matrices(size: Size, degrees: np.ndarray, linear: np.ndarray | None = None, offsets: Any = 0.0) -> np.ndarray:
    """For each sample: apply `linear`, then turn counter-clockwise, both about the centre; then shift."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1)
    # Sums of products, where `@` may round differently in batches of different sizes.
    linear = turn if linear is None else (turn[..., None] * linear[:, None]).sum(axis=2)
    centre = np.array([size.width / 2, size.height / 2])
    matrices = np.zeros((len(degrees), 3, 3))
    matrices[:, :2, :2] = linear
    matrices[:, :2, 2] = centre - (linear * centre).sum(axis=2) + offsets
    matrices[:, 2, 2] = 1
    return matrices


@random_op("from_ranges")
class Rotate(GeometricOp):
    """Rotate by a random angle, keeping the size.

    Args:
        limit: Degrees counter-clockwise are drawn from (-limit, limit), or from a (low, high) pair.
        interpolation: An OpenCV flag or its name.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has boxes, keypoints or a fill value.
        value: What a constant border holds in the image: a number, or one per channel. None is 0.
        mask_value: What it holds in masks.
    """

    def __init__(
        self,
        limit: Range = 90,
        interpolation: int | str = cv2.INTER_LINEAR,
        border_mode: int | str | None = None,
        value: Fill = None,
        mask_value: Fill = None,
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
        self._degrees = parse_range("limit", limit, signed=True)
        self._sampling = parse_sampling(
            interpolation, self._border_mode(border_mode, value, mask_value), value, mask_value
        )

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Warp(_matrices(size, rng.uniform(*self._degrees)), size, self._sampling)


@random_op("from_ranges")
class ShiftScaleRotate(GeometricOp):
    """Scale, rotate and shift at random, keeping the size. A limit n is the range (-n, n); a pair is used as it is.

    Args:
        shift_limit: The shift along each axis, as a share of the image's size.
        scale_limit: The factor is 1 plus a draw from this range.
        rotate_limit: Degrees counter-clockwise.
        interpolation: An OpenCV flag or its name.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has boxes, keypoints or a fill value.
        value: What a constant border holds in the image: a number, or one per channel.
        mask_value: What it holds in masks.
    """

    def __init__(
        self,
        shift_limit: Range = 0.0625,
        scale_limit: Range = 0.1,
        rotate_limit: Range = 45,
        interpolation: int | str = cv2.INTER_LINEAR,
        border_mode: int | str | None = None,
        value: Fill = 0,
        mask_value: Fill = 0,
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
        shifts = parse_range("shift_limit", shift_limit, signed=True)
        scales = parse_range("scale_limit", scale_limit, above=-1, signed=True)
        self._low, self._high = np.transpose(
            [shifts, shifts, scales, parse_range("rotate_limit", rotate_limit, signed=True)]
        )
        self._sampling = parse_sampling(
            interpolation, self._border_mode(border_mode, value, mask_value), value, mask_value
        )

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        draws = rng.uniform(self._low, self._high, 4)
        linear = (1 + draws[:, 2, None, None]) * np.eye(2)
        return Warp(_matrices(size, draws[:, 3], linear, draws[:, :2] * size[::-1]), size, self._sampling)


def _by_axis(name: str, value: _AxisRanges, neutral: float) -> list[Range]:
    """What `value` gives for x and for y."""
    if not isinstance(value, Mapping):
        return [neutral if value is None else value] * 2
    return [
        {check_choice(f"A key of {name}", key, "xy"): value[key] for key in value}.get(axis, neutral) for axis in "xy"
    ]


@random_op("from_ranges")
class Affine(GeometricOp):
    """Scale, shear, rotate and shift at random, in that order.

    Each of the first four arguments is None for no change, a number, or a (low, high) pair to draw from. All but
    `rotate` are drawn separately for x and y, and may be a dict with "x" and "y".

    Args:
        rotate: Degrees counter-clockwise. A number n is (-n, n).
        scale: The factor. A number n is the range between 1 and n.
        shear: Degrees, under 90 either way. A number n is (-n, n).
        translate: Ints are whole pixels, and floats are shares of the image's size. A number n is (-n, n).
        border_handling: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap".
        fill_value: What a constant border holds in the image: a number, or one per channel.
        fill_value_mask: What it holds in masks. None is 0.
        interpolation: An OpenCV flag, or a name such as "nearest_neighbor", "bilinear" or "bicubic".
        mask_interpolation: The same for masks. Any but the default blends labels, which suits soft masks only.
        fit_output: Whether to size the result so that it just holds the whole image. It excludes `translate`.
        keep_ratio: Whether x and y share one factor.
        rotate_method: A new box encloses the moved box ("largest_box") or the ellipse inside it ("ellipse").
    """

    def __init__(
        self,
        rotate: Range | None = None,
        scale: _AxisRanges = None,
        shear: _AxisRanges = None,
        translate: _AxisRanges = None,
        border_handling: int | str = "constant",
        fill_value: Fill = 0,
        fill_value_mask: Fill = None,
        interpolation: int | str = "bilinear",
        mask_interpolation: int | str = "nearest_neighbor",
        fit_output: bool = False,
        keep_ratio: bool = False,
        rotate_method: str = "largest_box",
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
        scales = [
            parse_range("scale", (1, axis) if is_number(axis) else axis, above=0)
            for axis in _by_axis("scale", scale, 1)
        ]
        shears = [parse_range("shear", axis, signed=True) for axis in _by_axis("shear", shear, 0)]
        shifts = [parse_range("translate", axis, signed=True) for axis in _by_axis("translate", translate, 0)]
        if np.abs(shears).max() >= 90:
            raise ValueError(f"shear must lie between -90 and 90 degrees, but got {shear!r}.")
        if keep_ratio and scales[0] != scales[1]:
            raise ValueError(f"keep_ratio needs the same scale for x and y, but got {scale!r}.")
        if fit_output and np.any(shifts):
            raise ValueError("fit_output keeps the whole image in view, which undoes translate. Drop one of the two.")
        self._in_pixels = np.array([all(isinstance(end, numbers.Integral) for end in axis) for axis in shifts])
        degrees = parse_range("rotate", 0 if rotate is None else rotate, signed=True)
        self._low, self._high = np.array([*scales, *shears, *shifts, degrees], float).T
        self._high[4:6] += self._in_pixels
        self._sampling = Sampling(
            parse_border(border_handling=border_handling, fill_value=fill_value, fill_value_mask=fill_value_mask),
            parse_interpolation(interpolation),
            parse_interpolation(mask_interpolation, "mask_interpolation"),
        )
        self._fit_output, self._keep_ratio = fit_output, keep_ratio
        self._boxes_are_ellipses = check_choice("rotate_method", rotate_method, ["largest_box", "ellipse"]) == "ellipse"
        self._per_sample |= bool(fit_output)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        draws = rng.uniform(self._low, self._high, 7)
        scales = draws[:, [0, 0] if self._keep_ratio else [0, 1]]
        x, y = np.tan(np.radians(draws[:, 2:4])).T
        # Shear along x and then along y, which keeps the area and so never flattens the image.
        linear = np.array([[np.ones_like(x), x], [y, 1 + x * y]]).transpose(2, 0, 1) * scales[:, None]
        offsets = np.where(self._in_pixels, np.floor(draws[:, 4:6]), draws[:, 4:6] * size[::-1])
        matrices = _matrices(size, draws[:, 6], linear, offsets)
        if self._fit_output:
            width, height = (max(1, math.ceil(side - 1e-6)) for side in np.abs(matrices[0, :2, :2]) @ size[::-1])
            matrices = shift((width - size.width) / 2, (height - size.height) / 2) @ matrices
            size = Size(height, width)
        return Warp(matrices, size, self._sampling)
