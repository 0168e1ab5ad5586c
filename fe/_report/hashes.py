"""Hashes of files, and of the values in samples."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fe._core.digests import hash_array
from fe._core.files import is_uri
from fe._report.copies import sketch_file
from fe._report.record import hash_file
from fe._state.describe import describe


class FileHashes:
    """Hashes files several at a time, and each only once unless it has changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], str | None] = {}
        self._sketches: dict[str, np.ndarray | None] = {}

    def of(self, paths: Iterable[str]) -> dict[str, str | None]:
        """The hash of each file, or None for one that cannot be read."""
        distinct = list(dict.fromkeys(paths))
        with ThreadPoolExecutor(8) as pool:
            shares = pool.map(lambda start: {path: self._one(path) for path in distinct[start::8]}, range(8))
            found = {path: digest for share in shares for path, digest in share.items()}
        return {path: found[path] for path in distinct}

    def sketches(self, files: Mapping[str, str]) -> dict[str, np.ndarray | None]:
        """The `sketch_file` of each of these image files, which come with their hashes."""
        new = {digest: path for path, digest in files.items() if digest not in self._sketches}
        with ThreadPoolExecutor(8) as pool:
            self._sketches |= zip(new, pool.map(sketch_file, new.values()), strict=True)
        return {path: self._sketches[digest] for path, digest in files.items()}

    def _one(self, path: str) -> str | None:
        if is_uri(path):
            return hash_file(path)
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        stamp = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if stamp not in self._known:
            self._known[stamp] = hash_file(path)
        return self._known[stamp]


def is_hidden(name: str) -> bool:
    """Whether a file within a folder, such as ".DS_Store", is no part of the data."""
    return any(part.startswith(".") for part in name.split("/"))


def sha(data: Any) -> bytes:
    """The SHA-256 of some bytes."""
    return hashlib.sha256(data).digest()


def digest_each(values: Any) -> list[bytes]:
    """`digest_of` each value of a column."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biufc" or not values.size:
        return [digest_of(value) for value in values]
    head, data = f"{values.dtype.str}{values.shape[1:]}".encode(), values.tobytes()
    size = len(data) // len(values)
    return [sha(head + data[start : start + size]) for start in range(0, len(data), size)]


def digest_of(value: Any) -> bytes:
    """A hash of a value's content, shape and type."""
    if isinstance(value, str | bytes):
        return sha(b"text" + value.encode(errors="surrogatepass") if isinstance(value, str) else b"bytes" + value)
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
        if array.dtype.kind in "biufcmMV":
            return hash_array(array)
        value = array.tolist()
        if not isinstance(value, int):  # One that is too large for NumPy goes by its digits.
            return digest_of(value)
    if isinstance(value, Mapping):
        return sha(b"dict" + b"".join(sorted(digest_of(item) for item in value.items())))
    if isinstance(value, list | tuple):
        return sha(b"list" + b"".join(map(digest_of, value)))
    return sha(b"other" + describe(value).encode(errors="surrogatepass"))
