"""Find files, here or at a URI, and write them so that a crash leaves either the old one or the new one."""

import errno
import hashlib
import os
import re
import secrets
import stat
import tempfile
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from fe._core.remote import RemotePath

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

PathLike = str | os.PathLike[str]
Location = Path | RemotePath
"""A local path or a URI, as `as_path` gives it."""

PREVIOUS = "previous"
"""The folder whose numbered folders hold what earlier runs wrote beside it."""

_NOT_IN_NAMES = str.maketrans(dict.fromkeys('/\\:*?"<>|' if os.name == "nt" else "/", "_"))
_IN_USE = (5, 32)
"""Windows' codes for a denied access and a sharing violation."""
_URI = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_COLLAPSED_URI = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|hf|file|memory):([/\\]|$)")


def is_uri(path: object) -> bool:
    return isinstance(path, RemotePath) or (isinstance(path, str) and bool(_URI.match(path)))


def is_in_store(text: str) -> bool:
    """Whether `text` is a URI but no web address, which data may hold as mere text, and whose host is not asked."""
    return is_uri(text) and not re.match(r"(?i)(\w+::)*(https?|s?ftp)://", text)


def as_path(path: PathLike | Location, argument: str = "The path") -> Location:
    """A `RemotePath` for a URI, and else a `Path`, as for `file://`. `argument` is its name in an error."""
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be the path of a file or folder, or a URI, but got {path!r}.")
    text = os.fspath(path)
    if local := re.match(r"(?:file|local)://(?:localhost(?=/))?(?:/(?=[A-Za-z]:))?(.*)", text):
        return Path(unquote(local[1])).expanduser()
    if _URI.match(text):
        remote = RemotePath(re.sub(r"(?<=[^/:])/+$", "", text))
        remote.require_library()
        return remote
    if _COLLAPSED_URI.match(text):
        shown = RemotePath(re.sub(r":[/\\]?", "://", text, count=1))
        raise ValueError(f"{argument} is a URI that has lost a slash, as in a pathlib.Path. Pass the text {shown!r}.")
    return Path(text).expanduser()


def as_text(path: PathLike | Location) -> str:
    """The text from which `as_path` makes `path` again. Unlike `str`, it keeps a password: never show or store it."""
    return path.uri if isinstance(path, RemotePath) else os.fspath(path)


def shown(path: str) -> str:
    """A path as it is, and a URI without its password."""
    return str(RemotePath(path)) if is_uri(path) else path


def file_name(text: str) -> str:
    """`text` as the name of a file, which leads into no other folder."""
    return text.translate(_NOT_IN_NAMES)


def file_system(path: PathLike | Location) -> "tuple[AbstractFileSystem, str]":
    """fsspec's file system for `path`, and the path within it, for a library such as pyarrow."""
    import fsspec

    path = as_path(path)
    return path.resolved() if isinstance(path, RemotePath) else (fsspec.filesystem("file"), path.absolute().as_posix())


def locate(name: str, folders: Sequence[str]) -> str:
    """The file in `folders` that `name` means, even if it was typed by hand or on another system. Empty if none."""
    tidy = os.path.expanduser(name.strip().replace("\\", os.sep))
    for form in dict.fromkeys((name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))):
        for folder in folders:
            if _URI.match(form) or (_URI.match(folder) and not os.path.isabs(form)):
                if (found := as_path(form) if _URI.match(form) else as_path(folder) / form).is_file():
                    return as_text(found)
            elif os.path.isfile(path := os.path.join(folder, form)):
                return os.path.abspath(path)
    return ""


def matching(pattern: PathLike | Location) -> list[Location]:
    """What a pattern such as `s3://bucket/train-*.parquet` matches, sorted. `**` goes into folders."""
    folder, names = as_path(pattern), list[str]()
    while re.search(r"[*?[]", as_text(folder)) and folder.parent != folder and not folder.exists():
        folder, names = folder.parent, [folder.name, *names]
    if not names:
        return [folder] if folder.exists() else []
    return found_in(folder, "/".join(names))


def found_in(folder: Location, pattern: str) -> list[Location]:
    """What `pattern` matches within `folder`, sorted."""
    found: list[Location] = list(folder.glob(pattern))
    return sorted(found, key=lambda path: Path(as_text(path)))


def names_in(folder: Location) -> list[str]:
    """The names of the files and folders in `folder`, which need not exist, sorted."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path.name for path in folder.iterdir())
    return []


def previous_numbers(folder: Location) -> list[int]:
    """Those of the folders `previous/<number>` in `folder`, sorted."""
    return sorted(int(name) for name in names_in(folder / PREVIOUS) if re.fullmatch(r"[1-9][0-9]*", name))


def files_under(folder: Location) -> list[str]:
    """The files in `folder` and in its folders, sorted, by names with "/" between their parts."""
    files, path = file_system(folder)
    inside = path.rstrip("/") + "/"
    return sorted(name.removeprefix(inside) for name in files.find(path) if name.startswith(inside) and name[-1] != "/")


def size_of(path: Location) -> int:
    return path.info()["size"] if isinstance(path, RemotePath) else path.stat().st_size


def version_of(path: Location) -> str:
    """Text that changes when the file is written again."""
    if isinstance(path, RemotePath):
        return repr(sorted(path.info().items()))
    status = path.stat()
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"


def joined(folder: PathLike, name: str) -> Location:
    """The file `name`, which lies in `folder` unless it is an absolute path or a URI."""
    if is_uri(name):
        return as_path(name)
    return Path(name) if os.path.isabs(name) else as_path(folder) / name


def sha256_of(path: Location) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def local_copy(path: PathLike | Location) -> Iterator[Path]:
    """Yield the file as a local one of the same name: itself, or a download that lasts as long as the block."""
    path = as_path(path)
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="fe-") as folder:
        files, name = path.resolved()
        files.get_file(name, os.path.join(folder, path.name))
        yield Path(folder, path.name)


def sync(path: PathLike) -> None:
    """Wait until a file, or a folder's list of names, is on the disk. Windows and some mounts cannot do the latter."""
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not os.path.isdir(path) or error.errno in (errno.EIO, errno.ENOSPC):
            raise


@contextmanager
def atomic_path(path: PathLike | Location) -> Iterator[Path]:
    """Yield a local path with the same suffixes, which replaces `path` once the block has written it.

    A file that is replaced keeps its permissions, also if it has been set aside.
    """
    path = as_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(path, RemotePath):
        with tempfile.TemporaryDirectory(prefix="fe-") as folder:
            yield Path(folder, path.name)
            files, name = path.resolved()
            files.put_file(os.path.join(folder, path.name), name)
        return
    temporary = path.with_name(f".tmp-{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary
        sync(temporary)
        with suppress(OSError):  # The mount may have no permissions.
            inherit_permissions(path, temporary)
        _replace(temporary, path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another program has either file open, as a virus scanner briefly does."""
    for seconds in (0.01, 0.05, 0.2, 0.5, 1.0):
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(seconds)
    os.replace(source, target)


def inherit_permissions(path: Path, temporary: Path) -> None:
    """Give `temporary` the mode and group of the file that it is to replace, which may have been set aside."""
    earlier = path
    if not path.exists():
        places = (path.parent / PREVIOUS / str(number) / path.name for number in previous_numbers(path.parent)[::-1])
        earlier = next((place for place in places if place.exists()), path)
    status = earlier.stat()
    temporary.chmod(stat.S_IMODE(status.st_mode) | (0 if earlier is path else stat.S_IWUSR))
    if os.name != "nt":
        os.chown(temporary, -1, status.st_gid)


def move_file(path: Location, target: Location) -> None:
    """Move a file within its disk or store."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.replace(target)  # type: ignore[arg-type]


def check_writable(folder: Location) -> None:
    """Raise unless files can be written into `folder`, which need not exist."""
    if isinstance(folder, RemotePath):
        write_file(trial := folder / f".tmp-{secrets.token_hex(4)}", b"")
        trial.unlink()
    else:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def write_file(path: PathLike | Location, content: bytes | str) -> None:
    """Write a whole file, text as UTF-8."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
