"""`cv2.resize` in ONNX, with OpenCV's own sampling places, fixed-point weights and rounding.

ONNX's Resize has other arithmetic, and gives many pixels of a uint8 image another value.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from fe._inference.onnx.graph import Unconvertible, Value

_ONE = 2048
"""A weight of 1 in OpenCV's fixed point."""

Taps = list[tuple[Value, Value]]
"""For each term of a weighted sum: the old place that each new one reads, and its weight."""


class _Axis(NamedTuple):
    """The rows (axis 1) or columns (axis 2) of a batch, with their old and new number."""

    axis: int
    old: Value
    new: Value

    def places(self) -> Value:
        return self.new.arange().astype(np.float64)

    def zoom(self) -> Value:
        return self.new.astype(np.float64) / self.old.astype(np.float64)

    def step(self) -> Value:
        """The old pixels in a new one, rounded twice as OpenCV does."""
        return 2 / (self.zoom() * 2)  # ONNX Runtime would turn `x * (1 / zoom)` into `x / zoom`.

    def centres(self) -> Value:
        return (self.places() + 0.5) * self.step() - 0.5

    def inside(self, places: Value) -> Value:
        return places.clip(0, self.old.astype(places.dtype) - 1).astype(np.int64)

    def spread(self, weights: Value) -> Value:
        """`weights` with the axes that make them broadcast over a batch."""
        return weights.along("Unsqueeze", [-1, -2][: 3 - self.axis])


def resize(images: Value, height: Value, width: Value, flag: int) -> Value:
    """An (N, H, W, C) batch in a new size."""
    rows, columns = _Axis(1, images.size(1), height), _Axis(2, images.size(2), width)
    if flag in _NEAREST:
        return images.take(rows.inside(_NEAREST[flag](rows)), 1).take(columns.inside(_NEAREST[flag](columns)), 2)
    methods = _ON_FLOATS if images.dtype in (np.float32, np.float64) else _ON_BYTES if images.dtype == np.uint8 else {}
    if flag not in methods:
        raise Unconvertible(
            f"OpenCV's arithmetic for this interpolation of {images.dtype} images cannot be matched. On uint8, use "
            '"bilinear", "area" or "nearest". On float32, as ToFloat before it gives, "bicubic" works too'
        )
    return methods[flag](images, rows, columns)


def _nearest(axis: _Axis) -> Value:
    return (axis.places() * axis.step()).op("Floor")


def _nearest_exact(axis: _Axis) -> Value:
    """OpenCV adds step to step, whose rounding decides where a centre falls on an edge."""
    step = axis.old.astype(np.float64) / axis.new.astype(np.float64)
    return ((axis.places() + 0.5).op("Min", 1) * step).along("CumSum", 0).op("Floor")


def _split(centres: Value) -> tuple[Value, Value]:
    """The pixel before each place, and how far the place is on the way to the next."""
    first = centres.op("Floor")
    return first, centres - first


def _pair(axis: _Axis, first: Value, share: Value) -> Taps:
    """The two taps of linear interpolation. Beyond the first and last column, though not row, one has all weight."""
    if axis.axis == 2:
        share = share * ((first >= 0) & (first < axis.old.astype(first.dtype) - 1)).astype(share.dtype)
    return [(axis.inside(first), 1 - share), (axis.inside(first + 1), share)]


def _terms(images: Value, axis: _Axis, taps: Taps, dtype: type | np.dtype) -> list[Value]:
    return [images.take(at, axis.axis).astype(dtype) * axis.spread(weight.astype(dtype)) for at, weight in taps]


def _sum(terms: Sequence[Value]) -> Value:
    return sum(terms[1:], terms[0])


def _weighed(images: Value, rows: _Axis, columns: _Axis, taps: Callable[[_Axis], Taps]) -> Value:
    """Interpolate columns and then rows. For uint8, OpenCV drops low bits at each step."""
    if images.dtype != np.uint8:
        across = _sum(_terms(images, columns, taps(columns), images.dtype))
        return _sum(_terms(across, rows, taps(rows), images.dtype))
    fixed = [[(at, (weight * _ONE).op("Round")) for at, weight in taps(axis)] for axis in (columns, rows)]
    across = _sum(_terms(images, columns, fixed[0], np.int32)) / 16
    return ((_sum([term / 65536 for term in _terms(across, rows, fixed[1], np.int32)]) + 2) / 4).astype(np.uint8)


def _linear(images: Value, rows: _Axis, columns: _Axis) -> Value:
    precision = np.float32 if images.dtype == np.uint8 else np.float64
    blended = _weighed(images, rows, columns, lambda axis: _pair(axis, *_split(axis.centres().astype(precision))))
    if images.dtype != np.uint8 or (images.shape[3] or 2) % 4 != 2:
        return blended
    return _halved(images, rows, columns, in_pairs=True).where(_area(images, rows, columns), blended)


def _halved(images: Value, rows: _Axis, columns: _Axis, in_pairs: bool) -> Value:
    """For each channel: whether both sides are halved, and it is or is not in a pair, which OpenCV rounds otherwise.

    OpenCV gets channels four at a time, so only the last two can be a pair.
    """
    count = images.size(3)
    paired = count.op("Mod", 4).op("Equal", 2) & (count.arange() >= count - 2)
    return rows.step().op("Equal", 2) & columns.step().op("Equal", 2) & (paired if in_pairs else ~paired)


def _linear_exact(images: Value, rows: _Axis, columns: _Axis) -> Value:
    for axis in (columns, rows):
        first, share = _split(axis.centres())
        weight = (share * 256).op("Round")
        taps = [(axis.inside(first), 256 - weight), (axis.inside(first + 1), weight)]
        images = _sum(_terms(images, axis, taps, np.int32))
    return ((images + 32768) / 65536).astype(np.uint8)


def _cubic(images: Value, rows: _Axis, columns: _Axis) -> Value:
    def taps(axis: _Axis) -> Taps:
        first, share = _split(axis.centres())
        far = [((x * -0.75 + 3.75) * x - 6) * x + 3 for x in (share + 1, 2 - share)]
        near = [(x * 1.25 - 2.25) * x * x + 1 for x in (share, 1 - share)]
        return [(axis.inside(first + at), weight) for at, weight in enumerate([far[0], *near, far[1]], -1)]

    return _weighed(images, rows, columns, taps)


def _area(images: Value, rows: _Axis, columns: _Axis) -> Value:
    """Average over each new pixel if neither side grows. Otherwise blend the two old pixels under it."""

    def taps(axis: _Axis) -> Taps:
        first = _nearest(axis)
        share = (axis.places() + 1 - (first + 1) * axis.zoom()).astype(np.float32).op("Max", 0)
        return _pair(axis, first, _split(share)[1])

    work = np.float32 if images.dtype == np.uint8 else images.dtype
    steps = [axis.step() for axis in (rows, columns)]
    whole = [(step - step.op("Round")).op("Abs") < np.finfo(np.float64).eps for step in steps]
    blocks = whole[0] & whole[1]
    means = _covered(_covered(images, columns, blocks, work), rows, blocks, work)
    block = (steps[0].op("Round") * steps[1].op("Round")).op("Max", 1).astype(np.float32)
    means = means * blocks.where(1 / block, 1).astype(work)
    if images.dtype == np.uint8:  # A half goes to the even number, but up in most blocks of 2 by 2.
        halved = _halved(images, rows, columns, in_pairs=False)
        means = halved.where((means + 0.5).op("Floor"), means.op("Round")).clip(0, 255)
    shrinks = (steps[0] >= 1) & (steps[1] >= 1)
    return shrinks.where(means, _weighed(images, rows, columns, taps).astype(work)).astype(images.dtype)


def _covered(images: Value, axis: _Axis, blocks: Value, dtype: type | np.dtype) -> Value:
    """The sum of the old pixels under each new one, each weighed by its share of it, or by 1 in whole `blocks`."""
    step = axis.step()
    start = (axis.places() * step).along("Unsqueeze", [1])
    end, old = start + step, axis.old.astype(np.float64)
    places = start.op("Floor") + (step.op("Ceil") + 1).arange()
    overlap = (places + 1).op("Min", end).op("Min", old) - places.op("Max", start)
    counts = (overlap > 1e-3).astype(np.float64)
    weights = blocks.where(counts, counts * overlap / step.op("Min", old - start)).astype(np.float32)
    terms = _terms(images, axis, [(axis.inside(places), weights)], dtype)[0]
    # CumSum adds in order, as OpenCV does, so the sums are rounded alike.
    return terms.along("CumSum", axis.axis + 1).take(-1, axis.axis + 1)


_NEAREST = {cv2.INTER_NEAREST: _nearest, cv2.INTER_NEAREST_EXACT: _nearest_exact}
_ON_BYTES = {cv2.INTER_LINEAR: _linear, cv2.INTER_LINEAR_EXACT: _linear_exact, cv2.INTER_AREA: _area}
_ON_FLOATS = {**_ON_BYTES, cv2.INTER_LINEAR_EXACT: _linear, cv2.INTER_CUBIC: _cubic}
