"""Reading an image at a half, a quarter or an eighth of its size, with its masks, boxes and keypoints kept in place."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from fe._core.errors import DataError
from fe._core.keys import Keys, parse_keys
from fe.op.numpyop.multivariate._annotations import BoxFormat, KeypointFormat, parse_format
from fe.op.numpyop.multivariate._geometry import Size, shift, stretch


class Reduction(NamedTuple):
    """Each new pixel stands for a square of `factor` pixels a side.

    Attributes:
        full: The size of the upright image.
        top: How far the first row of squares reaches beyond the image, as it does where a JPEG was turned.
        left: Likewise, the first column.
    """

    full: Size
    factor: int
    top: int = 0
    left: int = 0

    @property
    def size(self) -> Size:
        return Size(*(-(-side // self.factor) for side in self.full))

    def turned(self, swap: bool, down: int, across: int) -> "Reduction":
        """After rows and columns are swapped, and then each run in these directions."""
        full = Size(*self.full[:: -1 if swap else 1])
        return Reduction(
            full, self.factor, -full.height % self.factor * (down < 0), -full.width % self.factor * (across < 0)
        )

    def matrix(self) -> np.ndarray:
        return stretch(1 / self.factor, 1 / self.factor) @ shift(self.left, self.top)

    def of_image(self, pixels: np.ndarray) -> np.ndarray:
        """The mean of each square of (H, W, C) pixels."""
        if self.factor == 1:
            return pixels
        bottom, right = (new * self.factor - old for new, old in zip(self.size, self.full, strict=True))
        padded = np.pad(pixels, ((self.top, bottom - self.top), (self.left, right - self.left), (0, 0)), "edge")
        return np.atleast_3d(cv2.resize(padded, self.size[::-1], interpolation=cv2.INTER_AREA))

    def of_mask(self, mask: np.ndarray) -> np.ndarray:
        """The label in the middle of each square."""
        rows, columns = (
            (np.arange(new) * self.factor + self.factor // 2 - beyond).clip(0, old - 1)
            for new, old, beyond in zip(self.size, self.full, (self.top, self.left), strict=True)
        )
        return mask[np.ix_(rows, columns)]


class Annotations:
    """The keys that go with an image. The arguments are those of a geometric op."""

    def __init__(
        self,
        mask_in: str | None,
        masks_in: Keys,
        bbox_in: str | None,
        keypoints_in: str | None,
        bbox_params: Any,
        keypoint_params: Any,
    ) -> None:
        if bool(bbox_in) != (bbox_params is not None):
            raise ValueError(
                "ReadImage takes bbox_in with the boxes' format: bbox_params='coco', 'pascal_voc' or 'yolo'."
            )
        if keypoint_params is not None and not keypoints_in:
            raise ValueError("ReadImage takes keypoint_params only with keypoints_in.")
        given = {"mask_in": mask_in, "masks_in": masks_in, "bbox_in": bbox_in, "keypoints_in": keypoints_in}
        self._roles = [(name, key) for name, keys in given.items() for key in parse_keys(keys, name)]
        self.keys = [key for _, key in self._roles]
        self._stacks_masks = isinstance(masks_in, str)
        self._formats: dict[str, BoxFormat | KeypointFormat] = {}
        if bbox_in:
            self._formats["bbox_in"] = parse_format(BoxFormat, "bbox_params", bbox_params)
        if keypoints_in:
            self._formats["keypoints_in"] = parse_format(KeypointFormat, "keypoint_params", keypoint_params or "xy")

    def arguments_for(self, keys: Collection[str]) -> dict[str, Any]:
        """The arguments to change for only these `keys`. None leaves one out."""
        changes: dict[str, Any] = {name: None for name, key in self._roles if key not in keys}
        if "masks_in" in changes and not self._stacks_masks:
            changes["masks_in"] = [key for name, key in self._roles if name == "masks_in" and key in keys] or None
        for name, params in (("bbox_in", "bbox_params"), ("keypoints_in", "keypoint_params")):
            if name in changes:
                changes[params] = None
        return changes

    def reduced(self, values: Sequence[Any], reduction: Reduction) -> list[np.ndarray]:
        """One sample's value of each key, at the image's new size."""
        results = []
        for (name, key), value in zip(self._roles, values, strict=True):
            if name in self._formats:
                sizes = reduction.full, reduction.size
                results.append(self._formats[name].move(_rows(value), key, reduction.matrix(), *sizes))
            elif name == "masks_in" and self._stacks_masks:
                masks = [_mask(mask, key, reduction) for mask in value]
                results.append(np.array(masks) if masks else np.empty((0, *reduction.size), np.asarray(value).dtype))
            else:
                results.append(_mask(value, key, reduction))
        return results


def _rows(value: Any) -> np.ndarray:
    rows = np.asarray(value)
    return np.array(value, object) if rows.dtype.kind in "US" else rows  # Labels may be text.


def _mask(value: Any, key: str, reduction: Reduction) -> np.ndarray:
    mask = np.asarray(value)
    if mask.dtype.kind not in "biuf" or mask.shape[:2] != reduction.full:
        fix = ' Read it first, with a ReadImage that has color_flag="unchanged".' * (mask.dtype.kind not in "biuf")
        raise DataError(
            f"ReadImage reduces {key!r} with an image that is {reduction.full} when upright, but that mask is "
            f"{mask.dtype} of shape {mask.shape}.{fix}"
        )
    return reduction.of_mask(mask)
