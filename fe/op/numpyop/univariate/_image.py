"""What the ops on pixels share: checks, conversions between types, and the loop over a batch."""

import copy
from typing import Any, Literal

import cv2
import numpy as np

from fe._core.errors import DataError
from fe._core.seeds import SampleRandom
from fe.op.numpyop._albumentations import Portable, load_albumentations
from fe.op.numpyop.univariate._base import ColumnOp
from fe.op.op import Op

_OPENCV_TYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)
_OPENCV_CHANNELS = 128
"""The most that OpenCV 5 takes for channels, rather than for a third axis."""
_OVERSHOOT = 0.5
"""How far a float image may stray from [0, 1], as it does after cubic resizing."""


def as_images(op: Op, batch: np.ndarray, channels: tuple[int, ...] = ()) -> np.ndarray:
    """A batch of (H, W) or (H, W, C) images as (N, H, W, C), where C must be one of `channels` if any are given."""
    images = batch[..., None] if batch.ndim == 3 else batch
    if batch.dtype.kind not in "buif":
        raise DataError(f"{type(op).__name__} takes images, but got {batch.dtype} values. Read files with ReadImage.")
    if images.ndim != 4 or not images.size or (channels and images.shape[3] not in channels):
        wanted = " or ".join(f"(height, width, {count})" for count in channels or ["channels"])
        raise DataError(
            f"{type(op).__name__} takes images of shape {wanted}, but got {batch.shape[1:]}. "
            "If there is a ChannelTranspose, put it after this op."
        )
    return images


def white(op: Op, image: np.ndarray) -> int:
    """The value of full brightness in `image`. Raises if its type and values do not tell."""
    if image.dtype in (np.uint8, np.uint16):
        return 256**image.dtype.itemsize - 1
    if image.dtype.kind != "f":
        raise DataError(
            f"{type(op).__name__} takes uint8, uint16 or float images, but got {image.dtype}. "
            'Convert them first, as with ToArray(dtype="uint8").'
        )
    low, high = image.min(), image.max()
    if not (low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT):
        raise DataError(
            f"{type(op).__name__} takes float images in [0, 1], but got values from {low:.4g} to {high:.4g}. "
            "Put it before Normalize, or scale the images first with ToFloat(max_value=...) or Minmax."
        )
    return 1


def to_unit(op: Op, image: np.ndarray) -> np.ndarray:
    """A float32 copy of `image`, in [0, 1]."""
    unit = np.divide(image, white(op, image), dtype=np.float32, order="C")
    return unit.clip(0, 1, out=unit) if image.dtype.kind == "f" else unit


def from_unit(unit: np.ndarray, dtype: Any) -> np.ndarray:
    """Undo `to_unit`, clipping what lies outside [0, 1]."""
    unit = unit.clip(0, 1)
    return (unit if np.dtype(dtype).kind == "f" else np.rint(unit * np.iinfo(dtype).max)).astype(dtype, copy=False)


def recast(op: Op, image: np.ndarray, dtype: Any) -> np.ndarray:
    """The same picture in another type."""
    return image if image.dtype == dtype else from_unit(to_unit(op, image), dtype)


def full_scale(image: np.ndarray, largest: float) -> int:
    """What an op's amounts call white: 255, or 1 on a float image if the `largest` of them is no more than that."""
    return 1 if image.dtype.kind == "f" and largest <= 1 else 255


def luminance(image: np.ndarray) -> np.ndarray:
    """The (H, W, 1) brightness of an RGB or one-channel image."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if image.shape[2] == 3 else image


def by_channels(image: np.ndarray) -> list[np.ndarray]:
    """An (H, W, C) image in parts with as many channels as OpenCV takes."""
    starts = range(0, image.shape[2], _OPENCV_CHANNELS)
    return [np.ascontiguousarray(image[..., start : start + _OPENCV_CHANNELS]) for start in starts]


class ImageOp(ColumnOp):
    """Edits one (H, W, C) image at a time, and keeps its shape and type."""

    _channels: tuple[int, ...] = ()
    """The channel counts that `_edit` takes. Empty means any."""
    _takes: Literal["any", "opencv", "unit", "uint8"] = "any"
    """What `_edit` gets: the image as it is, its values in a type that OpenCV filters, float32 in [0, 1], or uint8."""

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        images = as_images(self, batch, self._channels)
        edited = np.empty(images.shape, images.dtype)
        for image, target, random in zip(images, edited, rng.generators(), strict=True):
            target[...] = self._convert_and_edit(np.ascontiguousarray(image), random).reshape(image.shape)
        return edited.reshape(batch.shape)

    def _convert_and_edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if self._takes == "unit":
            return from_unit(self._edit(to_unit(self, image), random), image.dtype)
        if self._takes == "uint8":
            return recast(self, self._edit(recast(self, image, np.uint8), random), image.dtype)
        if self._takes == "opencv" and image.shape[2] > _OPENCV_CHANNELS:  # Each part gets the same draws.
            return np.dstack([self._convert_and_edit(part, copy.deepcopy(random)) for part in by_channels(image)])
        if self._takes == "opencv" and image.dtype not in _OPENCV_TYPES:
            edited = self._edit(image.astype(np.float64), random)
            return edited if image.dtype.kind == "f" else np.rint(edited)
        return self._edit(image, random)

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        raise NotImplementedError


class StrengthOp(ImageOp):
    """An op whose strength is one random amount, where 0 changes nothing."""

    _limits: tuple[float, float]

    def set_rua_level(self, magnitude_coef: float) -> None:
        """Scale this op's limit. `RUA` calls this on its own copy."""
        self._limits = self._limits[0] * magnitude_coef, self._limits[1] * magnitude_coef

    def _amount(self, random: np.random.Generator) -> float:
        return random.uniform(*self._limits)


class WrappedOp(ImageOp):
    """Runs the albumentations transform of the same name."""

    def _wrap(self, name: str, **arguments: Any) -> None:
        self._held = Portable(getattr(load_albumentations(name), name)(**arguments, p=1.0))

    def _edit(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        given = image.copy() if image.dtype == np.uint8 else to_unit(self, image)
        self._held.transform.set_random_seed(int(random.integers(2**63)))
        edited = self._held.transform(image=given, **self._extras(given, random))["image"]
        return edited if edited.dtype == np.uint8 else from_unit(edited, image.dtype)

    def _extras(self, image: np.ndarray, random: np.random.Generator) -> dict[str, Any]:
        """What the transform needs beside the image."""
        return {}
