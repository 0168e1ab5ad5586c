"""The ways in which an op can move a batch. Each moves pixels, and gives the matrix that moves points alike.

Coordinates run along pixel edges: an image covers [0, width] by [0, height]. Batches are (N, H, W, C).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fe._core.errors import DataError
from fe.op.numpyop.multivariate._pixels import NEAREST, extend, fill_for, mirror, resample, whole_pixels


class Size(NamedTuple):
    """The extent of an image."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height} high and {self.width} wide"


class Rect(NamedTuple):
    """A block of whole pixels."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def between(cls, x_min: float, y_min: float, x_max: float, y_max: float, size: Size) -> "Rect":
        """The pixels of an image that a box touches, or else the one nearest to the box."""
        top, left = min(max(int(y_min), 0), size.height - 1), min(max(int(x_min), 0), size.width - 1)
        bottom, right = min(math.ceil(y_max), size.height), min(math.ceil(x_max), size.width)
        return cls(top, left, max(bottom - top, 1), max(right - left, 1))

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """This block of an image or a batch, as a view."""
        return pixels[..., self.top : self.top + self.height, self.left : self.left + self.width, :]


class Border(NamedTuple):
    """What lies beyond the edge of an image and of its masks."""

    mode: int
    image_fill: np.ndarray
    mask_fill: np.ndarray

    def fill(self, is_mask: bool) -> np.ndarray | None:
        """The constant beyond the edge, if the mode has one."""
        if self.mode != cv2.BORDER_CONSTANT:
            return None
        return self.mask_fill if is_mask else self.image_fill


def shift(x: float, y: float) -> np.ndarray:
    """The 3x3 matrix of a translation."""
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def stretch(x: float, y: float) -> np.ndarray:
    """The 3x3 matrix of a scaling about the origin."""
    return np.diag([x, y, 1.0])


class Geometry:
    """What an op does to each sample of a batch."""

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        """The moved images or masks."""
        raise NotImplementedError

    def matrix(self, size: Size) -> np.ndarray:
        """The 3x3 matrix that moves the points of a batch of one, whose image had this size."""
        raise NotImplementedError


@dataclass
class Window(Geometry):
    """Cut out one size, at the same corner or at one per sample."""

    top: np.ndarray | Sequence[int]
    left: np.ndarray | Sequence[int]
    size: Size

    @classmethod
    def between(cls, x_min: float, y_min: float, x_max: float, y_max: float, size: Size) -> "Window":
        """`Rect.between` of every sample."""
        top, left, height, width = Rect.between(x_min, y_min, x_max, y_max, size)
        return cls([top], [left], Size(height, width))

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        if len(self.top) == 1:
            return Rect(self.top[0], self.left[0], *self.size).of(batch)
        count, height, _, channels = batch.shape
        rows = batch.reshape(count, height, -1)
        windows = sliding_window_view(rows, (self.size.height, self.size.width * channels), axis=(1, 2))  # type: ignore[call-overload]
        return windows[np.arange(count), self.top, np.multiply(self.left, channels)].reshape(count, *self.size, -1)

    def matrix(self, size: Size) -> np.ndarray:
        return shift(-self.left[0], -self.top[0])


@dataclass
class Pad(Geometry):
    """Add the same margins to every sample."""

    top: int
    right: int
    bottom: int
    left: int
    border: Border

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        top, right, bottom, left = self.top, self.right, self.bottom, self.left
        if not (top or right or bottom or left):
            return batch
        fill = self.border.fill(is_mask)
        if fill is None:
            return extend(batch, top, bottom, left, right, self.border.mode)
        count, height, width, channels = batch.shape
        padded = np.empty((count, top + height + bottom, left + width + right, channels), batch.dtype)
        padded[:] = np.tile(fill_for(batch, fill), (padded.shape[2], 1))
        Rect(top, left, height, width).of(padded)[:] = batch
        return padded

    def matrix(self, size: Size) -> np.ndarray:
        return shift(self.left, self.top)


def _where(chosen: bool | np.ndarray, change: Callable[[np.ndarray], np.ndarray], batch: np.ndarray) -> np.ndarray:
    """`batch` with `change` made to all of its samples, to none, or to those chosen."""
    if not isinstance(chosen, bool) and chosen.any() != chosen.all():
        batch = batch.copy()
        batch[chosen] = change(batch[chosen])
        return batch
    return change(batch) if chosen is True or np.any(chosen) else batch


@dataclass
class Reflect(Geometry):
    """Swap the axes, then left and right, then top and bottom. Each flip is for all samples, or has a flag for each."""

    transpose: bool = False
    horizontal: bool | np.ndarray = False
    vertical: bool | np.ndarray = False

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        if self.transpose:
            batch = whole_pixels(batch).swapaxes(1, 2).copy().view(batch.dtype)
        batch = _where(self.horizontal, mirror, batch)
        return _where(self.vertical, lambda images: images[:, ::-1].copy(), batch)

    def matrix(self, size: Size) -> np.ndarray:
        height, width = size[::-1] if self.transpose else size
        matrix = np.eye(3)[[1, 0, 2]] if self.transpose else np.eye(3)
        if self.horizontal:
            matrix = shift(width, 0) @ stretch(-1, 1) @ matrix
        if self.vertical:
            matrix = shift(0, height) @ stretch(1, -1) @ matrix
        return matrix


def _stack(images: list[np.ndarray]) -> np.ndarray:
    return images[0][None] if len(images) == 1 else np.array(images)


@dataclass
class Scale(Geometry):
    """Resize each sample, or a block of each, to one size."""

    size: Size
    interpolation: int
    rects: Sequence[Rect] = ()

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        if not self.rects and batch.shape[1:3] == self.size:
            return batch
        # INTER_NEAREST samples at pixel corners and every other flag at pixel centres. Masks follow the image.
        flag = cv2.INTER_NEAREST_EXACT if is_mask and self.interpolation not in NEAREST else self.interpolation
        target = self.size[::-1]

        def resize(image: np.ndarray, fill: list[float]) -> np.ndarray:
            return cv2.resize(image, target, interpolation=flag)

        images = map(Rect.of, self.rects, batch) if self.rects else batch
        return _stack([resample(image, resize, flag in NEAREST) for image in images])

    def matrix(self, size: Size) -> np.ndarray:
        top, left, height, width = self.rects[0] if self.rects else (0, 0, *size)
        return stretch(self.size.width / width, self.size.height / height) @ shift(-left, -top)


_WARP_FLAGS = {
    cv2.INTER_AREA: cv2.INTER_LINEAR,
    cv2.INTER_LINEAR_EXACT: cv2.INTER_LINEAR,
    cv2.INTER_NEAREST_EXACT: cv2.INTER_NEAREST,
}


class Sampling(NamedTuple):
    """How a warp reads between pixels and beyond the edge."""

    border: Border
    interpolation: int
    mask_interpolation: int = cv2.INTER_NEAREST

    def run(self, warp: Callable[..., np.ndarray], image: np.ndarray, is_mask: bool, *where: object) -> np.ndarray:
        """Call `cv2.warpAffine` or `cv2.remap`, whose two arguments after the image are `where`."""
        flag = self.mask_interpolation if is_mask else self.interpolation
        flag = _WARP_FLAGS.get(flag, flag)
        call = partial(warp, borderMode=self.border.mode, **{"interpolation" if warp is cv2.remap else "flags": flag})
        fill = self.border.fill(is_mask)
        try:
            return resample(image, lambda part, value: call(part, *where, borderValue=value), flag in NEAREST, fill)
        except cv2.error as error:
            if "SHRT_MAX" not in str(error):
                raise
            raise DataError(
                f"OpenCV warps only images whose sides are under 32,767 pixels, before and after, and this one has the "
                f"shape {image.shape}. Put a crop or a resize before this op."
            ) from None


@dataclass
class Warp(Geometry):
    """Move each sample by its own 3x3 affine matrix."""

    matrices: np.ndarray
    size: Size
    sampling: Sampling

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        by_centres = shift(-0.5, -0.5) @ self.matrices @ shift(0.5, 0.5)
        return _stack(
            [
                self.sampling.run(cv2.warpAffine, image, is_mask, matrix[:2], self.size[::-1])
                for image, matrix in zip(batch, by_centres, strict=True)
            ]
        )

    def matrix(self, size: Size) -> np.ndarray:
        return self.matrices[0]


@dataclass
class Remap(Geometry):
    """Fill each pixel of a batch of one from the column `x` and the row `y`. Points cannot follow."""

    x: np.ndarray
    y: np.ndarray
    sampling: Sampling

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        maps = [np.ascontiguousarray(axis, np.float32) for axis in np.broadcast_arrays(self.x, self.y)]
        return self.sampling.run(cv2.remap, batch[0], is_mask, *maps)[None]


@dataclass
class Chain(Geometry):
    """One geometry after another. Points cannot follow."""

    steps: Sequence[Geometry]

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        for step in self.steps:
            batch = step.move(batch, is_mask)
        return batch
