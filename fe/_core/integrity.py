"""Tell a whole file from one that was cut short."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

from fe._core.files import PathLike, as_path, size_of

_COMPRESSED: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_valid_file(file_path: PathLike) -> bool:
    """Whether the path is a file that is not empty and, if it is a zip, tar, gzip, bzip2 or xz, reads to its end."""
    path = as_path(file_path)
    suffix = path.suffix.lower()
    try:
        if not (path.is_file() and size_of(path)):
            return False
        with path.open("rb") as file:
            if suffix in (".zip", ".npz"):
                return zipfile.ZipFile(file).testzip() is None
            if suffix == ".tar":
                with tarfile.open(fileobj=file) as tar:
                    tar.getmembers()
            elif suffix in _COMPRESSED:
                with _COMPRESSED[suffix](file) as stream:
                    while stream.read(1 << 20):
                        pass
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile):
        return False
    return True
