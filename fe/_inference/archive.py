"""The bundle on disk: a zip file of JSON, safetensors and models."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from fe._core.errors import DataError
from fe._core.files import as_path, local_copy
from fe._core.formats import check_format

FORMAT = 2

_MANIFEST, _ARRAYS = "bundle.json", "arrays.safetensors"
_KIND = "fe.bundle"
_PACKING = 100
"""Bundles are written uncompressed. One that was zipped again shrinks by less than this factor."""


class Contents(NamedTuple):
    """What a bundle holds: its manifest, the arrays that this refers to, and other files by name."""

    manifest: Mapping[str, Any]
    arrays: dict[str, np.ndarray]
    files: Mapping[str, bytes]


def write_archive(path: Path, contents: Contents) -> None:
    """Write a bundle."""
    manifest = json.dumps({"format": _KIND, "format_version": FORMAT, **contents.manifest}, indent=1)
    members = {_MANIFEST: manifest.encode(), _ARRAYS: safetensors.numpy.save(contents.arrays), **contents.files}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def read_archive(path: str) -> Contents:
    """Read a bundle, checking every part against its checksum."""
    location = as_path(path)
    path = str(location)
    with local_copy(location) as local, open(local, "rb") as file:
        if (start := file.read(4)) and not b"PK\3\4".startswith(start):
            raise _not_a_bundle(path)
        try:
            with zipfile.ZipFile(file) as archive:
                files = {name: archive.read(name) for name in _members(archive, local.stat().st_size)}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
            raise damaged(path, str(error) if start else "it is empty") from None
    if _MANIFEST not in files:
        raise _not_a_bundle(path)
    try:
        manifest = json.loads(files[_MANIFEST])
        version = int(manifest["format_version"])
        arrays = safetensors.numpy.load(files[_ARRAYS]) if version <= FORMAT else {}
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from None
    check_format(path, "bundle", version, FORMAT)
    return Contents(manifest, arrays, files)


def _members(archive: zipfile.ZipFile, size: int) -> list[str]:
    """The names to unpack from a zip file of this `size`. None, unless its manifest is a bundle's."""
    names = archive.namelist()
    if _MANIFEST not in names:
        return []
    if sum(member.file_size for member in archive.infolist()) > _PACKING * size:
        raise ValueError("it would unpack to far more than a bundle of its size holds")
    manifest = json.loads(archive.read(_MANIFEST))
    return names if isinstance(manifest, dict) and manifest.get("format") == _KIND else []


def damaged(path: str, cause: str) -> DataError:
    """The error for a bundle that is not as it was written."""
    return DataError(f"The bundle {path} is damaged or cut short ({cause}). Copy or export it again.")


def _not_a_bundle(path: str) -> DataError:
    return DataError(
        f"{path} is not a bundle, or its start is damaged. Bundles are written by estimator.export(path); "
        "for a file of weights, use fe.build(..., weights_path=...)."
    )
