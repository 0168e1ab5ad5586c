"""Training speed of `fe` beside hand-written loops, Lightning, Ignite and Keras `fit`, on the CPU. Linux only.

    pip install -e ".[benchmark]"
    python benchmark/training.py
    python benchmark/training.py --workloads mlp --runners fe tuned --generations 1

A machine's speed drifts, so the runners take turns. Each lives in its own process and trains for one short epoch, a
slice, while the others sleep. A round is one slice of each, and ratios are taken within a round. The first slice is not
timed. Processes differ too, so all this is repeated with a new generation of them.

Runners on torch: plain (a loop on a DataLoader), tuned (whole-batch indexing, channels-last, fused Adam, mallopt),
lightning, ignite and fe. On TensorFlow: tape (a tf.function with a GradientTape), keras and fe-tf. A name that ends in
-32 has steps_per_execution=32. None logs, evaluates or saves checkpoints.

Accuracy is on held-out samples after these few steps: it shows that the runners learn alike. resnet9 needs more --steps
to get above chance. The time to the first step counts from the start of Python.

The exit status is 1 if a runner failed; a missed target is only printed.
"""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # Measure this checkout, whatever is installed.

from race import flags, report
from race.runners import RUNNERS
from race.turns import race
from race.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="of %(choices)s")
    add("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, metavar="NAME", help="of %(choices)s")
    add("--rounds", type=flags.count, default=4, help="timed slices of each process (default: %(default)s)")
    add("--generations", type=flags.count, default=2, help="processes of each runner (default: %(default)s)")
    add("--steps", type=flags.count, help="steps in a slice (default: each workload's own)")
    add("--json", type=flags.output_file, metavar="FILE", help="also write the figures, and each slice's, here")
    args = parser.parse_args()
    chosen = [runner for runner in RUNNERS.values() if runner.name in args.runners]
    entries = {name: [runner for runner in chosen if name in runner.workloads] for name in args.workloads}
    if not any(entries.values()):
        parser.error("; ".join(f"{runner.name} runs only {' and '.join(runner.workloads)}" for runner in chosen))

    started, summaries = time.monotonic(), {}
    results = {"machine": report.machine(), "rounds": args.rounds, "generations": args.generations}
    report.print_machine(results["machine"])
    for name, runners in entries.items():
        if runners:
            workload = dataclasses.replace(WORKLOADS[name], steps=args.steps or WORKLOADS[name].steps)
            summaries[name] = report.summarize(workload, race(workload, runners, 1 + args.rounds, args.generations))
            report.print_runners(name, summaries[name])
            if args.json:
                args.json.write_text(json.dumps({"version": 1, **results, "workloads": summaries}, indent=1) + "\n")
    report.print_targets([target for summary in summaries.values() for target in summary["targets"]])
    print(f"\n{args.generations} x {args.rounds} rounds in {time.monotonic() - started:.0f} s")
    return int(any(summary["errors"] for summary in summaries.values()))


if __name__ == "__main__":
    sys.exit(main())
