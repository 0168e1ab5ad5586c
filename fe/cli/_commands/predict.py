"""`fe predict BUNDLE INPUT --out FILE`."""

import argparse
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fe._core.files import as_path
from fe.cli._errors import UsageError

_FORMATS = (".csv", ".parquet", ".npz")


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("bundle", metavar="BUNDLE", help="a file that estimator.export wrote")
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="a folder of images or volumes, one of those, or a CSV, Parquet, .npy or .npz file",
    )
    parser.add_argument(
        "--out", metavar="FILE", required=True, help=f"where to write: {', '.join(_FORMATS)}, or a folder for volumes"
    )
    parser.add_argument("--keys", metavar="KEY", nargs="+", help="the keys to predict (default: all)")
    parser.add_argument("--keep", metavar="KEY", nargs="+", help="columns of INPUT to copy, such as an id")
    parser.add_argument("--batch-size", "--batch_size", metavar="N", type=int, help="default: as in training")
    parser.add_argument(
        "--trust-code",
        "--trust_code",
        action="store_true",
        help="import the code that the bundle names, from the current folder or PYTHONPATH",
    )


def run(args: argparse.Namespace) -> int:
    """Predict, and write the results. The file appears only once it is whole."""
    out = as_path(args.out)
    as_volumes = out.suffix.lower() not in _FORMATS
    wrong = UsageError(
        f"--out takes a file that ends in {', '.join(_FORMATS)}, or for volumes a folder, but got {out}."
    )
    is_folder = out.is_dir() or (not out.exists() and (not out.suffix or args.out.endswith("/")))
    if as_volumes != is_folder:
        raise wrong
    if as_volumes and args.keep:
        raise UsageError("--keep copies columns into a table, but --out is a folder for volumes. Leave it out.")
    for source in map(as_path, (args.input, args.bundle)):
        are_here = isinstance(out, Path) and isinstance(source, Path) and out.exists() and source.exists()
        if os.path.samefile(str(out), str(source)) if are_here else out == source:
            raise UsageError(f"--out would overwrite {source}. Give it another name.")
    if args.batch_size is not None and args.batch_size < 1:
        raise UsageError(f"--batch-size must be at least 1, but got {args.batch_size}.")
    if args.trust_code:
        importlib.import_module("fe.compat")
        sys.path.append(os.getcwd())

    from fe._inference import load
    from fe._inference.results import write

    bundle = load(args.bundle, args.trust_code)
    if as_volumes and not bundle.reads_volumes:
        raise wrong
    parts = bundle.predict(args.input, args.keys, args.keep, args.batch_size, stream=True)
    if as_volumes:
        count = sum(len(part.to_volumes(args.out, args.keys)) for part in parts)
        print(f"Wrote {count} volume{'s' * (count != 1)} to {out}.")
        return 0
    rows = 0

    def counted() -> Iterator[Any]:
        nonlocal rows
        for part in parts:
            rows += len(next(iter(part.values())))
            yield part

    write(counted(), out)
    print(f"Wrote {rows} row{'s' * (rows != 1)} to {out}.")
    return 0
