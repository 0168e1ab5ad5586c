"""Flips and quarter turns, which lose no pixel."""

from fe._core.seeds import SampleRandom
from fe.op.numpyop.multivariate._base import GeometricOp, Given
from fe.op.numpyop.multivariate._geometry import (
    Geometry,
    Reflect,
    Size,
)
from fe.op.op import random_op


class HorizontalFlip(GeometricOp):
    """Swap left and right in every sample. Wrap it in `Sometimes` to flip only some."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Reflect(horizontal=True)


class VerticalFlip(GeometricOp):
    """Swap top and bottom in every sample. Wrap it in `Sometimes` to flip only some."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Reflect(vertical=True)


@random_op("always")
class Flip(GeometricOp):
    """Flip horizontally, vertically or both ways, with equal odds."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        way = rng.integers(0, 3)
        return Reflect(horizontal=way != 0, vertical=way != 1)


class Transpose(GeometricOp):
    """Swap rows and columns."""

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        return Reflect(transpose=True)


@random_op("always")
class RandomRotate90(GeometricOp):
    """Rotate by 0, 90, 180 or 270 degrees, with equal odds. Oblong images come out in two shapes."""

    _per_sample = True

    def _geometry(self, size: Size, rng: SampleRandom, given: Given) -> Geometry:
        turns = rng.integers(0, 4).item()
        return Reflect(transpose=turns in (1, 3), horizontal=turns in (2, 3), vertical=turns in (1, 2))
