"""`fe verify DIR`."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from fe._report.document import printable
from fe._report.hashes import FileHashes
from fe._report.record import FILES, PDF, RECORD, Record, check_files, folder_of, hash_file, read_record
from fe._report.rerun import obstacle, rerun


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", metavar="DIR", help="the save_path of a Traceability trace")
    parser.add_argument(
        "--rerun",
        action="store_true",
        help="also train again and compare the final weights; this runs the command in the record, so trust it first",
    )


def run(args: argparse.Namespace) -> int:
    """List each file that is not as the report says. The code is 1 if there is any."""
    folder = folder_of(args.folder)
    faults = check_files(folder)
    try:
        record = read_record(folder / RECORD)
    except (ValueError, OSError):
        if RECORD not in faults:
            raise
        record = None
    if record and RECORD not in faults and not (folder / PDF).exists():
        runs = [run for run in (record["fit"], *record["evaluations"][-1:]) if run]
        faults |= {} if runs[-1]["status"] == "running" else {PDF: "missing"}
    wrong = [f"report file {folder / name}: {fault}" for name, fault in faults.items()]
    _show("report", sum((folder / name).exists() or name in faults for name in FILES), wrong)
    if record is None or RECORD in faults:
        print(f"The files that {RECORD} names were not checked, as it cannot be relied on.")
        return 1
    for kind, files in _named_files(record).items():
        found = _compare(kind, files, Path(record["folder"]), folder)
        _show(kind, len(files), found)
        wrong += found
    if unchecked := [entry["label"] for entry in record["data"] if not entry["files"]]:
        print(printable(f"No files are known for this data, so only --rerun checks it: {', '.join(unchecked)}"))
    if record["fit"] and record["fit"]["status"] not in ("completed", "stopped"):
        print("The report is of a training that did not finish.")
    if args.rerun:
        record = _followed(record, folder)
        reason = "files have changed" if wrong else obstacle(record)
        if reason:
            print(printable(f"Cannot train again: {reason}."))
            return 1
        print(printable(f"Training again: python {' '.join(record['code']['command'])}"), flush=True)
        wrong = [f"rerun: {difference}" for difference in rerun(record, folder)]
        print("\n".join(map(printable, wrong)) or "rerun: the same final weights, bit for bit")
    print(f"Not verified: {len(wrong)} difference{'s' * (len(wrong) > 1)}." if wrong else "Verified.")
    if not wrong:
        print(f"SHA-256 of {RECORD}: {hash_file(folder / RECORD)}")
    return int(bool(wrong))


def _named_files(record: Record) -> dict[str, list[tuple[str, str]]]:
    """Each path and hash that the record holds. A file that changed between training and testing has two."""
    runs = record["evaluations"]
    code = [record["code"]["files"] if record["code"] else {}]
    data = [entry["files"] for entries in (record["data"], *(run["data"] or () for run in runs)) for entry in entries]
    tables: dict[str, list[Mapping[str, str]]] = {
        "code": [*code, *(run["code"] for run in runs)],
        "weights": [record["saved"]],
        "data": data,
    }
    return {kind: list(dict.fromkeys(pair for one in some for pair in one.items())) for kind, some in tables.items()}


def _compare(kind: str, files: list[tuple[str, str]], then: Path, here: Path) -> list[str]:
    places = {path: _place(path, then, here) for path, _ in files}
    actual = FileHashes().of(places.values())
    return [
        f"{kind} file {places[path]}: {'changed' if actual[places[path]] else 'missing or unreadable'}"
        for path, digest in files
        if actual[places[path]] != digest
    ]


def _place(path: str, then: Path, here: Path) -> str:
    """Where to look for a file: where it lies from the report, if the two were moved together, or else where it was."""
    if then == here or (here.parent.name == "previous" and here.parent.parent == then):
        return path
    try:
        moved = os.path.normpath(here / os.path.relpath(path, then))
    except ValueError:  # On another drive.
        return path
    return moved if Path(path).is_relative_to(then) or os.path.exists(moved) else path


def _followed(record: Record, here: Path) -> Record:
    """The record with the weights and the script that were just checked, which may have moved with the report."""
    then, code = Path(record["folder"]), record["code"]
    saved = {_place(path, then, here): digest for path, digest in record["saved"].items()}
    if code and code["script"] and (script := _place(code["script"], then, here)) != code["script"]:
        command = [script if word == code["script"] else word for word in code["command"]]
        code = {**code, "command": command, "directory": _place(code["directory"], then, here)}
    return {**record, "saved": saved, "code": code}


def _show(kind: str, count: int, wrong: list[str]) -> None:
    for line in wrong:
        print(printable(line))
    print(f"{kind}: {count - len(wrong)} of {count} files match" if count else f"{kind}: the report names no file")
