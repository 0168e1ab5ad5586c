"""A TorchEstimator worker's peak memory with ten times the Parquet rows, beside the same table in memory. Linux only.

    python benchmark/parquet_memory.py [--rows 500000] [--workers 2]

A row is 32 float32 features and a label. Each table is one file with pyarrow's default row groups, of 2**20 rows.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from fe.distribute import TorchEstimator
from fe.trace import Trace

WIDTH, GROUP = 32, 1 << 20


class PeakMemory(Trace):
    """Leaves each worker's peak resident memory, in MiB, in a file of its own."""

    every_worker = True

    def on_end(self, data) -> None:
        kilobytes = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        with tempfile.NamedTemporaryFile("w", dir=self.system.info["peaks"], delete=False) as file:
            file.write(str(int(kilobytes) / 1024))


def write(path: Path, rows: int) -> None:
    draws = np.random.default_rng(0)
    schema = pa.schema({"x": pa.list_(pa.float32(), WIDTH), "y": pa.float32()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, GROUP):
            x = draws.random((min(GROUP, rows - start), WIDTH), np.float32)
            writer.write_table(
                pa.table([pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH), x.mean(1)], schema=schema)
            )


def peak(estimator: TorchEstimator, data: object, rows: int) -> float:
    with tempfile.TemporaryDirectory() as peaks:
        [epoch] = estimator.fit(data, info={"peaks": peaks})
        if epoch["num_samples"] != rows:
            raise RuntimeError(f"The epoch had {epoch['num_samples']} rows, not {rows}.")
        return max(float(path.read_text()) for path in Path(peaks).iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    model, sizes = torch.nn.Linear(WIDTH, 1), (arguments.rows, 10 * arguments.rows)
    estimator = TorchEstimator(
        arguments.workers,
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        torch.nn.MSELoss,
        label_column="y",
        batch_size=16_384,
        traces=PeakMemory(),
        resources_per_worker={"CPU": 1},  # So that one worker is a new process too.
    )
    with estimator, tempfile.TemporaryDirectory() as folder:
        paths = {rows: Path(folder, f"{rows}.parquet") for rows in sizes}
        for rows, path in paths.items():
            write(path, rows)
        print(f"| data | peak with {sizes[0]:,} rows | peak with {sizes[1]:,} rows | ratio |\n|---|---|---|---|")
        for name, load in (("Parquet, streamed", str), ("Arrow table in memory", pq.read_table)):
            small, large = (peak(estimator, load(path), rows) for rows, path in paths.items())
            print(f"| {name} | {small:.0f} MiB | {large:.0f} MiB | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    main()
