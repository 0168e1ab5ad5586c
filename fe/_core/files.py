"""Find files, and write them so that a crash leaves either the old one or the new one."""

import os
import secrets
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def locate(name: str, folders: Sequence[str]) -> str:
    """The file in `folders` that `name` means, even if it was typed by hand or on another system. Empty if none."""
    tidy = os.path.expanduser(name.strip().replace("\\", os.sep))
    for form in dict.fromkeys((name, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy))):
        for folder in folders:
            if os.path.isfile(path := os.path.join(folder, form)):
                return os.path.abspath(path)
    return ""


def sync(path: PathLike) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and os.path.isdir(path):
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same suffixes, which replaces `path` once the block has written it."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp-{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary
        sync(temporary)
        os.replace(temporary, path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
