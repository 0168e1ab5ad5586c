"""Bring scans to one orientation, one voxel size and one range of values."""

from collections.abc import Sequence

import numpy as np

from fe._core.errors import DataError, check_number
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.univariate._base import ColumnOp
from fe.op.numpyop.volume._base import MovingOp, per_axis
from fe.op.numpyop.volume._grid import Grid, Move, affine_of, corners_of, directions_of, shuffle

_MOST_VOXELS = 2**32


class Orientation(MovingOp):
    """Swap and reverse axes, so that each runs as nearly as it can towards a side of the patient. No value changes.

    Args:
        axes: The side for each axis: left or right, posterior or anterior, inferior or superior.
        image_in: The keys of the images.
        mask_in: The keys of the masks.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
    """

    def __init__(
        self,
        axes: str = "RAS",
        *,
        image_in: Keys = None,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id)
        directions_of(axes, "axes")
        self.axes = axes

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        return shuffle(directions_of(grid.orientation).T @ directions_of(self.axes), grid.shape)


class Spacing(MovingOp):
    """Resample to voxels of one size: images linearly, and masks by their nearest voxel.

    The first voxel and the directions of the axes stay. Slices from a tilted gantry are put straight.

    Args:
        millimetres: The size of a voxel: one number, or one for each axis. Put Orientation first if they differ.
        image_in: The keys of the images.
        mask_in: The keys of the masks.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
    """

    def __init__(
        self,
        millimetres: float | Sequence[float],
        *,
        image_in: Keys = None,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id)
        self.millimetres = tuple(
            check_number("millimetres", size, above=0) for size in per_axis("millimetres", millimetres)
        )

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        linear = grid.affine[:3, :3]
        steps = np.linalg.cholesky(linear.T @ linear).T  # The old axes, measured along square ones.
        if abs(np.triu(steps / grid.spacing, 1)).max() < 1e-4:  # Such a shear is only the file's rounding.
            steps = np.diag(grid.spacing)
        to_new = steps / np.array(self.millimetres)[:, None]
        corners = corners_of(affine_of(to_new), grid.shape)
        shape = np.rint(np.ptp(corners, axis=0) + 1)
        if shape.prod() > _MOST_VOXELS:
            raise DataError(
                f"Spacing would make {shape.prod():.3g} voxels of {self.millimetres} mm from {grid}. Check the units "
                "of the file and of `millimetres`."
            )
        matrix = np.linalg.inv(affine_of(to_new, -corners.min(0)))
        return Move(matrix, tuple(shape.astype(int).tolist()))


class Window(ColumnOp):
    """Map the values within a window, as a radiologist sets it, to float32 from 0 to 1, and clip the rest.

    Args:
        level: The value at the middle of the window, such as 40 Hounsfield units for soft tissue.
        width: The distance between its ends, such as 400.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, mode: Keys = None, ds_id: Keys = None, *, level: float, width: float
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.level, self.width = check_number("level", level), check_number("width", width, above=0)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        if batch.dtype.kind not in "iuf":
            raise DataError(f"Window takes numbers, but got {batch.dtype} values. Read files with ReadVolume.")
        scaled = np.subtract(batch, self.level - self.width / 2, dtype=np.float32)
        scaled /= self.width
        return scaled.clip(0, 1, out=scaled)
