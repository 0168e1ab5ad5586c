"""Where a Cache keeps its entries. Any number of processes may use a store at once, and be killed at any time."""

import io
import os
import secrets
import struct
import tempfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from fe._core.files import Location, write_file

FORMAT = 1

_MAGIC = b"fe-cache"
_HEADER = struct.Struct("<8sI32sQI")
"""The magic word, the format, the key, and the size and CRC-32 of the content that follows."""


def _framed(key: bytes, content: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, key, len(content), zlib.crc32(content)) + content


def _unframed(key: bytes, record: bytes) -> bytes | None:
    """The content of a record. None if it is damaged, or is another key's."""
    content = record[_HEADER.size :]
    header = _HEADER.pack(_MAGIC, FORMAT, key, len(content), zlib.crc32(content))
    return content if record.startswith(header) else None


class DirectoryStore:
    """A file for each entry, which appears whole or not at all."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder.absolute()

    def get(self, key: bytes) -> bytes | None:
        try:
            return _unframed(key, self._path(key).read_bytes())
        except FileNotFoundError:
            return None

    def put(self, key: bytes, content: bytes) -> None:
        path = self._path(key)
        if not isinstance(path, Path):
            write_file(path, _framed(key, content))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".tmp-{secrets.token_hex(8)}")
        try:  # It is not synced, which would take longer than most ops: the checksum catches a power cut.
            temporary.write_bytes(_framed(key, content))
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    def _path(self, key: bytes) -> Location:
        return self.folder / f"v{FORMAT}" / key.hex()[:2] / key.hex()


class MemoryStore:
    """Records that are appended to one file in memory, which a copy of the store on the same machine opens too.

    A full store takes no more. An epoch reads every sample once, so an entry that replaced another would gain nothing.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._name, self._path = f"fe-cache-{secrets.token_hex(16)}", ""
        self._file: io.FileIO | None = None
        self._process = 0
        self._places: dict[bytes, tuple[int, int]] = {}
        self._scanned = 0

    def __getstate__(self) -> dict[str, Any]:
        self._open()
        return {**vars(self), "_file": None, "_process": 0, "_places": {}, "_scanned": 0}

    def get(self, key: bytes) -> bytes | None:
        file = self._open()
        end = file.seek(0, os.SEEK_END)
        while self._scanned + _HEADER.size <= end:
            file.seek(self._scanned)
            magic, _, found, size, _ = _HEADER.unpack(file.read(_HEADER.size))
            if magic != _MAGIC or self._scanned + _HEADER.size + size > end:
                break
            self._places[found] = self._scanned, _HEADER.size + size
            self._scanned += _HEADER.size + size
        if key not in self._places:
            return None
        start, size = self._places[key]
        file.seek(start)
        return _unframed(key, file.read(size))

    def put(self, key: bytes, content: bytes) -> None:
        file = self._open()
        if file.seek(0, os.SEEK_END) + _HEADER.size + len(content) <= self._max_bytes:
            file.write(_framed(key, content))  # One append, so that two processes' records do not mix.

    def _open(self) -> io.FileIO:
        if self._file is None or self._process != os.getpid():  # A forked process needs a position of its own.
            self._file = None
            with suppress(OSError):  # The process that made the file has ended, or is on another machine.
                if self._name in os.path.realpath(self._path):
                    self._file = io.FileIO(self._path, "a+")
            self._file, self._process = self._file or self._create(), os.getpid()
            weakref.finalize(self, self._file.close)
        return self._file

    def _create(self) -> io.FileIO:
        self._places, self._scanned = {}, 0
        if hasattr(os, "memfd_create"):  # It has no name in any folder, so not even a kill leaves it behind.
            descriptor = os.memfd_create(self._name)
            file = io.FileIO(f"/proc/self/fd/{descriptor}", "a+")
            os.close(descriptor)
            self._path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            return file
        descriptor, self._path = tempfile.mkstemp(prefix=self._name)
        os.close(descriptor)
        weakref.finalize(self, os.unlink, self._path)
        return io.FileIO(self._path, "a+")
