"""Whether `fe` keeps its speed and memory over 20,000 steps, on each framework. Linux only.

    python benchmark/long_run.py [--frameworks torch tf] [--workload mlp]

The framework's plain loop takes turns with it in another process. A change in the machine's speed moves both, so the
column to read for speed is their ratio.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # Measure this checkout, whatever is installed.

from race import flags, report
from race.runners import PLAIN, RUNNERS
from race.turns import Run, race
from race.workloads import WORKLOADS, Workload

_FE = {"torch": "fe", "tf": "fe-tf"}


def print_course(workload: Workload, ours: Run, plain: Run) -> None:
    line = "{:>12}{:>12}{:>10}{:>14}".format
    print(line("step", "samples/s", "to plain", "resident MiB"))
    rows = []
    for epoch, (seconds, theirs, memory) in enumerate(zip(ours.seconds, plain.seconds, ours.resident_mib, strict=True)):
        speed = (workload.steps - (epoch == 0)) * workload.batch_size / seconds  # The very first step is not timed.
        rows.append((speed, theirs / seconds, memory))
        print(line(f"{(epoch + 1) * workload.steps:,}", f"{speed:,.0f}", f"{theirs / seconds:.2f}", f"{memory:.1f}"))
    print(line("last / first", *(f"{last / first:.3f}" for last, first in zip(rows[-1], rows[0], strict=True))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frameworks", nargs="+", choices=_FE, default=_FE, help="default: both")
    parser.add_argument("--workload", choices=("mlp", "lenet"), default="mlp", help="default: %(default)s")
    parser.add_argument("--steps", type=flags.count, default=20_000, help="default: %(default)s")
    parser.add_argument("--every", type=flags.count, default=2000, help="steps in a row (default: %(default)s)")
    args = parser.parse_args()
    epochs, rest = divmod(args.steps, args.every)
    if rest or min(epochs, args.every) < 2:
        parser.error("--every must be 2 or more, and --steps a multiple of it, at least double")

    workload, status = dataclasses.replace(WORKLOADS[args.workload], steps=args.every), 0
    report.print_machine(report.machine())
    for framework in args.frameworks:
        print(f"\n{workload.name}, fe on {framework}", flush=True)
        names = (_FE[framework], PLAIN[framework])
        runs = race(workload, [RUNNERS[name] for name in names], epochs)
        if failed := report.errors(runs):
            report.print_errors(failed)
            status = 1
        else:
            print_course(workload, *(runs[name][0] for name in names))
            report.print_disturbance(report.stray_cores(runs))
    return status


if __name__ == "__main__":
    sys.exit(main())
