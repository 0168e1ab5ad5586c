"""`fe verify DIR`."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from fe._core.files import Location, as_path, as_text, files_under
from fe._core.secrets import same_hash
from fe._report import chain
from fe._report.document import printable
from fe._report.hashes import FileHashes, is_hidden
from fe._report.leakage_pages import all_findings
from fe._report.record import (
    FILES,
    PDF,
    RECORD,
    SIGNATURE,
    Record,
    check_files,
    folder_of,
    hash_file,
    latest_runs,
    read_record,
)
from fe._report.rerun import obstacle, rerun
from fe._report.shipped import read_shipped
from fe._report.signing import check_signature


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", metavar="DIR", help="the save_path of a Traceability trace")
    parser.add_argument(
        "--bundle",
        metavar="FILE",
        action="append",
        default=[],
        help="a bundle or ONNX file that must be an export of this report, with the tested weights",
    )
    parser.add_argument("--key", metavar="PUBLIC", type=Path, help="the public key whose owner must have signed it")
    parser.add_argument(
        "--rerun",
        action="store_true",
        help="also train again and compare the final weights; this runs the command in the record, so trust it first",
    )


def run(args: argparse.Namespace) -> int:
    """List each file that is not as the report says. The code is 1 if there is any."""
    folder = folder_of(args.folder)
    bundles = {as_path(path).absolute(): hash_file(path) for path in args.bundle}
    record, wrong = check_chain(folder, bundles)
    if record is None:
        return 1
    if args.key:
        fault = check_signature(record, folder, args.key, {digest: path for path, digest in bundles.items() if digest})
        wrong += [fault] if fault else []
        print(printable(f"signature {folder / SIGNATURE}: {fault}" if fault else f"signature: made with {args.key}"))
    elif (folder / SIGNATURE).exists():
        print("The signature was not checked. Pass --key for that.")
    for path in chain.replaced_exports(record, folder):  # As after an export that was killed before it was recorded.
        print(line := printable(f"export file {path}: set aside for another, which the report does not vouch for"))
        wrong += [line] * bool(args.key)
    if names := chain.strays(record, folder):
        print(printable(f"These files are not of this report, which does not vouch for them: {', '.join(names)}"))
    if unchecked := [entry["label"] for entry in record["data"] if not entry["files"]]:
        print(printable(f"No files are known for this data, so only --rerun checks it: {', '.join(unchecked)}"))
    if record["fit"] and record["fit"]["status"] not in ("completed", "stopped"):
        print("The report is of a training that did not finish.")
    if failed := sum(bool(test.get("failures")) for test in chain.completed_tests(record)):
        print(f"The report says that {failed} of its {len(chain.completed_tests(record))} tests failed a requirement.")
    if chain.foreign_now(record):
        print("The report says that the tested weights are none that its training ended with or saved.")
    if all_findings(record):
        print("The report says that data leakage was found.")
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


def check_chain(folder: Location, bundles: Mapping[Location, str | None] = {}) -> tuple[Record | None, list[str]]:
    """Print and return the differences, and the record if it can be relied on. `bundles` maps files to hashes."""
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
    _show("report", sum((folder / name).exists() or name in faults for name in FILES if name != SIGNATURE), wrong)
    if record is None or RECORD in faults:
        print(f"The files that {RECORD} names were not checked, as it cannot be relied on.")
        return None, wrong
    copies = {digest: path for path, digest in bundles.items() if digest}
    for kind, files in _named_files(record, folder).items():
        if kind == "export":  # One that was shipped need not be where it was written.
            files = [(place if place.exists() else copies.get(digest, place), digest) for place, digest in files]
        found = _compare(kind, files)
        _show(kind, len(files), found)
        wrong += found
    found = [*_added_files(record, folder), *_check_exports(record, folder, bundles)]
    for line in found:
        print(printable(line))
    return record, wrong + found


def _named_files(record: Record, here: Location) -> dict[str, list[tuple[Location, str]]]:
    """The place and hash of each file that the record names. One that changed between training and testing has two."""
    code: list[Record] = [
        record["code"]["files"] if record["code"] else {},
        *(run["code"] for run in record["evaluations"]),
    ]
    read = {
        kind: [(chain.moved(path, record["folder"], here), digest) for one in some for path, digest in one.items()]
        for kind, some in {"code": code, "data": [entry["files"] for entry in _data_sets(record)]}.items()
    }
    written = {
        kind: [(chain.place_of(link, here), link["sha256"]) for link in links]
        for kind, links in chain.links_of(record).items()
    }
    return {kind: list(dict.fromkeys(files)) for kind, files in (read | written).items()}


def _data_sets(record: Record) -> list[Record]:
    return [*record["data"], *(entry for run in record["evaluations"] for entry in run["data"] or ())]


def _compare(kind: str, files: list[tuple[Location, str]]) -> list[str]:
    actual = FileHashes().of(as_text(place) for place, _ in files)
    return [
        f"{kind} file {place}: {'changed' if found else 'missing or unreadable'}"
        for place, digest in files
        if not same_hash(found := actual[as_text(place)], digest)
    ]


def _added_files(record: Record, here: Location) -> list[str]:
    """The files that are new in a folder which a sample names."""
    added = []
    for entry in (entry for entry in _data_sets(record) if entry.get("folders")):
        known = {str(chain.moved(path, record["folder"], here)) for path in entry["files"]}
        for folder in (chain.moved(path, record["folder"], here) for path in entry["folders"]):
            files = (folder / name for name in files_under(folder) if not is_hidden(name))
            added += [f"data file {file}: added" for file in files if str(file) not in known]
    return list(dict.fromkeys(added))


def _check_exports(record: Record, here: Location, bundles: Mapping[Location, str | None]) -> list[str]:
    """What is wrong with the weights in the report's exports, and with the `bundles` that should be among those."""
    exports, wrong = {link["sha256"]: link for link in record.get("exports", ())}, []
    files = {chain.place_of(link, here): link for link in chain.latest_exports(record)}
    files = {place: link for place, link in files.items() if hash_file(place) == link["sha256"]}
    for path, digest in bundles.items():
        if digest in exports:
            files[path] = exports[digest]
        else:
            wrong.append(f"bundle {path}: {'not an export of this report' if digest else 'missing or unreadable'}")
    for place, link in files.items():
        try:
            fault = chain.untested(read_shipped(place), link, record)
        except (ValueError, ImportError) as error:
            wrong.append(f"export file {place}: its weights cannot be read. {error}")
            continue
        holds = "it holds the tested weights" + ", which failed a requirement" * chain.has_failed(link, record)
        line = f"export file {place}: {fault or holds}"
        if fault and (chain.completed_tests(record) or place in bundles):
            wrong.append(line)
        else:
            print(printable(line))
    return wrong


def _followed(record: Record, here: Location) -> Record:
    """The record with the weights and the script that were just checked, which may have moved with the report."""
    code, then = record["code"], record["folder"]
    saved = {as_text(chain.place_of(link, here)): link["sha256"] for link in chain.links_of(record)["weights"]}
    if code and code["script"] and (script := as_text(chain.moved(code["script"], then, here))) != code["script"]:
        command = [script if word == code["script"] else word for word in code["command"]]
        code = {**code, "command": command, "directory": as_text(chain.moved(code["directory"], then, here))}
    return {**record, "saved": saved, "code": code}


def _show(kind: str, count: int, wrong: list[str]) -> None:
    for line in wrong:
        print(printable(line))
    print(f"{kind}: {count - len(wrong)} of {count} files match" if count else f"{kind}: the report names no file")
