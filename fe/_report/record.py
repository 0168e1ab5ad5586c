"""A report's folder: the record, its two pages, its bill of materials, and the checksums that tie them together."""

import hashlib
import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fe._core.files import (
    Location,
    PathLike,
    as_path,
    found_in,
    inherit_permissions,
    move_file,
    sha256_of,
    sync,
    write_file,
)
from fe._core.formats import check_format
from fe._core.previous import Previous

Record = dict[str, Any]

FORMAT = 2
RECORD, HTML, PDF, SUMS = "record.json", "report.html", "report.pdf", "SHA256SUMS"
BOM, SIGNATURE = "bom.cdx.json", "model.sig"
FILES = (RECORD, HTML, PDF, BOM, SUMS, SIGNATURE)

_KIND = "fe-traceability"
_SUM = re.compile(rb"([0-9a-f]{64})  (record\.json|report\.html|report\.pdf|bom\.cdx\.json)")
_LISTED = (RECORD, HTML, PDF, BOM)
_NEXT = ".next-"
"""What the names of a report's new files start with, until all of them are whole."""


def now() -> str:
    """The time in UTC, as ISO text."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def hash_file(path: PathLike | Location) -> str | None:
    """The SHA-256 of a regular file, or None if there is none to read."""
    try:
        found = as_path(path)
        return sha256_of(found) if found.is_file() else None
    except (OSError, ValueError):
        return None


def new_record(folder: Location) -> Record:
    """A record with every part, each empty."""
    return {
        "format": _KIND,
        "format_version": FORMAT,
        "folder": str(folder),
        **dict.fromkeys(("name", "fit", "seed", "card", "code", "git", "leakage")),
        **{name: {} for name in ("settings", "history", "graphs", "extra_objects", "packages", "machine", "saved")},
        **{name: [] for name in ("evaluations", "resumes", "phases", "parts", "models", "data", "skipped", "problems")},
    }


def encode(record: Record) -> bytes:
    """The bytes of record.json. A file name that is not valid Unicode survives as JSON escapes."""
    return (json.dumps(record, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode(errors="backslashreplace")


def folder_of(path: PathLike) -> Location:
    """The folder of a report that is given by that folder or by a file in it, ready to be read."""
    found = as_path(path).absolute()
    folder = found.parent if found.is_file() else found
    finish_writing(folder)
    if not any((folder / name).exists() for name in (RECORD, SUMS)):
        problem = f"holds no {RECORD}" if folder.exists() else "does not exist"
        inside = next((f" Did you mean {path.parent}?" for path in found_in(folder, f"*/{RECORD}")), "")
        raise ValueError(f"{folder} {problem}. Give the folder that was Traceability's save_path.{inside}")
    return folder


def read_record(path: Location) -> Record:
    """A record file of any format so far, even one that an editor saved again."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged, as it is not JSON: {error}.") from None
    if not isinstance(record, dict) or record.get("format") != _KIND:
        raise ValueError(f"{path} was not written by Traceability.")
    check_format(str(path), "record", record.get("format_version"), FORMAT)
    if missing := sorted(new_record(path).keys() - record.keys()):
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return record


def write_files(folder: Location, contents: dict[str, bytes]) -> None:
    """Replace the report in `folder` by all these files or by none, and list their checksums as `sha256sum` does.

    They are written under other names first, the checksums last. From then on, `finish_writing` can do the rest. A
    signed report is set aside first, as its signature does not hold for the new one.
    """
    finish_writing(folder)
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in contents.items())
    try:
        for name, data in contents.items():
            _write_next(folder, name, data)
        if (folder / SIGNATURE).exists():
            Previous().copy(folder / name for name in FILES)
        _write_next(folder, SUMS, sums.encode())
    except BaseException:
        with suppress(OSError):
            for name in () if (folder / f"{_NEXT}{SUMS}").exists() else _LISTED:
                (folder / f"{_NEXT}{name}").unlink(missing_ok=True)
        raise
    finish_writing(folder)


def _write_next(folder: Location, name: str, data: bytes) -> None:
    path, staged = folder / name, folder / f"{_NEXT}{name}"
    write_file(staged, data)
    if isinstance(path, Path) and isinstance(staged, Path):
        with suppress(OSError):  # There is no earlier file, or the mount has no permissions.
            inherit_permissions(path, staged)


def finish_writing(folder: Location) -> None:
    """Put a report's new files in place, if all were written. The process that wrote them may have been killed."""
    try:
        listed = {match[2].decode() for match in _SUM.finditer((folder / f"{_NEXT}{SUMS}").read_bytes())}
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in (SIGNATURE, *_LISTED, SUMS):
        if name in listed or name == SUMS:
            with suppress(FileNotFoundError):  # It is in place already.
                move_file(folder / f"{_NEXT}{name}", folder / name)
        else:
            for path in (folder / name, folder / f"{_NEXT}{name}"):
                path.unlink(missing_ok=True)
    if isinstance(folder, Path):
        sync(folder)


def set_aside(folder: Location, previous: Previous) -> None:
    """Move the report in `folder` to `previous`. At any moment, one of the two places has all of it."""
    finish_writing(folder)
    previous.copy(folder / name for name in FILES)
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def check_files(folder: Location) -> dict[str, str]:
    """What is wrong with each of the report's own files that is not as it was written."""
    if not (folder / SUMS).is_file():
        return {SUMS: "missing"}
    *lines, rest = (folder / SUMS).read_bytes().split(b"\n")
    found = [_SUM.fullmatch(line) for line in lines]
    listed = {match[2].decode(): match[1].decode() for match in found if match}
    faults = {SUMS: "damaged"} if rest or not all(found) else {}
    for name in _LISTED:
        actual = hash_file(folder / name)
        if actual != listed.get(name) or (name == RECORD and not actual):
            faults[name] = "missing" if not actual else f"does not match {SUMS}"
    return faults


def latest_runs(record: Record) -> list[dict[str, Any]]:
    """The training, and the last `evaluate` or `test` after it, as far as there are any."""
    return [run for run in (record["fit"], *record["evaluations"][-1:]) if run and not run.get("outdated")]


def final_metrics(record: Record) -> dict[str, dict[str, Any]]:
    """The last value of each key, by mode. A later `evaluate` or `test` wins over the training's own."""
    values = {
        mode: {key: points[-1][1] for key, points in keys.items() if points and key != "epoch"}
        for mode, keys in record["history"].items()
    }
    for run in (run for run in record["evaluations"] if not run.get("outdated")):
        values[run["mode"]] = {**values.get(run["mode"], {}), **run["metrics"]}
    return {mode: keys for mode, keys in values.items() if keys}
