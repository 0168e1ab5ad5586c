"""A file or folder that a URI names, with the methods of `pathlib.Path` that an object store can offer."""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any

from fe._core.imports import require
from fe._core.secrets import mask_text

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
"""For a scheme, the library that serves it and the extra that installs that."""

_S3_RETRIES = {"mode": "standard", "total_max_attempts": 8}
"""About half a minute. botocore's own default gives up within a second in one request of fifteen."""


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """A URI, served by fsspec. It is no `os.PathLike`, so that nothing can take it for a local path.

    Attributes:
        uri: The URI as it was given. `str` gives it without its password.
    """

    uri: str

    def __str__(self) -> str:
        return mask_text(self.uri)

    def __repr__(self) -> str:
        return repr(str(self))

    def _schemes(self) -> list[str]:
        return re.findall(r"(?:^|::)(\w+)://", self.uri)

    def require_library(self) -> None:
        """Name the extra that the URI needs, if it is missing."""
        for scheme in self._schemes():
            if scheme in _EXTRAS:
                require(*_EXTRAS[scheme], str(self))

    def resolved(self) -> "tuple[AbstractFileSystem, str]":
        """The file system, which remembers no listing from before, and the path within it."""
        import fsspec

        self.require_library()
        options: dict[str, Any] = {name: {"use_listings_cache": False} for name in self._schemes() if name in _EXTRAS}
        if not {"AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE"} & os.environ.keys():
            for name in options.keys() & {"s3", "s3a"}:
                own = fsspec.config.conf.get(name, {}).get("config_kwargs", {})
                options[name]["config_kwargs"] = {"retries": dict(_S3_RETRIES), **own}
        files, path = fsspec.url_to_fs(self.uri, **options)
        files.invalidate_cache()
        return files, path

    def _split(self) -> tuple[str, str, str]:
        """The scheme with the host or bucket, the path, and a web address's query."""
        address, mark, query = self.uri.partition("?") if re.match("https?:", self.uri) else (self.uri, "", "")
        scheme, _, rest = address.partition("://")
        host, slash, path = rest.partition("/")
        return f"{scheme}://{host}", (slash + path).rstrip("/"), mark + query

    def __truediv__(self, name: str | PurePosixPath) -> "RemotePath":
        host, path, query = self._split()
        return RemotePath(host + posixpath.normpath(f"{path}/{name}").rstrip("/") + query)

    @property
    def parent(self) -> "RemotePath":
        return self / ".."

    @property
    def name(self) -> str:
        return "".join(self._split()[:2]).rpartition("/")[2].rpartition("@" if self.parent == self else "/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    def info(self) -> dict[str, Any]:
        """What the store tells of it: "type", "size", and marks of its own such as "ETag"."""
        files, path = self.resolved()
        return files.info(path)

    def _type(self) -> str | None:
        try:  # fsspec's own `exists` and `isfile` answer False when the server does not answer at all.
            return self.info()["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def iterdir(self) -> "Iterator[RemotePath]":
        files, path = self.resolved()
        found = {name.rstrip("/") for name in files.ls(path, detail=False)} - {path.rstrip("/")}
        return (self / posixpath.basename(name) for name in sorted(found))

    def glob(self, pattern: str) -> "Iterator[RemotePath]":
        files, path = self.resolved()
        inside = path.rstrip("/") + "/"
        return (self / name.removeprefix(inside) for name in sorted(files.glob(inside + pattern)) if name != path)

    def open(self, mode: str = "r", **text: Any) -> IO[Any]:
        """Open the file for reading, as bytes with "rb". `atomic_path` writes one."""
        if mode not in ("r", "rb"):
            raise ValueError(f"{self} can be opened only for reading, not with {mode!r}.")
        files, path = self.resolved()
        file = files.open(path, "rb")
        return file if mode == "rb" else io.TextIOWrapper(file, **text)

    def read_bytes(self) -> bytes:
        files, path = self.resolved()
        return files.cat_file(path)

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def unlink(self, missing_ok: bool = False) -> None:
        files, path = self.resolved()
        with suppress(*([FileNotFoundError] if missing_ok else [])):
            files.rm_file(path)

    def replace(self, target: "RemotePath") -> None:
        """Move a file within its store."""
        files, path = self.resolved()
        target.parent.mkdir(parents=True, exist_ok=True)
        files.cp_file(path, target.resolved()[1])
        files.rm_file(path)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Make the folder where the store has folders. A bucket is never made."""
        files, path = self.resolved()
        if not files.async_impl:  # fsspec's object stores are its asynchronous file systems.
            files.makedirs(path, exist_ok=exist_ok)

    def rmdir(self) -> None:
        files, path = self.resolved()
        if not files.async_impl:
            files.rmdir(path)
