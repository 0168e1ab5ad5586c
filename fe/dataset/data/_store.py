"""Find, download and unpack the files of a public data set."""

import os
import pickle
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from fe._core.errors import DataError
from fe._core.files import PathLike, as_path, atomic_path

_TIMEOUTS = (5, 60)  # Seconds to connect, and to wait for the next bytes.
_DAMAGE: tuple[type[Exception], ...] = (
    *(OSError, EOFError, LookupError, ValueError, TypeError),
    *(zlib.error, zipfile.BadZipFile, tarfile.TarError, pickle.UnpicklingError),
)


class Remote(NamedTuple):
    """A published file."""

    name: str
    url: str
    checksum: str | None  # Such as "md5:68d2...". None if no trustworthy one is known.
    folder: str = ""  # The folder inside it, if it is an archive.


class Store:
    """The folder of one data set. Its files are also found directly under the root."""

    def __init__(self, name: str, root_dir: PathLike | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fe")
        self.name = name
        root = as_path(root_dir or os.environ.get("FE_DATA_DIR") or cache, "root_dir")
        if not isinstance(root, Path):
            raise ValueError(f"{name} is kept in a local folder, but root_dir or FE_DATA_DIR is the URI {root}.")
        self.root = root.absolute()
        self.folder = self.root / name
        # Data sets use the same file names, so a root that they all share is not searched for loose files.
        self.places = [self.folder, self.root] if root_dir else [self.folder]

    def find(self, name: str, is_folder: bool = False) -> Path | None:
        """The file or folder of that name, if it is there."""
        paths = [place / name for place in self.places]
        return next((path for path in paths if (_is_whole(path) if is_folder else path.is_file())), None)

    def fetch(self, *remotes: Remote) -> list[Path]:
        """The path of each file, downloading those that are not there. A download appears whole or not at all."""
        missing = [remote for remote in remotes if not self.find(remote.name)]
        for number, remote in enumerate(missing):
            self._download(remote, missing[number:])
        return [self.find(remote.name) or self.folder / remote.name for remote in remotes]

    def unpack(self, *remotes: Remote) -> list[Path]:
        """The folder inside each archive, fetching and unpacking those that are not there."""
        missing = [remote for remote in remotes if not self.find(remote.folder, is_folder=True)]
        for remote, archive in zip(missing, self.fetch(*missing), strict=True):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".tmp-", dir=self.folder) as scratch:
                with reading(archive):
                    _extract(archive, Path(scratch))
                    if not _has_entries(Path(scratch, remote.folder)):
                        raise ValueError(f"it has no folder {remote.folder}")
                _move_folder(Path(scratch, remote.folder), self.folder / remote.folder)
        return [self.find(remote.folder, is_folder=True) or self.folder / remote.folder for remote in remotes]

    def _download(self, remote: Remote, missing: Sequence[Remote]) -> None:
        import pooch

        advice = f"Download these files yourself and put them in {self.folder}:\n" + "".join(
            f"  {file.name}  from {file.url}\n" for file in missing
        )
        advice += "To use another folder, pass root_dir or set FE_DATA_DIR."
        try:
            with atomic_path(self.folder / remote.name) as partial, _Progress(remote.name) as progress:
                download = pooch.HTTPDownloader(progressbar=progress, chunk_size=2**16, timeout=_TIMEOUTS)
                download(remote.url, partial, None)
                if fault := _fault(partial, remote.checksum):
                    raise DataError(f"What {remote.url} sent was not kept, because {fault}.\n{advice}")
        except OSError as error:
            if not type(error).__module__.startswith("requests"):
                raise OSError(
                    error.errno, f"Cannot write to {self.folder} ({error.strerror}). Pass root_dir or set FE_DATA_DIR."
                ) from error
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP status {status}" if status else type(error).__name__
            raise ConnectionError(f"Could not download {self.name} ({cause}).\n{advice}") from None


@contextmanager
def reading(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Explain a failure to parse `path`. The file itself is left alone."""
    try:
        yield
    except _DAMAGE + also as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise  # A full disk or a missing permission is no fault of the file.
        raise DataError(
            f"{path} is damaged or is not the published data ({type(error).__name__}: {error}). "
            "Replace it, or delete it to have it fetched again."
        ) from error


def _marker_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.incomplete")


def _is_whole(folder: Path) -> bool:
    return _has_entries(folder) and not _marker_of(folder).exists()


def _move_folder(source: Path, target: Path) -> None:
    """Where folders cannot be renamed, as on a mounted bucket, the files move one by one behind a marker."""
    try:
        os.replace(source, target)
    except OSError:
        if _is_whole(target):  # Another process finished first.
            return
        _marker_of(target).touch()
        for folder, _, names in os.walk(source):
            (inner := target / Path(folder).relative_to(source)).mkdir(parents=True, exist_ok=True)
            for name in names:
                os.replace(Path(folder, name), inner / name)
    _marker_of(target).unlink(missing_ok=True)


def _has_entries(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())


def _fault(path: Path, checksum: str | None) -> str:
    """Why a download is not the published file. Empty if it seems to be."""
    import pooch

    if checksum:
        algorithm, _, expected = checksum.partition(":")
        found = pooch.file_hash(str(path), algorithm)
        return "" if found == expected else f"its {algorithm} checksum is {found}, not {expected}"
    with path.open("rb") as file:
        start = file.read(256)
    if re.match(rb"\s*<(!doctype html|html)", start, re.IGNORECASE):
        return "it is a web page, such as a network's sign-in page"
    return "" if start else "it is empty"


def _extract(archive: Path, target: Path) -> None:
    """Write an archive's regular files under `target`. Links and names that lead elsewhere are refused."""
    for name, content in _members(archive):
        parts = PureWindowsPath(name)  # Knows both separators, and drives.
        if parts.anchor or ".." in parts.parts or ":" in name:
            raise ValueError(f"its entry {name!r} leads outside its folder")
        path = target.joinpath(*parts.parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)


def _members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as content:
                        yield entry.filename, content
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.isfile() and (stream := tarred.extractfile(member)):
                yield member.name, stream
            elif not member.isdir():
                raise ValueError(f"its entry {member.name!r} is a link or a device")


class _Progress:
    """A progress bar on standard error, in the form that pooch drives. A pipe gets one line at each end."""

    def __init__(self, name: str) -> None:
        from rich import progress
        from rich.console import Console

        self.total = 0
        columns = [progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()]
        self._name = name
        self._bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=Console(stderr=True))
        self._task = self._bar.add_task(name, total=None)

    def __enter__(self) -> "_Progress":
        print(f"Downloading {self._name}", file=sys.stderr)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def update(self, size: int) -> None:
        self._bar.start()
        self._bar.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._bar.update(self._task, completed=0)

    def close(self) -> None:
        """Nothing: leaving the block stops the bar, after a failure too."""
