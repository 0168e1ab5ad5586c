"""Append to files at a URI, which an object store cannot do, through a local copy."""

import shutil
import tempfile
import time
from pathlib import Path

from fe._core.files import Location, files_under, version_of
from fe._core.previous import copy_file

_SECONDS = 30


class Spool:
    """A local folder whose files become those of `folder`. For a local `folder`, it is that itself.

    Args:
        name: The only file of `folder` that it is for. By default it is for all.
    """

    def __init__(self, folder: Location, name: str | None = None) -> None:
        self._folder, self._name = folder, name
        self._copy: Path | None = None
        self._sent: dict[str, str] = {}
        self._due = 0.0

    @property
    def local(self) -> Path:
        """The folder to write in. It lasts until `close`."""
        if isinstance(self._folder, Path):
            return self._folder
        if self._copy is None:
            copy = Path(tempfile.mkdtemp(prefix="fe-"))
            for name in [self._name] if self._name else files_under(self._folder):
                if (self._folder / name).is_file():
                    copy_file(self._folder / name, copy / name)
            self._copy, self._sent = copy, _stamps(copy)
        return self._copy

    def flush(self, now: bool = True) -> None:
        """Send what has changed. Without `now`, only if the last time was a while ago."""
        if self._copy is None or not (now or time.monotonic() >= self._due):
            return
        stamps = _stamps(self._copy)
        for name in stamps:
            if stamps[name] != self._sent.get(name):
                copy_file(self._copy / name, self._folder / name)
        for name in self._sent.keys() - stamps.keys():
            (self._folder / name).unlink(missing_ok=True)
        self._sent, self._due = stamps, time.monotonic() + _SECONDS

    def close(self, flush: bool = True) -> None:
        copy = self._copy
        if copy is None:
            return
        try:
            if flush:
                self.flush()
        except Exception as error:
            error.add_note(f"What could not be written to {self._folder} is in {copy}.")
            raise
        finally:
            self._copy = None
        shutil.rmtree(copy)


def _stamps(folder: Path) -> dict[str, str]:
    return {name: version_of(folder / name) for name in files_under(folder)}
