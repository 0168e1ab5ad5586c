"""Smooth random distortions of an image and its masks."""

import cv2
import numpy as np

from fe._core.errors import check_count, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import (
    Fill,
    Range,
    parse_range,
    parse_sampling,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Remap,
    Size,
)
from fe.op.op import random_op


@random_op("always")
class ElasticTransform(GeometricOp):
    """Displace pixels by smoothed noise, on top of a random affine map (Simard et al., 2003).

    Args:
        alpha: What the smoothed noise, drawn from (-1, 1), is multiplied by to give pixels.
        sigma: The standard deviation of the smoothing, in pixels.
        alpha_affine: How many pixels the affine map may move three points, each a third of the shorter side from the
            centre along both axes. Lower it for small images.
        interpolation: An OpenCV flag or its name.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has a fill value.
        value: What a constant border holds in the image: a number, or one per channel. None is 0.
        mask_value: What it holds in masks.
        approximate: Whether to smooth over 17 pixels only, which is faster for a large `sigma`.
        same_dxdy: Whether to use the same noise for both axes, which is faster.
    """

    _per_sample = True

    def __init__(
        self,
        alpha: float = 34.0,
        sigma: float = 4.0,
        alpha_affine: float = 50.0,
        interpolation: int | str = cv2.INTER_LINEAR,
        border_mode: int | str | None = None,
        value: Fill = None,
        mask_value: Fill = None,
        approximate: bool = False,
        same_dxdy: bool = False,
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
        self._alpha = check_number("alpha", alpha, at_least=0)
        self._alpha_affine = check_number("alpha_affine", alpha_affine, at_least=0)
        self._sigma = check_number("sigma", sigma, above=0)
        self._kernel = (17, 17) if approximate else (0, 0)
        self._field_count = 1 if same_dxdy else 2
        self._sampling = parse_sampling(
            interpolation, self._border_mode(border_mode, value, mask_value), value, mask_value
        )

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        generator = rng.generators()[0]
        moves = generator.uniform(-self._alpha_affine, self._alpha_affine, (3, 2))
        reach = min(size) / 3
        anchors = np.array([[reach, reach, 1], [reach, -reach, 1], [-reach, -reach, 1]])
        drift = np.linalg.solve(anchors, moves).T.tolist()
        noise = generator.random((self._field_count, *size), np.float32) * 2 - 1
        fields = [self._alpha * cv2.GaussianBlur(field, self._kernel, self._sigma) for field in noise]
        y, x = np.indices(size, np.float32, sparse=True)
        across, down = x - (size.width - 1) / 2, y - (size.height - 1) / 2
        dx, dy = (a * across + b * down + c for a, b, c in drift)
        return Remap(x + dx + fields[0], y + dy + fields[-1], self._sampling)


@random_op("always")
class GridDistortion(GeometricOp):
    """Cut the image into bands along each axis, and squeeze or stretch each band at random.

    Args:
        num_steps: The number of bands along each axis.
        distort_limit: A band shows 1 + d times its own extent, with d from (-distort_limit, distort_limit) or a pair.
        interpolation: An OpenCV flag or its name.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has a fill value.
        value: What a constant border holds in the image: a number, or one per channel. None is 0.
        mask_value: What it holds in masks.
    """

    _per_sample = True

    def __init__(
        self,
        num_steps: int = 5,
        distort_limit: Range = 0.3,
        interpolation: int | str = cv2.INTER_LINEAR,
        border_mode: int | str | None = None,
        value: Fill = None,
        mask_value: Fill = None,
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
        self._steps = check_count("num_steps", num_steps)
        self._change = parse_range("distort_limit", distort_limit, signed=True)
        check_number("The low end of distort_limit", self._change[0], at_least=-1)
        self._sampling = parse_sampling(
            interpolation, self._border_mode(border_mode, value, mask_value), value, mask_value
        )

    def _sources(self, length: int, changes: np.ndarray) -> np.ndarray:
        ends = np.cumsum([0, *(1 + changes)]) * length / self._steps
        return np.interp(np.arange(length) + 0.5, np.linspace(0, length, self._steps + 1), ends) - 0.5

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        y, x = map(self._sources, size, rng.uniform(*self._change, (2, self._steps))[0])
        return Remap(x[None], y[:, None], self._sampling)


@random_op("from_ranges")
class OpticalDistortion(GeometricOp):
    """Bend the image as a lens does. A limit n is the range (-n, n); a pair is used as it is.

    Args:
        distort_limit: The radial coefficient k. A pixel at distance r from the lens's centre, in units of the image's
            size, shows the point at r (1 + k r^2 + k r^4). Positive gives a barrel and negative a pincushion.
        shift_limit: How far the lens's centre is from the image's, as a share of the image's size.
        interpolation: An OpenCV flag or its name.
        border_mode: An OpenCV flag, or "constant", "edge", "reflect", "symmetric" or "wrap". None is "reflect", or
            "constant" if the op has a fill value.
        value: What a constant border holds in the image: a number, or one per channel. None is 0.
        mask_value: What it holds in masks.
    """

    _per_sample = True

    def __init__(
        self,
        distort_limit: Range = 0.05,
        shift_limit: Range = 0.05,
        interpolation: int | str = cv2.INTER_LINEAR,
        border_mode: int | str | None = None,
        value: Fill = None,
        mask_value: Fill = None,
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
        self._bend = parse_range("distort_limit", distort_limit, signed=True)
        self._shift = parse_range("shift_limit", shift_limit, signed=True)
        self._sampling = parse_sampling(
            interpolation, self._border_mode(border_mode, value, mask_value), value, mask_value
        )

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        k = rng.uniform(*self._bend).item()
        centre_y, centre_x = ((0.5 + rng.uniform(*self._shift, 2)[0]) * size - 0.5).tolist()
        y, x = np.indices(size, np.float32, sparse=True)
        across, down = x - centre_x, y - centre_y
        squared = (across / size.width) ** 2 + (down / size.height) ** 2
        gain = k * squared * (1 + squared)
        return Remap(x + across * gain, y + down * gain, self._sampling)
