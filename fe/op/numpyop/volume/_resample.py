"""Put a volume on another grid."""

import numpy as np

from fe._core.errors import DataError
from fe.op.numpyop.volume._grid import Grid, Move, between

_NOISE = 1e-6
"""A part of a voxel that is only rounding. It also settles a tie between two nearest voxels, for the later one."""


def resample(values: np.ndarray, move: Move, linear: bool, fill: float | None) -> np.ndarray:
    """A new array with `values`, whose first three axes are space, on the grid of `move`.

    Args:
        values: Floats, if `linear`.
        move: The new grid.
        linear: Interpolate, rather than take the nearest voxel.
        fill: What lies outside the volume. None repeats its edge.
    """
    steps = abs(move.matrix[:3, :3]) * move.shape > _NOISE
    if (steps.sum(0) == 1).all() and (steps.sum(1) == 1).all():
        return _axis_by_axis(values, move, steps.argmax(0), linear, fill)
    from scipy.ndimage import affine_transform

    matrix, offset = move.matrix[:3, :3], move.matrix[:3, 3] + (0 if linear else _NOISE)
    result = np.empty((*move.shape, *values.shape[3:]), values.dtype)
    for channel in np.ndindex(values.shape[3:]):
        plane = (..., *channel)
        result[plane] = affine_transform(values[plane], matrix, offset, move.shape, order=int(linear), mode="nearest")
    if fill is not None:
        indices = np.ogrid[tuple(map(slice, move.shape))]
        for row, size in zip(move.matrix[:3], values.shape, strict=False):
            result[_is_outside(sum(map(np.multiply, row, indices), row[3]), size)] = fill
    return result


def _axis_by_axis(values: np.ndarray, move: Move, order: np.ndarray, linear: bool, fill: float | None) -> np.ndarray:
    """Where each new axis runs along an old one, three passes are much quicker. Whole steps copy values exactly."""
    values = values.transpose(*order, *range(3, values.ndim))
    outside, inside = [], []
    for axis, old in enumerate(order):
        at = move.matrix[old, axis] * np.arange(move.shape[axis]) + move.matrix[old, 3]
        outside.append(_is_outside(at, values.shape[axis]))
        at = at.clip(0, values.shape[axis] - 1)
        first = int(at.min())
        values = values[(slice(None),) * axis + (slice(first, int(at.max()) + 2),)]
        inside.append(at - first)
    for axis in np.argsort(np.divide(move.shape, values.shape[:3])):  # What shrinks comes first.
        at, nearest = inside[axis], np.floor(inside[axis] + 0.5 + _NOISE).astype(int)
        if not linear or abs(at - nearest).max() < _NOISE:
            values = values.take(nearest, axis)
            continue
        below = at.astype(int)
        lower, values = values.take(below, axis), values.take(below + 1, axis, mode="clip")
        values -= lower
        values *= (at - below).astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1 - axis))
        values += lower
    if fill is not None:
        for axis, beyond in enumerate(outside):
            values[(slice(None),) * axis + (beyond,)] = fill
    return values


def _is_outside(at: np.ndarray, size: int) -> np.ndarray:
    return abs(at - (size - 1) / 2) > size / 2 + _NOISE


def channels_last(values: np.ndarray, grid: Grid) -> np.ndarray | None:
    """One sample's prediction as (X, Y, Z, C), from either framework's layout. None if it is no volume on `grid`."""
    if values.shape == grid.shape:
        return values[..., None]
    first, last = (values.ndim == 4 and shape == grid.shape for shape in (values.shape[1:], values.shape[:3]))
    if first and last and values.size > 1:
        raise DataError(f"The channels of a prediction of shape {values.shape} could be on its first or its last axis.")
    return values if last else np.moveaxis(values, 0, -1) if first else None


def in_source(values: np.ndarray, geometry: np.ndarray, fill: float = 0) -> np.ndarray:
    """`values` on the grid of the file. Floats are interpolated, and `fill` stands for what was cropped away."""
    move, linear = between(Grid.of(geometry), Grid.of(geometry, source=True)), values.dtype.kind == "f"
    return resample(values.astype(np.float32, copy=False) if linear else values, move, linear, fill)
