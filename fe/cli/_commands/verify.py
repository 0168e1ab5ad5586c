"""`fe verify DIR`."""

import argparse
import os
from collections.abc import Mapping

from fe._core.files import PREVIOUS, Location, as_path, as_text, is_uri
from fe._core.previous import set_aside_since
from fe._core.secrets import MASK
from fe._report.document import printable
from fe._report.hashes import FileHashes
from fe._report.record import FILES, PDF, RECORD, Record, check_files, folder_of, hash_file, latest_runs, read_record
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
        faults |= {} if latest_runs(record)[-1]["status"] == "running" else {PDF: "missing"}
    wrong = [f"report file {folder / name}: {fault}" for name, fault in faults.items()]
    _show("report", sum((folder / name).exists() or name in faults for name in FILES), wrong)
    if record is None or RECORD in faults:
        print(f"The files that {RECORD} names were not checked, as it cannot be relied on.")
        return 1
    for kind, files in _named_files(record).items():
        found = _compare(kind, files, record, folder)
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


def _compare(kind: str, files: list[tuple[str, str]], record: Record, here: Location) -> list[str]:
    places = {path: _place(path, record, here) for path, _ in files}
    actual = FileHashes().of(map(as_text, places.values()))
    return [
        f"{kind} file {places[path]}: {'changed' if found else 'missing or unreadable'}"
        for path, digest in files
        if (found := actual[as_text(places[path])]) != digest
    ]


def _place(path: str, record: Record, here: Location) -> Location:
    """Where to look for a file of the report in `here`. Weights that a later run has set aside are in `previous`."""
    then = record["folder"]
    if str(here) != then and here.parent.name == PREVIOUS and here.name.isdecimal():
        here = here.parent.parent
    place = _moved(path, then, here)
    if path not in record["saved"]:
        return place
    return set_aside_since(place, record.get("saved_after", {}).get(path, 0)) or place


def _moved(path: str, then: str, here: Location) -> Location:
    """Where a file lies from the report, if the two were moved together, or else where it was."""
    root = "/".join(then.split("/")[:3]) if is_uri(then) else ""
    recorded = as_path(path.replace(f"://{MASK}@", "://"))  # The library has to find the credentials.
    if is_uri(path) != bool(root) or (root and not path.startswith(f"{root}/")) or (then == str(here) and not root):
        return recorded
    try:
        relative = os.path.relpath(path.removeprefix(root), then.removeprefix(root) or "/")
    except ValueError:  # On another drive.
        return recorded
    moved = here / relative.replace(os.sep, "/") if is_uri(here) else as_path(os.path.normpath(f"{here}/{relative}"))
    return moved if not relative.startswith(os.pardir) or moved.exists() else recorded


def _followed(record: Record, here: Location) -> Record:
    """The record with the weights and the script that were just checked, which may have moved with the report."""
    code = record["code"]
    saved = {as_text(_place(path, record, here)): digest for path, digest in record["saved"].items()}
    if code and code["script"] and (script := as_text(_place(code["script"], record, here))) != code["script"]:
        command = [script if word == code["script"] else word for word in code["command"]]
        code = {**code, "command": command, "directory": as_text(_place(code["directory"], record, here))}
    return {**record, "saved": saved, "code": code}


def _show(kind: str, count: int, wrong: list[str]) -> None:
    for line in wrong:
        print(printable(line))
    print(f"{kind}: {count - len(wrong)} of {count} files match" if count else f"{kind}: the report names no file")
