"""Time CSVDataset beside pandas.read_csv on tables of several kinds. Each figure is the least CPU time of three.

Usage: python benchmark/csv_reading.py [ROWS]
"""

import csv
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from fe.dataset import CSVDataset


def tables(rows):
    """Each table's name, the table, and the arguments by which it is written."""
    rng = np.random.default_rng(0)
    floats = {f"x{place}": rng.normal(size=rows).round(6) for place in range(8)}
    labels = rng.integers(0, 10, rows)
    yield "numeric", pd.DataFrame({**floats, "y": labels}), {}
    yield "whole numbers", pd.DataFrame(rng.integers(0, 256, (rows, 8))).add_prefix("x"), {}
    mixed = pd.DataFrame(
        {
            "id": np.arange(rows),
            "file": [f"images/{row}.png" for row in range(rows)],
            "city": rng.choice(["Oslo", "Zürich", "Lima", "Washington, D.C."], rows),
            "age": np.where(rng.random(rows) < 0.1, np.nan, floats["x0"]),
            "score": floats["x1"],
            "smokes": labels < 3,
            "y": labels,
        }
    )
    yield "mixed with text", mixed, {}
    yield "mixed, with gaps in the text", mixed.assign(city=mixed.city.mask(labels == 0)), {}
    yield "mixed, all in quotes", mixed, {"quoting": csv.QUOTE_ALL}


def seconds(read, path):
    start = time.process_time()
    read(path)
    return time.process_time() - start


def main(rows=1_000_000):
    print(f"| {rows:,} rows | pandas.read_csv | CSVDataset | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, table, options in tables(rows):
            table.to_csv(path, index=False, **options)
            theirs, ours = np.min([[seconds(read, path) for read in (pd.read_csv, CSVDataset)] for _ in range(3)], 0)
            print(f"| {name} | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
