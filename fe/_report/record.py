"""A report's folder: the record, its two pages, and the checksums that tie them together."""

import hashlib
import json
import re
from datetime import UTC, datetime
from typing import Any

from fe._core.files import Location, PathLike, as_path, found_in, sha256_of, write_file
from fe._core.formats import check_format

Record = dict[str, Any]

FORMAT = 2
RECORD, HTML, PDF, SUMS = "record.json", "report.html", "report.pdf", "SHA256SUMS"
FILES = (RECORD, HTML, PDF, SUMS)

_KIND = "fe-traceability"
_SUM = re.compile(rb"([0-9a-f]{64})  (record\.json|report\.html|report\.pdf)")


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
    """The folder of a report that is given by that folder or by a file in it."""
    found = as_path(path).absolute()
    folder = found.parent if found.is_file() else found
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
    """Replace the report in `folder` by these files, and list their checksums as `sha256sum` does."""
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in contents.items())
    for name in {HTML, PDF} - contents.keys():
        (folder / name).unlink(missing_ok=True)
    for name, data in {**contents, SUMS: sums.encode()}.items():
        write_file(folder / name, data)


def check_files(folder: Location) -> dict[str, str]:
    """What is wrong with each of the report's own files that is not as it was written."""
    if not (folder / SUMS).is_file():
        return {SUMS: "missing"}
    *lines, rest = (folder / SUMS).read_bytes().split(b"\n")
    found = [_SUM.fullmatch(line) for line in lines]
    listed = {match[2].decode(): match[1].decode() for match in found if match}
    faults = {SUMS: "damaged"} if rest or not all(found) else {}
    for name in (RECORD, HTML, PDF):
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
