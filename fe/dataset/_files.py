"""Check the paths and URIs that users give, and list the files of a folder without its clutter."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fe._core.errors import DataError, did_you_mean
from fe._core.files import PathLike, as_path, as_text, files_under, names_in
from fe._core.keys import to_list
from fe._core.remote import RemotePath

_CLUTTER = frozenset(
    {
        *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin"),
        *("system volume information", "@eadir", "#recycle", "lost+found", "__pycache__"),
    }
)


def existing_path(path: PathLike) -> str:
    """`path` made absolute, so that it outlasts a change of directory. If it is not there, name what is near it."""
    found = as_path(path)
    found = found if isinstance(found, RemotePath) else Path(os.path.abspath(found))
    if not found.exists():
        folder = found.parent
        hint = did_you_mean(found.name, names_in(folder)) if folder.is_dir() else f" Nor does {folder}."
        raise FileNotFoundError(f"{found} does not exist.{hint}")
    return as_text(found)


def existing_file(path: PathLike) -> str:
    """Like `existing_path`, for a file."""
    if (found := as_path(existing_path(path))).is_dir():
        raise IsADirectoryError(f"{found} is a folder. Name a file in it, or use DirDataset for a folder of samples.")
    return as_text(found)


def folder_of(path: str) -> str:
    """The path or the URI of the folder that holds a file."""
    return as_text(as_path(path).parent)


def list_files(
    root_dir: PathLike, file_extension: str | Iterable[str] | None, recursive: bool = True
) -> tuple[str, dict[str, list[str]]]:
    """The absolute root, and the paths in each folder that has any, by the folder's name relative to the root.

    The order is the same on every system. Hidden files and those that operating systems leave behind are skipped.
    """
    root = as_path(existing_path(root_dir))
    if not root.is_dir():
        raise NotADirectoryError(f"root_dir must be a folder, but {root} is a file.")
    endings = tuple(ending.lower().lstrip("*") for ending in to_list(file_extension))
    found, others = {}, set()
    listed = _listed(root, recursive) if isinstance(root, RemotePath) else _walk(str(root), "", recursive, frozenset())
    for folder, paths in listed:
        if kept := [path for path in paths if not endings or path.lower().endswith(endings)]:
            found[folder] = kept
        else:
            others |= {os.path.splitext(path)[1] for path in paths}
    if not found:
        if others:
            raise DataError(f"{root} has no files that end in {file_extension!r}. Its files end in {sorted(others)}.")
        hint = "" if recursive else " To look in its subfolders, pass recursive_search=True."
        raise DataError(f"{root} has no files, so the data set would be empty.{hint}")
    return as_text(root), dict(sorted(found.items()))


def _listed(root: RemotePath, recursive: bool) -> Iterable[tuple[str, list[str]]]:
    """What `_walk` gives, from one listing of a store."""
    folders: dict[str, list[str]] = {}
    for name in files_under(root):
        if (recursive or "/" not in name) and not any(map(_is_clutter, name.split("/"))):
            folders.setdefault(name.rpartition("/")[0], []).append(as_text(root / name))
    return folders.items()


def _walk(path: str, name: str, recursive: bool, above: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
    real = os.path.realpath(path)
    if real in above:  # A link back to a folder that holds it.
        return
    with os.scandir(path) as scan:
        entries = [entry for entry in scan if not _is_clutter(entry.name)]
    yield name, sorted(entry.path for entry in entries if not entry.is_dir())
    for entry in entries:
        if recursive and entry.is_dir():
            yield from _walk(entry.path, f"{name}/{entry.name}" if name else entry.name, True, above | {real})


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER or name.endswith(":Zone.Identifier")
