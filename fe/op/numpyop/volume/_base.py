"""What the ops on volumes share: their keys, and moving images and masks together."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError, GraphError
from fe._core.keys import Keys, parse_keys
from fe._core.seeds import SampleRandom
from fe.op.numpyop.numpyop import NumpyOp
from fe.op.numpyop.volume._grid import Grid, Move, are_alike, geometry_key, geometry_of
from fe.op.numpyop.volume._resample import resample


class Route(NamedTuple):
    """One volume's way through an op: whether it is an "image" or a "mask", and the keys that it takes and gives."""

    role: str
    sources: tuple[str, ...]
    target: str


class VolumeOp(NumpyOp):
    """An op on images and masks. Its inputs and outputs are their keys, and then those of their geometry."""

    _draws_from_host = False

    def __init_subclass__(cls) -> None:
        if not cls.forward.__module__.startswith(f"{__package__}."):  # A user's own may draw from `np.random`.
            cls._draws_from_host = True

    def __init__(self, routes: Sequence[Route], reads: bool, writes: bool, mode: Keys, ds_id: Keys) -> None:
        inputs, outputs = [key for route in routes for key in route.sources], [route.target for route in routes]
        if not routes or len(set(outputs)) < len(outputs):
            raise GraphError(
                f"{type(self).__name__} needs image_in or mask_in, and a key of its own for each result, but reads "
                f"{inputs} and writes {outputs}."
            )
        inputs += list(map(geometry_key, inputs)) * reads
        outputs += list(map(geometry_key, outputs)) * writes
        super().__init__(inputs, outputs, mode, ds_id)
        self._routes, self._reads_geometry = tuple(routes), reads

    def routes(self) -> list[tuple[list[str], list[str]]]:
        """For each volume, all the keys that it takes, and all that it gives."""
        return [
            (
                [*sources, *list(map(geometry_key, sources)) * self._reads_geometry],
                [key for key in (target, geometry_key(target)) if key in self.outputs],
            )
            for _, sources, target in self._routes
        ]

    def arguments_for(self, places: Collection[int]) -> dict[str, Any]:
        """The arguments that differ for an op that has only these of its `routes`."""
        changes = {}
        for role in ("image", "mask"):
            kept = [route for place, route in enumerate(self._routes) if place in places and route.role == role]
            changes[f"{role}_in"] = [key for route in kept for key in route.sources] or None
            changes[f"{role}_out"] = [route.target for route in kept] or None
        return changes


def routes_of(role: str, inputs: Keys, outputs: Keys) -> list[Route]:
    sources = parse_keys(inputs, f"{role}_in")
    targets = parse_keys(outputs, f"{role}_out") or sources
    if len(sources) != len(targets):
        raise GraphError(f"{role}_out needs one key for each of {role}_in, {sources}, but got {targets}.")
    return [Route(role, (source,), target) for source, target in zip(sources, targets, strict=True)]


class MovingOp(VolumeOp):
    """Puts images and masks on one new grid. Images are interpolated, and a mask takes its nearest voxel's label."""

    fill: float | None = None

    def __init__(
        self,
        image_in: Keys,
        mask_in: Keys,
        image_out: Keys,
        mask_out: Keys,
        mode: Keys,
        ds_id: Keys,
        geometry: bool = True,
    ) -> None:
        routes = routes_of("image", image_in, image_out) + routes_of("mask", mask_in, mask_out)
        super().__init__(routes, geometry, geometry, mode, ds_id)

    def _move(self, grid: Grid, masks: Sequence[np.ndarray], rng: SampleRandom) -> Move:
        raise NotImplementedError

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[np.ndarray]:
        count = len(self._routes)
        volumes = [self._checked(route, np.asarray(value)) for route, value in zip(self._routes, data, strict=False)]
        grid = self._common_grid(volumes, data[count:])
        masks = [volume for route, volume in zip(self._routes, volumes, strict=True) if route.role == "mask"]
        move = self._move(grid, masks, SampleRandom.of(state, 1))
        mask_fill = None if self.fill is None else 0
        results = [
            resample(volume, move, True, self.fill)
            if route.role == "image"
            else resample(volume, move, False, mask_fill)
            for route, volume in zip(self._routes, volumes, strict=True)
        ]
        moved = Grid(grid.affine @ move.matrix, move.shape)
        return results + [geometry_of(moved, Grid.of(geometry, source=True)) for geometry in data[count:]]

    def _checked(self, route: Route, values: np.ndarray) -> np.ndarray:
        found = f"but {route.sources[0]!r} is {values.dtype}{list(values.shape)}"
        if route.role == "mask":
            if values.ndim != 3 or values.dtype.kind not in "biu":
                raise DataError(
                    f"{type(self).__name__} takes masks as whole numbers of shape (X, Y, Z), {found}. Read a mask as "
                    "the mask_in of the ReadVolume that reads its image."
                )
            return values
        if values.ndim != 4 or values.dtype.kind not in "biuf":
            raise DataError(
                f"{type(self).__name__} takes images of shape (X, Y, Z, C), {found}. Read files with ReadVolume, and "
                "pass a mask as mask_in."
            )
        return values.astype(np.float32, copy=False)

    def _common_grid(self, volumes: Sequence[np.ndarray], geometries: Sequence[np.ndarray]) -> Grid:
        grids = list(map(Grid.of, geometries)) or [Grid(np.eye(4), volume.shape[:3]) for volume in volumes]
        for key, volume, grid in zip(self.inputs, volumes, grids, strict=False):
            if volume.shape[:3] != grid.shape:
                raise DataError(
                    f"{key!r} has the shape {volume.shape}, but its geometry is of {grid}. An op that knows no "
                    f"geometry, such as ChannelTranspose, has changed it. Put {type(self).__name__} before that op."
                )
            if not are_alike(grid, grids[0]):
                raise DataError(
                    f"{self.inputs[0]!r} and {key!r} do not lie on one grid: they have {grids[0]}, and {grid}. Give "
                    "both to each op that moves either, and read them with one ReadVolume."
                )
        return grids[0]


def per_axis(name: str, value: Any) -> tuple[Any, ...]:
    """The argument `name`, which is one number or three, as three."""
    values = (value,) * 3 if isinstance(value, numbers.Real) else value
    if not isinstance(values, list | tuple | np.ndarray) or len(values) != 3:
        raise TypeError(f"{name} takes one number, or one for each of the three axes, but got {value!r}.")
    return tuple(values)
