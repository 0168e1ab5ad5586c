"""Read and write NIfTI and NRRD."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError
from fe._core.imports import require
from fe.op.numpyop.volume._grid import LPS_TO_RAS, Grid, affine_of, directions_of

_MILLIMETRES = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1e3, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
_NIFTI_UNITS = {1: "m", 3: "um"}


class Stored(NamedTuple):
    """What a file holds.

    Attributes:
        values: The rescaled values, as (X, Y, Z, C).
        affine: As in a Grid. None if the file does not say how it lies in the patient.
        spacing: The size of its voxels in millimetres, if it has no `affine`.
    """

    values: np.ndarray
    affine: np.ndarray | None
    spacing: Any = None


def library(name: str) -> ModuleType:
    return require(name, "volumes", "Reading and writing volumes")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Say that `what` is damaged, in place of a library's error, which may quote the header and so a patient's name."""
    try:
        yield
    except (DataError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise DataError(f"{what} is damaged or cut short ({type(error).__name__})") from None


def is_nifti(content: bytes) -> bool:
    return content[344:348] == b"n+1\0" or content[4:8] == b"n+2\0"


def read_nifti(content: bytes) -> Stored:
    nibabel = library("nibabel")
    with parsing("it"):
        image = (nibabel.Nifti2Image if content[4:8] == b"n+2\0" else nibabel.Nifti1Image).from_bytes(content)
        header, shape = image.header, (*image.shape, 1, 1)
        if sum(size > 1 for size in shape[3:]) > 1:
            raise DataError(f"it has the shape {image.shape}, but only one axis beyond the third can be the channels")
        values = np.asarray(image.dataobj).reshape(*shape[:3], -1)
        unit = _MILLIMETRES[_NIFTI_UNITS.get(int(header["xyzt_units"]) % 8, "mm")]
        forms = [form for form, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code]
    if not forms:
        return Stored(values, None, header["pixdim"][1:4] * unit)
    if np.linalg.det(forms[0]) * np.linalg.det(forms[-1]) < 0:
        raise DataError(
            "its sform and its qform are mirror images, so left and right are in doubt. Set the wrong one's code to 0"
        )
    return Stored(values, np.diag([unit, unit, unit, 1]) @ forms[0])


def read_nrrd(content: bytes, path: str | None) -> Stored:
    """`path` is that of a local file, beside which a detached header has its data."""
    nrrd, file = library("nrrd"), io.BytesIO(content)
    with parsing("it"):
        header = nrrd.read_header(file)
        try:
            values = nrrd.read_data(header, file, path)
        except FileNotFoundError:
            raise DataError("the data file that it names is not there") from None
        if any(re.fullmatch(r"Segment\d+_Layer", field) and header[field] != "0" for field in header):
            raise DataError("it holds segments that overlap, in several layers. Export them as one label map")
        directions = header.get("space directions")
        if directions is None:
            steps = np.asarray(header.get("spacings", np.ones(values.ndim)), float)
            spatial = np.flatnonzero(np.isfinite(steps))
        else:
            directions = np.asarray(directions, float)
            spatial = np.flatnonzero(np.isfinite(directions).all(1))
        if len(spatial) != 3 or values.ndim > 4:
            raise DataError(f"it has the shape {values.shape}, but needs three axes of space, and at most one more")
        values = np.moveaxis(values, spatial, range(3))
        values = values.reshape(*values.shape[:3], -1)
        units = header.get("space units") or [header.get("units", [""] * 4)[axis] for axis in spatial]
        if not set(units) <= _MILLIMETRES.keys():
            raise DataError(f"its units of length are none of {', '.join(filter(None, _MILLIMETRES))}")
        scale = np.array([_MILLIMETRES[unit] for unit in units])
        if directions is None:
            return Stored(values, None, abs(steps[spatial]) * scale)
        linear = scale[:, None] * directions[spatial].T
        space = header.get("space", "").upper()
        letters = "".join(word[0] for word in space.split("-")) if "-" in space else space
        if letters not in ("RAS", "LAS", "LPS"):
            return Stored(values, None, np.linalg.norm(linear, axis=0))
        affine = affine_of(linear, scale * header.get("space origin", 0.0))
    return Stored(values, affine_of(directions_of(letters)) @ affine)


def as_nifti(values: np.ndarray, grid: Grid) -> bytes:
    """The content of a `.nii.gz` file with values of shape (X, Y, Z) or (X, Y, Z, C)."""
    image = library("nibabel").Nifti1Image(values, grid.affine, dtype=values.dtype)
    directions = grid.affine[:3, :3] / grid.spacing
    is_square = np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)
    image.set_qform(grid.affine, "scanner" if is_square else "unknown")  # A qform cannot hold a shear.
    image.set_sform(grid.affine, "scanner")
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), 3, mtime=0)


def as_nrrd(values: np.ndarray, grid: Grid) -> bytes:
    """The same for a `.nrrd` file."""
    affine, file, listed = LPS_TO_RAS @ grid.affine, io.BytesIO(), values.ndim - 3
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([np.full((listed, 3), np.nan), affine[:3, :3].T]),
        "space origin": affine[:3, 3],
        "kinds": ["list"] * listed + ["domain"] * 3,
    }
    library("nrrd").write(file, np.moveaxis(values, 3, 0) if listed else values, header, compression_level=3)
    return file.getvalue()
