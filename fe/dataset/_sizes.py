"""The sizes of many files, here or at URIs, in few requests."""

import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from fe._core.files import as_path, is_in_store
from fe._core.remote import RemotePath

_FEW, _LISTED = 4, 2**17


def sizes_of(paths: Sequence[str], total: int) -> list[int]:
    """What `local_size` gives for each of `paths`, which may be URIs, and are a sample of `total` files.

    A folder that holds more than a few of them is listed, unless `total` is too many to list.
    """
    sizes, folders = {}, defaultdict(list)
    for path in paths:
        place = as_path(path) if is_in_store(path) else path
        if isinstance(place, RemotePath):
            folders[place.parent].append((path, place))
        else:
            sizes[path] = local_size(os.fspath(place))
    listed = [folder for folder, files in folders.items() if len(files) > _FEW and total <= _LISTED]
    with ThreadPoolExecutor(16) as pool:
        for folder, found in zip(listed, pool.map(_listing, listed), strict=True):
            sizes |= {path: found.get(place.name, -1) for path, place in folders.pop(folder)}
        single = {path: place for files in folders.values() for path, place in files}
        sizes.update(zip(single, pool.map(_remote_size, single.values()), strict=True))
    return [sizes[path] for path in paths]


def local_size(path: str) -> int:
    """The size of a file, 0 for a folder, and -1 if nothing is there."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _listing(folder: RemotePath) -> dict[str, int]:
    files, path = folder.resolved()
    with suppress(FileNotFoundError, NotADirectoryError):
        return {posixpath.basename(info["name"].rstrip("/")): _size_in(info) for info in files.ls(path, detail=True)}
    return {}


def _remote_size(path: RemotePath) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        return _size_in(path.info())
    return -1


def _size_in(info: Mapping[str, Any]) -> int:
    return info["size"] if info["type"] == "file" else 0
