"""Ops that add margins."""

import numbers
from collections.abc import Sequence
from typing import Any

from fe._core.errors import check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import (
    Fill,
    parse_border,
    parse_interpolation,
    parse_range,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Chain,
    Geometry,
    Pad,
    Scale,
    Size,
    Window,
)
from fe.op.op import random_op


class PadIfNeeded(GeometricOp):
    """Pad evenly up to a least size. An odd margin is wider at the bottom and on the right.

    Args:
        min_height: The least height of the result.
        min_width: The least width of the result.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has boxes, keypoints or a fill value.
        value: What a constant border holds in the image: a number, or one per channel. None is 0.
        mask_value: What it holds in masks.
    """

    def __init__(
        self,
        min_height: int = 1024,
        min_width: int = 1024,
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
        self._least = Size(check_count("min_height", min_height, 0), check_count("min_width", min_width, 0))
        border_mode = self._border_mode(border_mode, value, mask_value)
        self._border = parse_border(border_mode=border_mode, value=value, mask_value=mask_value)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        rows, columns = max(self._least.height - size.height, 0), max(self._least.width - size.width, 0)
        return Pad(rows // 2, columns - columns // 2, rows - rows // 2, columns // 2, self._border)


@random_op("from_ranges")
class CropAndPad(GeometricOp):
    """Pad each side by a positive amount, or crop it by a negative one. At least one pixel remains.

    An amount is a number, a (low, high) tuple to draw from, or a list to pick from. Give one amount, which is drawn
    anew for each side, or four: top, right, bottom, left.

    Args:
        px: The amounts in pixels.
        percent: Instead of `px`, the amounts as shares of the height and the width: 0.1 is 10%.
        pad_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap".
        pad_cval: What a constant border holds in the image: a number, or one per channel.
        pad_cval_mask: What it holds in masks. None is 0.
        keep_size: Whether to resize the result to the size of the input.
        interpolation: An OpenCV flag or its name, for that resize.
    """

    _per_sample = True

    def __init__(
        self,
        px: int | Sequence[Any] | None = None,
        percent: float | Sequence[Any] | None = None,
        pad_mode: int | str = "constant",
        pad_cval: Fill = 0,
        pad_cval_mask: Fill = None,
        keep_size: bool = True,
        interpolation: int | str = "bilinear",
        mode: Keys = None,
        ds_id: Keys = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: Keys = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: Keys = None,
    ) -> None:
        super().__init__(**shared(locals()))
        if (px is None) == (percent is None):
            raise ValueError("CropAndPad needs either px or percent, and not both.")
        self._in_pixels = px is not None
        amounts = px if self._in_pixels else percent
        sides = amounts if isinstance(amounts, tuple | list) and len(amounts) == 4 else [amounts] * 4
        self._sides = [self._parse(side) for side in sides]
        self._border = parse_border(pad_mode=pad_mode, pad_cval=pad_cval, pad_cval_mask=pad_cval_mask)
        self._keep_size = keep_size
        self._interpolation = parse_interpolation(interpolation)

    def _parse(self, amount: Any) -> Sequence[float]:
        """A list to pick from, or a tuple of the ends of a range."""
        name = "px" if self._in_pixels else "percent"
        values = amount if isinstance(amount, list) and amount else parse_range(name, amount)
        for value in values:
            if not self._in_pixels:
                check_number(name, value, at_least=-1)
            elif not isinstance(value, numbers.Integral):
                raise TypeError(f"px takes whole numbers, but got {value!r}. For shares of the size, use percent.")
        return values

    def _pixels(self, side: Sequence[float], draw: float, length: int) -> int:
        if isinstance(side, list):
            amount = side[int(draw * len(side))]
        elif self._in_pixels:
            amount = side[0] + int(draw * (side[1] - side[0] + 1))
        else:
            amount = side[0] + draw * (side[1] - side[0])
        return round(amount if self._in_pixels else amount * length)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        top, right, bottom, left = map(self._pixels, self._sides, rng.uniform(size=4)[0].tolist(), [*size, *size])
        steps = [
            Window.between(-left, -top, size.width + right, size.height + bottom, size),
            Pad(max(top, 0), max(right, 0), max(bottom, 0), max(left, 0), self._border),
        ]
        return Chain([*steps, Scale(size, self._interpolation)] if self._keep_size else steps)
