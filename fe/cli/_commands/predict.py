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
        "input", metavar="INPUT", help="a folder of images, an image, or a CSV, Parquet, .npy or .npz file"
    )
    parser.add_argument("--out", metavar="FILE", required=True, help=f"where to write: {', '.join(_FORMATS)}")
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
    if out.suffix.lower() not in _FORMATS or out.is_dir():
        raise UsageError(f"--out takes a file that ends in {', '.join(_FORMATS)}, but got {out}.")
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

    parts = load(args.bundle, args.trust_code).predict(args.input, args.keys, args.keep, args.batch_size, stream=True)
    rows = 0

    def counted() -> Iterator[Any]:
        nonlocal rows
        for part in parts:
            rows += len(next(iter(part.values())))
            yield part

    write(counted(), out)
    print(f"Wrote {rows} row{'s' * (rows != 1)} to {out}.")
    return 0
