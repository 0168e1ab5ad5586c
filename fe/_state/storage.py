"""A folder of files, on any file system that fsspec knows. It asks for no more than an object store can do."""

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fe._core.files import PathLike, atomic_path


class Storage:
    """The files under `root`, by names with "/" between their parts. A file appears whole or not at all."""

    def __init__(self, root: PathLike) -> None:
        import fsspec

        self._files, self._root = fsspec.filesystem("file"), Path(root).absolute().as_posix()

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    def names(self, folder: str = "") -> list[str]:
        """The files and folders in `folder`, which need not exist."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._files.isdir(self.path(folder)):
                return sorted(posixpath.basename(path) for path in self._files.ls(self.path(folder), detail=False))
        return []

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self.path(name))

    def digest(self, name: str) -> str:
        """The file's SHA-256."""
        with self._files.open(self.path(name)) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, name: str, content: bytes) -> str:
        """Write a file, and return its SHA-256."""
        with self.writing(name) as path:
            path.write_bytes(content)
        return hashlib.sha256(content).hexdigest()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a local path to write, which then becomes the file `name`."""
        with atomic_path(self.path(name)) as path:
            yield path

    def move(self, name: str, target: str) -> None:
        self._files.mv(self.path(name), self.path(target), recursive=True)

    def remove(self, name: str) -> None:
        """Delete a file or an empty folder, if it is there."""
        with suppress(OSError):
            (self._files.rmdir if self._files.isdir(self.path(name)) else self._files.rm_file)(self.path(name))
