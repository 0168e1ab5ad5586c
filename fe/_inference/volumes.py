"""Predict on medical volumes: find the cases, follow their geometry, and write results as their files lie."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.files import Location, as_path, joined, write_file
from fe._inference.recipe import Recipe
from fe._plan.node import flatten, writes
from fe.dataset._files import folder_of, list_files
from fe.op.numpyop.volume import Grid, ReadVolume
from fe.op.numpyop.volume._formats import as_nifti, as_nrrd
from fe.op.numpyop.volume._grid import are_alike
from fe.op.numpyop.volume._lineage import geometries_after
from fe.op.numpyop.volume._resample import channels_last, in_source
from fe.op.numpyop.volume.read import is_slice

_NIFTI, _NRRD = (".nii.gz", ".nii"), (".nrrd", ".nhdr")


@dataclass
class Case:
    """Where one sample's predictions belong.

    Attributes:
        name: The path of its volume, from the folder that holds all of them.
        geometries: For each predicted key, those of the volumes that it was computed from.
    """

    name: str
    geometries: Mapping[str, Sequence[np.ndarray]]


def volume_readers(recipe: Recipe) -> dict[str, ReadVolume]:
    """The keys of the data whose files a ReadVolume opens, with that op."""
    nodes = [node for node in flatten(recipe.before) if not node.body]
    return {
        key: node.op
        for place, node in enumerate(nodes)
        if isinstance(node.op, ReadVolume)
        for key in node.op.inputs
        if key not in writes(nodes[:place])
    }


def geometry_keys(recipe: Recipe) -> dict[str, list[str]]:
    """For each of the recipe's keys, the keys that hold, at the end, the geometry of what it was computed from."""
    known = geometries_after(node.op for node in flatten(recipe.all_nodes()) if not node.body)
    return {key: known[key] for key in recipe.keys if key in known}


def volumes_in(path: str) -> tuple[str, list[str]]:
    """The NIfTI and NRRD files and the DICOM series at `path`, and the folder that their names start from."""
    if not as_path(path).is_dir():
        return folder_of(path), [path]
    root, folders = list_files(path, None)
    found, others = list[str](), list[str]()
    for files in folders.values():
        volumes = [file for file in files if file.lower().endswith(_NIFTI + _NRRD)]
        rest = [file for file in files if file not in volumes]
        if any(is_slice(as_path(file)) for file in rest):
            found.append(folder_of(rest[0]))
        else:
            others += rest
        found += volumes
    if not found:
        raise DataError(f"{as_path(root)} has no volumes, only files such as {as_path(others[0]).name}.")
    if others:
        warn(f"Files that are not volumes were left out: {len(others)} in all, such as {as_path(others[0])}.")
    return folder_of(root) if root in found else root, found


def names_of(paths: Iterable[Any], parent_path: str) -> list[str]:
    """What tells these paths apart: each from the deepest folder that holds them all."""
    places = (joined(parent_path, os.fspath(path).strip().replace("\\", "/")) for path in paths)
    whole = [os.path.abspath(str(place)).replace("\\", "/").rstrip("/").split("/") for place in places]
    levels = zip(*(parts[:-1] for parts in whole), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[shared:]) for parts in whole]


def write_volumes(
    rows: Iterable[tuple[Case, Mapping[str, np.ndarray]]], folder: Location, strict: bool
) -> Iterator[Location]:
    """Write the volumes among each case's predictions. With `strict`, all must be volumes."""
    for case, values in rows:
        name = PurePosixPath(case.name)
        ending = next((end for end in (*_NIFTI, *_NRRD, ".dcm") if name.name.lower().endswith(end)), "")
        suffix, encode = (".nrrd", as_nrrd) if ending in _NRRD else (".nii.gz", as_nifti)
        volumes = {key: _volume(value, case.geometries.get(key, ())) for key, value in values.items()}
        others = [key for key, volume in volumes.items() if volume is None]
        if len(others) == len(volumes) or (strict and others):
            raise DataError(
                f"{', '.join(f'{key!r} of shape {np.shape(values[key])}' for key in others)} cannot be written as a "
                "volume, which needs a value for each voxel of the image that the model saw. Choose others with "
                "`keys`. Only the ops of fe.op.numpyop.volume may change an image's shape."
            )
        for key, volume in volumes.items():
            if volume is None:
                continue
            path = folder / f"{case.name[: len(case.name) - len(ending)]}_{key.replace('/', '_')}{suffix}"
            if path.exists():
                raise FileExistsError(
                    f"{path} is there already, and may be a mask that was drawn by hand. Remove it, or choose another "
                    "folder. Two cases must not have one name."
                )
            write_file(path, encode(*volume))
            yield path


def _volume(value: Any, geometries: Sequence[np.ndarray]) -> tuple[np.ndarray, Grid] | None:
    """A prediction on the grid of its file, and that grid. None if it is no volume."""
    if not geometries:
        return None
    geometry, *others = geometries
    values = channels_last(np.asarray(value), Grid.of(geometry))
    if values is None or values.dtype.kind not in "biuf":
        return None
    if not all(are_alike(Grid.of(other), Grid.of(geometry)) for other in others):
        raise DataError(
            "A prediction was computed from volumes on different grids, so it cannot be told where it lies."
        )
    if values.dtype.kind != "f":  # Many viewers take no 64-bit integers.
        values = values.astype(
            np.result_type(np.min_scalar_type(int(values.min())), np.min_scalar_type(int(values.max())))
        )
    values = in_source(values, geometry)
    return values[..., 0] if values.shape[3] == 1 else values, Grid.of(geometry, source=True)
