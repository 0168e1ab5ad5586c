"""`fe sign DIR --key KEY`."""

import argparse
from pathlib import Path

from fe._report.chain import strays
from fe._report.document import printable
from fe._report.record import SIGNATURE, folder_of, latest_runs
from fe._report.signing import sign
from fe.cli._commands.verify import check_chain


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("folder", metavar="DIR", help="the save_path of a Traceability trace")
    parser.add_argument("--key", required=True, type=Path, help="a private elliptic-curve key, as a PEM file")
    parser.add_argument("--password-file", type=Path, metavar="FILE", help="a file with the password of the key")


def run(args: argparse.Namespace) -> int:
    """Sign a report that verifies. The code is 1 for one that does not."""
    folder = folder_of(args.folder)
    password = args.password_file and args.password_file.read_bytes().rstrip(b"\r\n")
    record, wrong = check_chain(folder)
    if record is None or wrong:
        print("Not signed, as the report does not verify.")
        return 1
    if latest_runs(record)[-1]["status"] == "running":
        print("Not signed, as the run has not ended.")
        return 1
    if names := strays(record, folder):
        print(printable(f"Not signed. First move what is not of this report out of its folder: {', '.join(names)}"))
        return 1
    sign(record, folder, args.key, password)
    print(printable(f"Signed: {folder / SIGNATURE}"))
    return 0
