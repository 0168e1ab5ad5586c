"""Find the shards that a pattern, a folder or a list names, and read their bytes."""

import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

from fe._core.errors import DataError
from fe._core.files import PathLike, as_path, as_text, file_system, is_uri
from fe._core.secrets import mask_text
from fe.dataset._files import _is_clutter, existing_path
from fe.dataset._shards.cache import DiskCache

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "blob_id")
_TIMES = ("mtime", "created", "LastModified", "last_modified", "Last-Modified")
"""What file systems tell of a file that changes with its content."""


@dataclass
class ShardFile:
    """One file.

    Attributes:
        name: Its name within its folder.
        shown: Its whole path or URI, without any password.
        stamp: Changes when the file does. Empty if its store tells nothing of the kind.
        partitions: The `key=value` folders that it lies in, below the folder or the fixed part of the pattern.
        cache: Keeps what is downloaded.
    """

    system: "AbstractFileSystem"
    path: str
    name: str
    shown: str
    size: int
    stamp: str
    is_remote: bool
    partitions: dict[str, str] = field(default_factory=dict)
    cache: DiskCache | None = None

    def open(self) -> BinaryIO:
        """The file, unbuffered if it is remote: each read is one request."""
        if self.is_remote:
            return Ranges(self)  # type: ignore[return-value]
        try:
            return open(self.path, "rb")
        except FileNotFoundError as error:
            raise self._gone() from error

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` up to `stop`."""
        if (stop := min(stop, self.size)) <= start:
            return b""
        cache, key = self.cache if self.stamp else None, f"{self.shown} {self.stamp} {self.size} {start} {stop}"
        if cache and (content := cache.get(key)):
            return content
        content = self._ask(self.system.cat_file, start=start, end=stop)
        if len(content) != stop - start:
            raise self.changed()
        if cache:
            cache.put(key, content)
        return content

    def is_untouched(self) -> bool:
        """Whether the store still tells the same of it as when it was listed."""
        self.system.invalidate_cache()
        info = self._ask(self.system.info)
        return (info["size"], _stamp(info)) == (self.size, self.stamp)

    def changed(self) -> DataError:
        return DataError(f"{self.shown} changed while it was in use. Leave shards as they are until the run ends.")

    def _ask(self, method: Any, **arguments: int) -> Any:
        try:
            return method(self.path, **arguments)
        except FileNotFoundError as error:
            raise self._gone() from error
        except Exception as error:  # The library has tried again. No such failure may pass for damage, and be skipped.
            raise ConnectionError(f"{self.shown} could not be fetched: {mask_text(repr(error))}") from error

    def _gone(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.shown} does not exist here. On a cluster, the data must be where every machine can read it."
        )


class Ranges(io.RawIOBase):
    """A remote file, of which each read asks for just its bytes. No connection stays open between two."""

    def __init__(self, file: ShardFile) -> None:
        self._file, self._place = file, 0
        self._start, self._held = 0, b""

    def hold(self, start: int, stop: int) -> None:
        """Fetch, in one request, bytes that several reads will want."""
        self._start, self._held = start, self._file.read(start, stop)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._file.size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        start, stop = self._place, self._file.size if size < 0 else min(self._file.size, self._place + size)
        self._place = max(start, stop)
        if self._start <= start and stop <= self._start + len(self._held):
            return self._held[start - self._start : stop - self._start]
        return self._file.read(start, stop)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def list_shards(paths: Iterable[PathLike]) -> list[ShardFile]:
    """The files of each of `paths` in turn. Those of a folder or a pattern are sorted by name."""
    files = [file for given in paths for path in _expanded(as_text(as_path(given))) for file in _listed(path)]
    seen: set[str] = set()
    for file in files:
        if file.shown in seen:
            raise DataError(f"{file.shown} is named twice, so its rows would come twice in a pass. Name it once.")
        seen.add(file.shown)
    return files


def _expanded(path: str) -> Iterator[str]:
    """The paths that `{000..127}` and `{a,b}` stand for."""
    found = re.search(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}", path)
    if not found or os.path.exists(path):
        yield path
        return
    first, last, listed = found.groups()
    parts = listed.split(",") if listed else [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)]
    if not parts:
        raise ValueError(f"The range {found[0]} in {mask_text(path)} is empty. Put the smaller number first.")
    for part in parts:
        yield from _expanded(path[: found.start()] + part + path[found.end() :])


def _listed(given: str) -> list[ShardFile]:
    system, path = file_system(given)
    remote, on_web = is_uri(given), given.startswith(("http://", "https://"))
    wild = None if on_web or os.path.exists(given) else re.search(r"[*?[]", path)
    if wild:
        root, found = path[: path.rfind("/", 0, wild.start()) + 1], system.glob(path, detail=True)
    else:
        path = path if remote else existing_path(path).replace(os.sep, "/")
        found = {path: system.info(path)}
        root = (path.rstrip("/") if found[path]["type"] == "directory" else posixpath.dirname(path)) + "/"
    files = []
    for name, info in sorted(_files_in(system, found, frozenset()).items()):
        parts = name.removeprefix(root).split("/")
        if (wild or name != path) and any(map(_is_marker, parts)):
            continue
        if info.get("size") is None:
            raise DataError(f"The server of {mask_text(given)} does not tell its size. Download the shards first.")
        shown = mask_text(system.unstrip_protocol(name)) if remote else os.path.normpath(name)
        values = {
            unquote(key): unquote(text) for key, mark, text in (part.partition("=") for part in parts[:-1]) if mark
        }
        plain = posixpath.basename(name.partition("?")[0] if on_web else name)
        files.append(ShardFile(system, name, plain, shown, info["size"], _stamp(info), remote, values))
    if wild and not files:
        raise FileNotFoundError(f"No file matches {mask_text(given)}. Check the folder and the pattern.")
    return files


def _files_in(system: "AbstractFileSystem", found: Mapping[str, Any], above: frozenset[str]) -> dict[str, Any]:
    """The files among `found` and inside its folders. A link counts as what it leads to."""
    files: dict[str, Any] = {}
    for name, listed in found.items():
        info = system.info(name) if listed.get("islink") else listed
        if info["type"] != "directory":
            files |= {} if name.endswith("/") else {name: info}
        elif (real := os.path.realpath(name) if "file" in system.protocol else name) not in above:
            inside = system.find(name, detail=True)
            files |= _files_in(system, {key: inside[key] for key in inside if key != name}, above | {real})
    return files


def _is_marker(name: str) -> bool:
    """Whether a file or folder is one that writers leave beside the shards, such as `_SUCCESS`."""
    return (name.startswith("_") and "=" not in name) or name.upper().startswith("README") or _is_clutter(name)


def _stamp(info: Mapping[str, Any]) -> str:
    marks = [info[key] for key in _VERSIONS if info.get(key)] or [info[key] for key in _TIMES if info.get(key)]
    return "|".join(f"{mark.timestamp() if isinstance(mark, datetime) else mark}" for mark in marks)
