"""How the workers' private memory and an epoch's time grow with the number of rows. Linux only.

    python benchmark/loader_scale.py [--rows 1000000]

Each row is a file's path, which an op reads as text. No file is opened, so the loader is all that is measured.
"""

import argparse
import gc
import time
from pathlib import Path

import fe
from fe.dataset import NumpyDataset
from fe.op.numpyop import LambdaOp


class PathList:
    """A user's data set around a Python list, which is the kind that grows in forked workers."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict:
        return {"x": self.paths[index]}


def private_megabytes() -> float:
    """The private memory of this process's children."""
    total = 0
    for task in Path("/proc/self/task").iterdir():
        for child in (task / "children").read_text().split():
            lines = Path(f"/proc/{child}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))
    return total / 1024


def measure(make, rows: int) -> tuple[float, float, float]:
    """The seconds of an epoch, and the workers' memory early in it and at its end."""
    gc.collect()  # This ends the workers of the previous Pipeline.
    data = make([f"/data/images/class_{row % 1000:04d}/image_{row:08d}.jpg" for row in range(rows)])
    pipeline = fe.Pipeline(data, batch_size=256, ops=LambdaOp(len, "x", "length"), num_process=2)
    start = time.perf_counter()
    with pipeline("train") as loader:
        for step, _ in enumerate(loader, 1):
            if step == min(8, len(loader)):
                early = private_megabytes()
        return time.perf_counter() - start, early, private_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the smaller is a tenth of it")
    rows = parser.parse_args().rows
    print(f"{'data set':<14}{'rows':>10}{'seconds':>9}{'x time':>8}{'MB early':>10}{'MB at end':>11}{'growth':>8}")
    for name, make in {"NumpyDataset": lambda paths: NumpyDataset({"x": paths}), "Python list": PathList}.items():
        base = None
        for size in (rows // 10, rows):
            seconds, early, late = measure(make, size)
            base = base or seconds
            print(
                f"{name:<14}{size:>10}{seconds:>9.2f}{seconds / base:>8.1f}{early:>10.1f}{late:>11.1f}"
                f"{late / early - 1:>8.1%}"
            )


if __name__ == "__main__":
    main()
