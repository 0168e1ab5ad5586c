"""Find the files that ops read, and tell later whether they have changed."""

import functools
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fe._core.files import as_path, file_system, is_uri, sha256_of
from fe._core.origin import PACKAGE, installed_folders
from fe.op.numpyop._signature import sha

Stamps = dict[str, str]
"""What some files were like, each under its kind and path, such as "file:a.png", "names:scans" or "tree:data"."""

_LARGE = 16 << 20
_reading: "ContextVar[Reading | None]" = ContextVar("reading", default=None)


class Stamper:
    """Takes stamps during one epoch. It reads a large file, and walks a tree, only once.

    Args:
        skipped: A folder that is no part of any tree.
    """

    def __init__(self, skipped: str) -> None:
        self._skipped = skipped
        self._slow: dict[tuple[str, str], str] = {}
        self._silent: set[str] = set()

    def take(self, name: str) -> str:
        """The stamp of a file or folder. It is empty if there is none."""
        kind, _, path = name.partition(":")
        if kind == "tree":
            if (name, "") not in self._slow:
                self._slow[name, ""] = sha(sorted(self._tree(path)))
            return self._slow[name, ""]
        if kind == "names":
            return sha(sorted(os.listdir(path))) if os.path.isdir(path) else ""
        if is_uri(path):
            return self._remote(path)
        if (status := _status(path)) is None:
            return ""
        # A file that is written twice within one tick of its clock keeps its times, so a new one counts by content too.
        changed = max(status.st_mtime_ns, status.st_ctime_ns)
        is_new = time.time_ns() - changed < (10**8 if changed % 10**7 else 3 * 10**9)
        return _times(status) + (f" {self._content(path, status)}" if is_new else "")

    def holds(self, name: str, stamp: str) -> bool:
        """Whether a file or folder is as it was when it had this stamp."""
        kind, _, path = name.partition(":")
        if kind != "file" or is_uri(path):
            return self.take(name) == stamp
        if (status := _status(path)) is None:
            return not stamp
        times, _, content = stamp.partition(" ")
        return times == _times(status) and (not content or content == self._content(path, status))

    def _remote(self, uri: str) -> str:
        """A store that cannot be asked gives stamps that never hold, as the op may have a way in, or need none."""
        if (store := "/".join(uri.split("/")[:3])) not in self._silent:
            try:
                return _remote_stamp(uri)
            except Exception:  # Each store fails in its own way.
                self._silent.add(store)
        return secrets.token_hex()

    def _content(self, path: str, status: os.stat_result) -> str:
        if status.st_size < _LARGE:
            return sha256_of(Path(path))
        if (key := (path, _times(status))) not in self._slow:
            self._slow[key] = sha256_of(Path(path))
        return self._slow[key]

    def _tree(self, top: str) -> Iterator[tuple[str, str]]:
        """Each file under `top`. The working directory and those above it count without their folders."""
        shallow = Path.cwd().is_relative_to(os.path.abspath(top))
        for folder, inner, names in os.walk(top, followlinks=True):
            real = Path(folder).resolve()
            targets = {name: (real / name).resolve() for name in inner if not shallow}
            inner[:] = [
                name for name, to in targets.items() if str(to) != self._skipped and not real.is_relative_to(to)
            ]
            for name in names:
                if status := _status(path := os.path.join(folder, name)):
                    yield path, _times(status)


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _times(status: os.stat_result) -> str:
    return f"{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns},{status.st_ino}"


def _remote_stamp(uri: str) -> str:
    files, path = file_system(as_path(uri))
    files.invalidate_cache()
    try:
        return sha(sorted(map(str, files.info(path).items())))
    except FileNotFoundError:
        return ""


class Reading:
    """The files that one sample depends on, each as it was before it was read.

    Attributes:
        opened: Those of them that Python was seen to open.
    """

    def __init__(self, stamper: Stamper) -> None:
        self._stamper = stamper
        self._stamps: Stamps = {}
        self._written: set[str] = set()
        self.opened: set[str] = set()

    def fresh(self) -> "Reading":
        return Reading(self._stamper)

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._stamps:
                self._stamps[name] = self._stamper.take(name)

    def stamps(self) -> Stamps:
        """Without the files that the ops wrote to, such as a log."""
        return {
            name: stamp
            for name, stamp in self._stamps.items()
            if not self._written or os.path.abspath(name.partition(":")[2]) not in self._written
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Add what Python opens or lists in the block."""
        _listen()
        token = _reading.set(self)
        try:
            yield
        finally:
            _reading.reset(token)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        whole = os.path.abspath(path := os.fsdecode(arguments[0]))
        if whole.startswith(("/proc/", "/sys/", PACKAGE, *installed_folders())):
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL):
            self._written.add(whole)
            return
        self.opened.add(name := f"{'file' if event == 'open' else 'names'}:{path}")
        self.add([name])


@functools.cache
def _listen() -> None:
    """Have Python report opened files. An audit hook cannot be removed, so it is added only once it is needed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or (reading := _reading.get()) is None:
            return
        token = _reading.set(None)
        try:
            if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                reading.hear(event, arguments)
        finally:
            _reading.reset(token)

    sys.addaudithook(hook)
