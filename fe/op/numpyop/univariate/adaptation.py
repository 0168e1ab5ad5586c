"""Ops that give an image the look of a randomly chosen reference image. All need the albumentations extra."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_choice
from fe._core.keys import Keys, to_list
from fe.op.numpyop.univariate._base import (
    Limits,
    check_limits,
)
from fe.op.numpyop.univariate._image import (
    WrappedOp,
    recast,
)
from fe.op.op import random_op


def _as_given(reference: Any) -> Any:
    return reference


class _Adaptation(WrappedOp):
    def _refer_to(self, reference_images: Iterable[Any], read_fn: Callable[[Any], Any]) -> None:
        stacked = isinstance(reference_images, np.ndarray)
        self._references = list(reference_images) if stacked else to_list(reference_images)
        if not self._references:
            raise ValueError("reference_images is empty. Pass images, or whatever read_fn turns into images.")
        self._read = read_fn

    def _extras(self, image: np.ndarray, random: np.random.Generator) -> dict[str, Any]:
        reference = np.asarray(self._read(self._references[random.integers(len(self._references))]))
        if (
            reference.dtype.kind not in "buif"
            or reference.ndim < 2
            or np.atleast_3d(reference).shape[2:] != image.shape[2:]
        ):
            raise DataError(
                f"{type(self).__name__} needs reference images of shape (height, width, {image.shape[2]}), but got "
                f"{reference.dtype} of shape {reference.shape}. Pass a list of images, or paths and a read_fn."
            )
        reference = recast(self, np.atleast_3d(reference), image.dtype).copy()
        return {self._held.transform.metadata_key: [reference]}


@random_op("always")
class FDA(_Adaptation):
    """Fourier domain adaptation: take a reference's amplitudes at low frequencies. Needs the albumentations extra.

    Args:
        reference_images: Images, or whatever `read_fn` takes.
        beta_limit: The `(low, high)` range of the share of frequencies, up to 0.5. One number is the range from 0.
        read_fn: A function that always gives the same image for an item of `reference_images`.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        reference_images: Iterable[Any],
        mode: Keys = None,
        ds_id: Keys = None,
        beta_limit: Limits = 0.1,
        read_fn: Callable[[Any], Any] = _as_given,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._refer_to(reference_images, read_fn)
        self._wrap("FDA", beta_limit=check_limits("beta_limit", beta_limit, 0, 0.5, start=0))


@random_op("always")
class HistogramMatching(_Adaptation):
    """Give each channel the histogram of a reference's. Needs the albumentations extra.

    Args:
        reference_images: Images, or whatever `read_fn` takes.
        blend_ratio: The `(low, high)` range of the matched image's share in the result.
        read_fn: A function that always gives the same image for an item of `reference_images`.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        reference_images: Iterable[Any],
        mode: Keys = None,
        ds_id: Keys = None,
        blend_ratio: Limits = (0.5, 1.0),
        read_fn: Callable[[Any], Any] = _as_given,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._refer_to(reference_images, read_fn)
        self._wrap("HistogramMatching", blend_ratio=check_limits("blend_ratio", blend_ratio, 0, 1))


@random_op("always")
class PixelDistributionAdaptation(_Adaptation):
    """Map the image's colors linearly onto the spread of a reference's. Needs the albumentations extra.

    Args:
        reference_images: Images, or whatever `read_fn` takes.
        blend_ratio: The `(low, high)` range of the mapped image's share in the result.
        read_fn: A function that always gives the same image for an item of `reference_images`.
        transform_type: What to match: principal axes ("pca"), mean and deviation ("standard") or range ("minmax").
    """

    _takes = "uint8"  # For a float image, albumentations 2.0.8 returns values on a scale of 255.

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        reference_images: Iterable[Any],
        mode: Keys = None,
        ds_id: Keys = None,
        blend_ratio: Limits = (0.25, 1.0),
        read_fn: Callable[[Any], Any] = _as_given,
        transform_type: str = "pca",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._refer_to(reference_images, read_fn)
        self._wrap(
            "PixelDistributionAdaptation",
            blend_ratio=check_limits("blend_ratio", blend_ratio, 0, 1),
            transform_type=check_choice("transform_type", transform_type, ["pca", "standard", "minmax"]),
        )
