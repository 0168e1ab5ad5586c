"""Read NIfTI, NRRD and DICOM."""

import gzip
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fe._core.errors import DataError, GraphError
from fe._core.files import Location, PathLike, as_path, as_text, is_uri, joined, locate
from fe._core.keys import Keys, parse_keys
from fe.dataset._files import list_files
from fe.op.numpyop.volume._base import Route, VolumeOp, routes_of
from fe.op.numpyop.volume._dicom import is_dicom, is_named_as_dicom, read_dicom
from fe.op.numpyop.volume._formats import Stored, is_nifti, parsing, read_nifti, read_nrrd
from fe.op.numpyop.volume._grid import Grid, affine_of, directions_of, geometry_of, shuffle_between
from fe.op.numpyop.volume._resample import resample


class ReadVolume(VolumeOp):
    """Read a scan and its masks, each from a NIfTI, NRRD or DICOM file, or from the folder of a DICOM series.

    The image is float32 of shape (X, Y, Z, C), with its values rescaled as the file says. A mask is int32 of shape
    (X, Y, Z), and gets the image's order of axes. Each result gets a key `<key>_geometry`, and nothing else is taken
    from the header. It needs the extra `volumes`.

    Args:
        image_in: The key of the image's path. The files of several keys, such as T1 and T2, become its channels.
        mask_in: The keys of the masks' paths. A mask must have the same voxels as the image.
        image_out: Where to write the image. By default, over its path.
        mask_out: The same for the masks.
        parent_path: The folder that relative paths start from.
        assume: The orientation, such as "LPS", of files that state none. By default they are refused. If they state no
            size of voxels either, that is 1 mm.
    """

    def __init__(
        self,
        *,
        image_in: Keys,
        mask_in: Keys = None,
        image_out: Keys = None,
        mask_out: Keys = None,
        mode: Keys = None,
        ds_id: Keys = None,
        parent_path: PathLike = "",
        assume: str | None = None,
    ) -> None:
        sources = parse_keys(image_in, "image_in")
        targets = parse_keys(image_out, "image_out") or sources
        if not sources or len(targets) != 1:
            raise GraphError(
                f"ReadVolume makes one image, so it needs image_in, and for several of those one image_out, but got "
                f"{sources} and {targets}."
            )
        routes = [Route("image", tuple(sources), targets[0]), *routes_of("mask", mask_in, mask_out)]
        super().__init__(routes, False, True, mode, ds_id)
        self.parent_path = as_text(as_path(parent_path)) if is_uri(parent_path) else os.path.expanduser(parent_path)
        if assume is not None:
            directions_of(assume, "assume")
        self.assume = assume

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[np.ndarray]:
        paths, count = list(map(self._find, self.inputs, data)), len(self._routes[0].sources)
        first, grid = read_volume(paths[0], self.assume)
        volumes = [first]
        for path in paths[1:]:
            values, own = read_volume(path, self.assume)
            if (move := shuffle_between(own, grid)) is None:
                apart = np.linalg.norm(_middle(own) - _middle(grid))
                raise DataError(
                    f"{path} does not lie on the voxels of {paths[0]}: they have {own}, and {grid}, with their middles "
                    f"{apart:.3g} mm apart. Check that they belong together, and resample one onto the other."
                )
            volumes.append(resample(values, move, False, None))
        image = np.empty((*grid.shape, sum(volume.shape[3] for volume in volumes[:count])), np.float32)
        np.concatenate(volumes[:count], axis=3, out=image, casting="unsafe")
        masks = list(map(_as_mask, volumes[count:], paths[count:]))
        return [image, *masks, *(geometry_of(grid, grid) for _ in self._routes)]

    def _find(self, key: str, value: Any) -> Location:
        name = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not isinstance(name, str | os.PathLike) or not name:
            found = "nothing" if isinstance(name, str) else f"a {type(name).__name__}"
            raise DataError(f"ReadVolume needs the path of a file or a folder in {key!r}, but got {found}.")
        if found := find_volume(os.fspath(name), self.parent_path):
            return as_path(found)
        raise FileNotFoundError(
            f"There is no volume at {joined(self.parent_path, os.fspath(name))}. Check the name, and ReadVolume's "
            "parent_path."
        )


def find_volume(name: str, folder: str) -> str:
    """The file or the folder that `name` means, from `folder`. Empty if there is none."""
    if found := locate(name, [folder]):
        return found
    places = (joined(folder, form) for form in (name, name.strip().replace("\\", "/")) if form)
    return next((as_text(place) for place in places if place.is_dir()), "")


def read_volume(path: Location, assume: str | None = None) -> tuple[np.ndarray, Grid]:
    """The values of a file or a series, as (X, Y, Z, C), and their grid."""
    try:
        values, affine, spacing = read_dicom(_slices_in(path)) if path.is_dir() else _read_file(path)
        if values.dtype.kind not in "biuf" or not values.size:
            raise DataError("it has no voxels, or they are colors or complex numbers")
        if affine is None:
            if assume is None:
                raise DataError(
                    "it does not say how it lies in the patient. If you know, pass that to ReadVolume, as in "
                    "assume='LPS'"
                )
            affine = affine_of(directions_of(assume) * spacing)
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise DataError("its header gives the voxels no size")
    except DataError as error:
        fault = str(error)
    else:
        return values, Grid(affine, values.shape[:3])
    # Raised out here, it holds no link to a library's error, which may quote the header.
    raise DataError(f"Cannot read the volume {path}: {fault}.")


def is_slice(path: Location) -> bool:
    """Whether a file in a folder is a part of its series."""
    if is_named_as_dicom(path.name):
        return True
    with path.open("rb") as file:
        return path.name.upper() != "DICOMDIR" and is_dicom(file.read(132))


def _slices_in(folder: Location) -> Iterator[tuple[str, bytes]]:
    try:
        paths = list_files(as_text(folder), None, recursive=False)[1][""]
    except DataError:  # It has no files.
        return
    for path in filter(is_slice, map(as_path, paths)):
        yield path.name, path.read_bytes()


def _read_file(path: Location) -> Stored:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        with parsing("it"):
            content = gzip.decompress(content)  # All of it, so that its checksum is compared.
    if content.startswith(b"NRRD"):
        return read_nrrd(content, str(path) if isinstance(path, Path) else None)
    if is_nifti(content) and not is_dicom(content):
        return read_nifti(content)
    if is_dicom(content) or is_named_as_dicom(path.name):
        return read_dicom([(path.name, content)])
    raise DataError("it is no NIfTI, NRRD or DICOM file" if content else "it is empty")


def _as_mask(values: np.ndarray, path: Location) -> np.ndarray:
    if values.shape[3] != 1:
        raise DataError(f"The mask {path} has {values.shape[3]} channels, but must hold one class for each voxel.")
    values = values[..., 0]
    with np.errstate(invalid="ignore"):
        labels = (np.rint(values) if values.dtype.kind == "f" else values).astype(np.int32)
        # A file that stores its labels scaled gives them back only nearly.
        if not np.can_cast(values.dtype, np.int32) and not (abs(values - labels) < 1e-3).all():
            raise DataError(
                f"The mask {path} holds values that are no whole numbers, so no classes. It may be an image, a map of "
                "probabilities, or a mask that was interpolated."
            )
    return labels


def _middle(grid: Grid) -> np.ndarray:
    return grid.affine[:3] @ [*np.subtract(grid.shape, 1) / 2, 1]
