"""A folder of files, here or at a URI. It asks for no more than an object store can do."""

import errno
import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fe._core.files import (
    Location,
    as_path,
    atomic_path,
    files_under,
    local_copy,
    move_file,
    names_in,
    sha256_of,
    write_file,
)


class Storage:
    """The files under `root`, by names with "/" between their parts. A file appears whole or not at all."""

    def __init__(self, root: Location) -> None:
        self.root = as_path(root).absolute()

    def path(self, name: str) -> str:
        return str(self.root / name)

    def names(self, folder: str = "") -> list[str]:
        """The files and folders in `folder`, which need not exist."""
        return names_in(self.root / folder)

    def read(self, name: str) -> bytes:
        with self._naming(name):
            return (self.root / name).read_bytes()

    @contextmanager
    def reading(self, name: str) -> Iterator[tuple[Path, str]]:
        """Yields the file as a local one, and its SHA-256."""
        with ExitStack() as stack:
            with self._naming(name):
                path = stack.enter_context(local_copy(self.root / name))
                digest = sha256_of(path)
            yield path, digest

    def digest(self, name: str) -> str:
        """A file's SHA-256."""
        with self._naming(name):
            return sha256_of(self.root / name)

    def write(self, name: str, content: bytes) -> str:
        """Write a file, and return its SHA-256."""
        write_file(self.root / name, content)
        return hashlib.sha256(content).hexdigest()

    def write_with(self, name: str, write: Callable[[Path], None]) -> str:
        """Have `write` fill a local path, which then becomes the file `name`. Returns its SHA-256."""
        with atomic_path(self.root / name) as path:
            write(path)
            return sha256_of(path)

    def create(self, name: str, content: bytes) -> None:
        """Write a file, or raise FileExistsError. A reader may find a local one before it is whole."""
        if isinstance(path := self.root / name, Path):
            with path.open("xb") as file:
                file.write(content)
        else:
            files, inside = path.resolved()
            files.pipe_file(inside, content, mode="create")

    def move(self, folder: str, target: str) -> None:
        """Move a folder, file by file."""
        for name in files_under(self.root / folder):
            move_file(self.root / folder / name, self.root / target / name)
        self.remove(folder)

    def remove(self, name: str) -> None:
        """Delete a file or an empty folder, if it is there."""
        path = self.root / name
        with suppress(OSError):
            (path.rmdir if path.is_dir() else path.unlink)()

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """A store's library does not say which file is missing."""
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.path(name)) from error
