"""Find resized and re-encoded copies of images, by the low frequencies of their brightness."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.files import as_path

_BAND = 12
"""How many frequencies of an image are kept along each axis."""
_SMALLEST = 16
_INDEXED = 14
"""How many of a sketch's numbers the k-d tree goes by. With many more, it would visit most of its points."""
_NEIGHBOURS = 6
_DISTANCE, _RATIO = 0.12, 0.4
"""A copy lies within this distance of its original, and within this share of the distance to other images."""
_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".jp2",
    ".avif",
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

BLANK = np.zeros(_BAND**2 - 1, np.float16)
"""The sketch of an image of one colour, and of what is no image. It is a copy of nothing."""


def is_image_file(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _SUFFIXES


def sketch_file(path: str) -> np.ndarray | None:
    """The sketch of an image file, or None if it cannot be decoded."""
    from PIL import Image, ImageOps

    try:
        with as_path(path).open("rb") as file, Image.open(file) as image:
            image.draft("L", (256, 256))
            return sketch(ImageOps.exif_transpose(image))
    except Exception:  # Pillow's decoders raise errors of many kinds.
        return None


def sketch(value: Any) -> np.ndarray:
    """A unit vector that hardly changes when an image is resized or compressed. Its channels may be first or last."""
    if hasattr(value, "getbands"):  # An image of Pillow's.
        value = np.asarray(value if value.mode[0] in "IF" else value.convert("L"))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "uif":
        return BLANK
    if value.ndim == 3 and value.shape[0] <= 4 < value.shape[2]:
        value = np.moveaxis(value, 0, 2)
    if value.ndim == 3 and 0 < value.shape[2] <= 4:
        value = value[..., :3] @ _LUMA if value.shape[2] >= 3 else value[..., 0]
    if value.ndim != 2 or min(value.shape) < _SMALLEST:
        return BLANK
    order, weights = _frequencies()
    with np.errstate(all="ignore"):
        spectrum = (_cosines(value.shape[0]) @ value.astype(np.float32) @ _cosines(value.shape[1]).T).ravel()
        kept = spectrum[order] * weights
        length = np.linalg.norm(kept)
    return (kept / length).astype(np.float16) if 1e-4 * abs(spectrum[0]) < length < np.inf else BLANK


def mean_sketch(sketches: Sequence[np.ndarray | None]) -> np.ndarray:
    """One sketch for a sample of several images, in any order."""
    present = [one for one in sketches if one is not None and one is not BLANK]
    if len(present) < 2:
        return present[0] if present else BLANK
    total = np.sum(present, axis=0, dtype=np.float32)
    return np.asarray(total / (np.linalg.norm(total) or 1), np.float16)


def find_copies(originals: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each sketch in `others`, the place in `originals` of the image that it is a copy of, or -1."""
    from scipy.spatial import KDTree

    found = np.full(len(others), -1)
    places = np.array(list({row.tobytes(): at for at, row in enumerate(originals) if row.any()}.values()), np.int64)
    if not len(places):
        return found
    tree, reach = KDTree(originals[places, :_INDEXED]), _DISTANCE / _RATIO
    asked = np.flatnonzero(others.any(axis=1))
    for start in range(0, len(asked), 4096):
        some = asked[start : start + 4096]
        sketches = others[some].astype(np.float32)
        near = tree.query(sketches[:, :_INDEXED], _NEIGHBOURS, eps=2, distance_upper_bound=reach)[1]
        candidates = places[np.minimum(near, len(places) - 1)]
        distances = np.linalg.norm(originals[candidates] - sketches[:, None], axis=2)
        distances[near == len(places)] = np.inf
        # Where all images look alike, as scans of one organ do, only one that stands out is a copy.
        is_copy = distances.min(axis=1) <= np.minimum(_DISTANCE, _RATIO * np.sort(distances)[:, _NEIGHBOURS // 2])
        found[some[is_copy]] = candidates[np.arange(len(some)), distances.argmin(axis=1)][is_copy]
    return found


@functools.lru_cache(256)
def _cosines(size: int) -> np.ndarray:
    """The first rows of the discrete cosine transform. A frequency counts waves per image, whatever its size."""
    return (np.cos(np.pi * np.outer(np.arange(_BAND), np.arange(size) + 0.5) / size) / size).astype(np.float32)


@functools.cache
def _frequencies() -> tuple[np.ndarray, np.ndarray]:
    """The places in a spectrum from low to high, without the mean, and weights that keep the lowest from ruling."""
    radius = np.hypot(*np.indices((_BAND, _BAND))).ravel()
    order = np.argsort(radius, kind="stable")[1:]
    return order, np.sqrt(radius[order]).astype(np.float32)
