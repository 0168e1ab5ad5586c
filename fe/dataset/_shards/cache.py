"""A folder of files that can be made again, which stays under a size."""

import hashlib
import os
import secrets
import threading
import zlib
from contextlib import suppress
from pathlib import Path


class DiskCache:
    """Bytes by key. The entries that were used longest ago go first. A folder that cannot be written holds nothing.

    Processes may share the folder: each looks at its size again after writing a sixteenth of `limit`.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return DiskCache, (self._folder, self._limit)

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                checksum, content = file.read(4), file.read()
            os.utime(path)
        except OSError:
            return None
        return content if checksum == _checksum(content) else None

    def put(self, key: str, content: bytes) -> None:
        size = len(content) + 4
        if size > self._limit // 2:
            return
        with self._lock, suppress(OSError):
            if size > self._room:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._room = max(size, self._limit // 16)
                self._shrink_to(self._limit - self._room)
            self._room -= size
            temporary = self._path(secrets.token_hex())
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600), "wb") as file:
                file.writelines([_checksum(content), content])
            temporary.replace(self._path(key))

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode(errors='surrogatepass')).hexdigest()[:40]}.fe-shard"

    def _shrink_to(self, size: int) -> None:
        entries = []
        for path in self._folder.glob("*.fe-shard"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        for _, taken, path in sorted(entries, reverse=True):
            if (size := size - taken) < 0:
                path.unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
