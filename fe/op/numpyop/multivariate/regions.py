"""Ops that rearrange or erase whole regions of an image and its masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from fe._core.errors import DataError, check_choice, check_count
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._arguments import (
    Fill,
    is_number,
    parse_fill,
    parse_pair,
    parse_range,
)
from fe.op.numpyop.multivariate._base import GeometricOp, Given, shared
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Rect,
    Size,
)
from fe.op.numpyop.multivariate._pixels import fill_for
from fe.op.op import random_op


@dataclass
class _Swap(Geometry):
    """Fill each first block of a pair from the second."""

    pairs: Sequence[tuple[Rect, Rect]]

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        result = np.empty_like(batch)
        for target, source in self.pairs:
            target.of(result)[:] = source.of(batch)
        return result


@random_op("always")
class RandomGridShuffle(GeometricOp):
    """Cut the image into tiles and shuffle them. Where the grid does not divide it, tiles swap with their own size.

    Args:
        grid: The number of rows and of columns of tiles.
    """

    _per_sample = True

    def __init__(
        self,
        grid: tuple[int, int] = (3, 3),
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
        self._grid = Size(*(check_count("grid", count) for count in parse_pair("grid", grid)))

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        if self._grid.height > size.height or self._grid.width > size.width:
            raise DataError(f"grid={tuple(self._grid)} is too fine for {self.inputs[0]!r}, which is {size}.")
        generator = rng.generators()[0]
        rows, columns = (_bands(length, count, generator) for length, count in zip(size, self._grid, strict=True))
        tiles = [Rect(top, left, height, width) for top, height in rows for left, width in columns]
        shuffled = [tiles[at] for at in generator.permutation(len(tiles))]
        targets, sources = (sorted(order, key=lambda tile: (tile.height, tile.width)) for order in (tiles, shuffled))
        return _Swap(list(zip(targets, sources, strict=True)))


def _bands(length: int, count: int, generator: np.random.Generator) -> list[tuple[int, int]]:
    """The start and extent of bands that cover `length`. The spare pixels go to random ones, so all tiles can move."""
    extents = length // count + (generator.permutation(count) < length % count)
    return list(zip((np.cumsum(extents) - extents).tolist(), extents.tolist(), strict=True))


@dataclass
class _Erase(Geometry):
    """Fill the pixels at `where`. Without an `image_fill`, paint the image there from its surroundings."""

    where: np.ndarray
    image_fill: np.ndarray | None
    mask_fill: np.ndarray

    def move(self, batch: np.ndarray, is_mask: bool) -> np.ndarray:
        fill = self.mask_fill if is_mask else self.image_fill
        if fill is not None:
            return np.where(self.where[..., None], fill_for(batch, fill), batch)
        if batch.dtype != np.uint8 or batch.shape[3] not in (1, 3):
            raise DataError(
                f"image_fill_value='inpaint' needs a uint8 image with 1 or 3 channels, but got {batch.dtype} with "
                f"{batch.shape[3]}. Put MaskDropout before the op that normalizes, or fill with a number."
            )
        return cv2.inpaint(batch[0], self.where.view(np.uint8), 3, cv2.INPAINT_NS).reshape(batch.shape)


def _number_objects(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Number from 1 the patches of touching pixels that share a channel and a label other than 0, and count them."""
    objects, total = np.zeros(mask.shape[:2], np.int32), 0
    for channel in np.moveaxis(np.atleast_3d(mask), 2, 0):
        for label in np.unique(channel[channel != 0]):
            patches = (channel == label) & (objects == 0)
            count, numbered = cv2.connectedComponents(patches.view(np.uint8))
            objects[patches] = total + numbered[patches]
            total += count - 1
    return objects, total


@random_op("always")
class MaskDropout(GeometricOp):
    """Erase random objects from the image and its masks. An object is a patch of one label, not 0, in `mask_in`.

    Args:
        max_objects: How many to erase: from 1 to this number, or within a (low, high) pair, both ends included.
        image_fill_value: A number, one per channel, or "inpaint" to paint a uint8 image from the surroundings.
        mask_fill_value: What takes their place in masks.
    """

    _per_sample = True

    def __init__(
        self,
        max_objects: int | tuple[int, int] = 1,
        image_fill_value: Fill | str = 0,
        mask_fill_value: Fill = 0,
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
        if not mask_in:
            raise ValueError("MaskDropout needs mask_in, the key of the mask in which it finds objects.")
        counts = (1, check_count("max_objects", max_objects)) if is_number(max_objects) else max_objects
        self._counts = [check_count("max_objects", end, 0) for end in parse_range("max_objects", counts)]
        inpaint = isinstance(image_fill_value, str) and check_choice("image_fill_value", image_fill_value, ["inpaint"])
        self._image_fill = None if inpaint else parse_fill("image_fill_value", image_fill_value)
        self._mask_fill = parse_fill("mask_fill_value", mask_fill_value)

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        objects, total = _number_objects(given["mask"][0])
        generator = rng.generators()[0]
        count = generator.integers(self._counts[0], self._counts[1], endpoint=True)
        return _Erase(np.isin(objects, 1 + generator.permutation(total)[:count]), self._image_fill, self._mask_fill)
