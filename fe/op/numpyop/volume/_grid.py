"""Where the voxels of a volume lie in the patient."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

_LETTERS = (("L", "R"), ("P", "A"), ("I", "S"))
_GEOMETRY_SHAPE = (2, 3, 5)
_SLACK = 0.1
"""By how many voxels two grids that count as one may differ, since files round their numbers."""


class Grid(NamedTuple):
    """Where the voxels of a volume lie.

    Attributes:
        affine: The 4 x 4 matrix from a voxel's indices to its centre, in millimetres to the patient's right, front and
            head (RAS), as in NIfTI.
        shape: The number of voxels along each axis.
    """

    affine: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, geometry: Any, source: bool = False) -> "Grid":
        """The grid in one sample's `<key>_geometry`: as it is now, or with `source`, as it was in the file."""
        values = np.asarray(geometry, np.float64)
        if values.shape != _GEOMETRY_SHAPE:
            raise DataError(
                f"A sample's geometry has the shape {_GEOMETRY_SHAPE}, as ReadVolume writes it, but got {values.shape}."
            )
        rows = values[int(source)]
        return cls(np.vstack([rows[:, :4], [0, 0, 0, 1]]), tuple(rows[:, 4].astype(int).tolist()))

    @property
    def spacing(self) -> np.ndarray:
        """The distance between voxels along each axis, in millimetres."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def orientation(self) -> str:
        """Towards which side of the patient each axis runs most nearly, such as "RAS" or "LPS"."""
        left, _, right = np.linalg.svd(self.affine[:3, :3] / self.spacing)
        rotation, letters = left @ right, [""] * 3
        for _ in range(3):
            side, axis = np.unravel_index(abs(rotation).argmax(), (3, 3))
            letters[axis] = _LETTERS[side][int(rotation[side, axis] > 0)]
            rotation[side] = rotation[:, axis] = 0
        return "".join(letters)

    def __str__(self) -> str:
        sizes, steps = " x ".join(map(str, self.shape)), " x ".join(f"{step:.4g}" for step in self.spacing)
        return f"{sizes} voxels of {steps} mm, {self.orientation}"


class Move(NamedTuple):
    """A new grid, as the 4 x 4 matrix from its indices to those of the old one, and its shape."""

    matrix: np.ndarray
    shape: tuple[int, ...]


def geometry_key(key: str) -> str:
    return f"{key}_geometry"


def geometry_of(grid: Grid, source: Grid) -> np.ndarray:
    """The value of a geometry key. It is one array, so that it is batched, cached and shipped like any other."""
    return np.array([np.column_stack([one.affine[:3], one.shape]) for one in (grid, source)], np.float64)


def affine_of(linear: Any, offset: Any = 0.0) -> np.ndarray:
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = linear, offset
    return affine


def corners_of(matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Where `matrix` puts the eight outermost voxels."""
    return np.array(list(itertools.product(*((0, size - 1) for size in shape)))) @ matrix[:3, :3].T + matrix[:3, 3]


def directions_of(orientation: Any, argument: str = "orientation") -> np.ndarray:
    """The direction of each axis, as a column, for letters such as "LPS"."""
    letters = orientation if isinstance(orientation, str) and len(orientation) == 3 else "???"
    directions = np.array([[(letter == up) - (letter == down) for letter in letters] for down, up in _LETTERS]) * 1.0
    if not directions.any(1).all():
        raise ValueError(
            f"{argument} takes one letter of each of L/R, P/A and I/S, for the side towards which each axis runs, as "
            f"in 'RAS' or 'LPS', but got {orientation!r}."
        )
    return directions


def shuffle(signs: np.ndarray, shape: Sequence[int]) -> Move:
    """The move that only swaps and reverses axes. `signs[old, new]` is 1 or -1 where the old axis becomes the new."""
    offset = np.where(signs.sum(1) < 0, np.subtract(shape, 1), 0)
    return Move(affine_of(signs, offset), tuple(shape[old] for old in abs(signs).argmax(0)))


def between(grid: Grid, target: Grid) -> Move:
    return Move(np.linalg.solve(grid.affine, target.affine), target.shape)


def shuffle_between(grid: Grid, target: Grid) -> Move | None:
    """How to swap and reverse the axes of `grid` to get `target`. None if they are not the same voxels."""
    matrix = between(grid, target).matrix
    signs = np.rint(matrix[:3, :3])
    for axis in np.flatnonzero(np.equal(target.shape, 1)):  # Formats disagree on the thickness of a lone slice.
        signs[:, axis] = np.rint(matrix[:3, axis] / np.linalg.norm(matrix[:3, axis]))
    if not np.array_equal(signs @ signs.T, np.eye(3)):
        return None
    move = shuffle(signs, grid.shape)
    return move if move.shape == target.shape and _is_slight(matrix - move.matrix, target.shape) else None


def are_alike(grid: Grid, other: Grid) -> bool:
    """Whether each index means the same place in both."""
    return grid.shape == other.shape and _is_slight(between(grid, other).matrix - np.eye(4), grid.shape)


def _is_slight(difference: np.ndarray, shape: Sequence[int]) -> bool:
    return bool(abs(corners_of(difference, shape)).max() <= _SLACK)
