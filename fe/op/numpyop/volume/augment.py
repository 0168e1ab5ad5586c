"""Random crops, flips and rotations of volumes."""

from collections.abc import Sequence

import numpy as np

from fe._core.errors import GraphError, check_choice, check_count, check_number
from fe._core.keys import Keys, parse_keys, to_list
from fe._core.seeds import SampleRandom
from fe.op.numpyop.volume._base import MovingOp, per_axis
from fe.op.numpyop.volume._grid import Grid, Move, affine_of, shuffle
from fe.op.op import random_op


@random_op("always")
class RandomCropByLabel(MovingOp):
    """Cut one patch, which more often than by chance lies around a labelled voxel.

    Each class in the mask is as likely to be chosen as any other, however small it is. The patch is moved to lie
    inside the volume. A volume that is too small is filled at the end of that axis, as SlidingSlicer fills it.

    Args:
        size: The voxels of the patch: one number, or one for each axis.
        foreground: The chance that a labelled voxel is chosen, if there is one. Otherwise the patch lies anywhere.
        labels: The classes to choose from. None means all above 0.
        fill: What fills an image. A mask is filled with 0.
        image_in: The keys of the images.
        mask_in: The keys of the masks. The first guides the crop.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
        geometry: False takes arrays that have no geometry, as they did not come from ReadVolume.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        foreground: float = 0.5,
        labels: int | Sequence[int] | None = None,
        fill: float = 0.0,
        *,
        image_in: Keys = None,
        mask_in: Keys,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        geometry: bool = True,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id, geometry)
        if not parse_keys(mask_in, "mask_in"):
            raise GraphError("RandomCropByLabel needs mask_in, the key of the mask that guides it.")
        self.size = tuple(check_count("size", side) for side in per_axis("size", size))
        self.foreground = check_number("foreground", foreground, at_least=0, at_most=1)
        self.labels = None if labels is None else [check_count("Each of labels", one, 0) for one in to_list(labels)]
        self.fill = check_number("fill", fill)

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        room = np.maximum(np.subtract(grid.shape, self.size), 0)
        corner = rng.integers(0, room + 1, 3)[0]
        chance, of_class, of_voxel = rng.uniform(size=3)[0]
        if chance < self.foreground:
            mask = masks[0].ravel()
            voxels = np.flatnonzero(mask > 0 if self.labels is None else np.isin(mask, self.labels))
            if len(classes := np.unique(mask[voxels])):
                voxels = voxels[mask[voxels] == classes[int(of_class * len(classes))]]
                centre = np.unravel_index(voxels[int(of_voxel * len(voxels))], grid.shape)
                corner = np.clip(centre - np.floor_divide(self.size, 2), 0, room)
        return Move(affine_of(np.eye(3), corner), self.size)


@random_op("always")
class RandomFlip3D(MovingOp):
    """Reverse each of some axes by chance. Classes such as "left kidney" are not swapped, so leave their axis out.

    Args:
        axes: The axes that may be reversed. After `Orientation("RAS")`, axis 0 runs from left to right.
        prob: The chance for each of them.
        image_in: The keys of the images.
        mask_in: The keys of the masks.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
        geometry: False takes arrays that have no geometry, as they did not come from ReadVolume.
    """

    def __init__(
        self,
        axes: int | Sequence[int] = (0, 1, 2),
        prob: float = 0.5,
        *,
        image_in: Keys = None,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        geometry: bool = True,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id, geometry)
        self.axes, self.prob = _check_axes(axes), check_number("prob", prob, at_least=0, at_most=1)

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        flipped = (rng.uniform(size=3)[0] < self.prob) & np.isin(range(3), self.axes)
        return shuffle(np.diag(np.where(flipped, -1.0, 1.0)), grid.shape)


@random_op("always")
class RandomRotate90In3D(MovingOp):
    """Rotate by 0, 90, 180 or 270 degrees in one plane. Its two axes may swap their sizes and their spacings.

    Args:
        axes: The two axes of the plane.
        image_in: The keys of the images.
        mask_in: The keys of the masks.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
        geometry: False takes arrays that have no geometry, as they did not come from ReadVolume.
    """

    def __init__(
        self,
        axes: Sequence[int] = (0, 1),
        *,
        image_in: Keys = None,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        geometry: bool = True,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id, geometry)
        self.axes = _check_axes(axes)
        if len(self.axes) != 2:
            raise ValueError(f"axes takes the two axes of a plane, such as (0, 1), but got {axes!r}.")

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        return shuffle(np.rint(_rotation(self.axes, 90 * rng.integers(0, 4)[0])), grid.shape)


@random_op("always")
class RandomRotate3D(MovingOp):
    """Rotate about the middle by a random angle around each axis. The shape stays.

    It rotates in millimetres, so voxels that are not cubes distort nothing.

    Args:
        degrees: The largest angle to either side: one number, or one for each axis.
        fill: What an image gets where nothing lands. A mask gets 0.
        image_in: The keys of the images.
        mask_in: The keys of the masks.
        image_out: Where to write the images. By default, over their inputs.
        mask_out: The same for the masks.
        geometry: False takes arrays that have no geometry, and their voxels for cubes.
    """

    def __init__(
        self,
        degrees: float | Sequence[float] = 15.0,
        fill: float = 0.0,
        *,
        image_in: Keys = None,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        geometry: bool = True,
    ) -> None:
        super().__init__(image_in, mask_in, image_out, mask_out, mode, ds_id, geometry)
        self.degrees = tuple(
            check_number("degrees", angle, at_least=0, at_most=180) for angle in per_axis("degrees", degrees)
        )
        self.fill = check_number("fill", fill)

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        angles = rng.uniform(-1, 1, 3)[0] * self.degrees
        first, second, third = map(_rotation, ((1, 2), (2, 0), (0, 1)), angles)
        steps = np.linalg.cholesky(grid.affine[:3, :3].T @ grid.affine[:3, :3]).T
        linear = np.linalg.solve(steps, first @ second @ third @ steps)
        middle = np.subtract(grid.shape, 1) / 2
        return Move(affine_of(linear, middle - linear @ middle), grid.shape)


def _rotation(plane: Sequence[int], degrees: float) -> np.ndarray:
    cos, sin, matrix = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(3)
    matrix[np.ix_(plane, plane)] = [[cos, -sin], [sin, cos]]
    return matrix


def _check_axes(axes: int | Sequence[int]) -> tuple[int, ...]:
    listed = tuple(int(check_choice("Each of axes", axis, (0, 1, 2))) for axis in to_list(axes))
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"axes takes one or more of 0, 1 and 2, each once, but got {axes!r}.")
    return listed
