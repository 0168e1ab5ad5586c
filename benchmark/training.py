"""Training speed of `fe` beside hand-written loops, Lightning, Ignite, Keras `fit` and JAX, on the CPU. Linux only.

    pip install -e ".[benchmark]"
    python benchmark/training.py
    python benchmark/training.py --headline
    python benchmark/training.py --workloads mlp --runners fe tuned --generations 1

A machine's speed drifts, so the runners take turns. Each lives in its own process and trains for one short epoch, a
slice, while the others sleep. A round is one slice of each, and ratios are taken within a round. The first slice is not
timed. Processes differ too, so all this is repeated with a new generation of them.

Workloads: mlp, lenet and resnet9 classify. transformer is a language model of characters, with AdamW in two groups,
clipping and a schedule. gan has two models. loop refines a state until a predicate ends that.

Runners on torch: plain (a loop on a DataLoader), tuned (whole-batch indexing, channels-last, fused Adam, mallopt),
by-hand (the step as one Inductor graph), lightning, ignite and fe. On TensorFlow: tape (a tf.function with a
GradientTape), keras and fe-tf. On JAX: jax (a call for each step) and jax-scan (one for the epoch). In a name, -c means
compiled, and -32 steps_per_execution=32. None logs, evaluates or saves checkpoints.

The score is the accuracy on held-out samples after these few steps, or for the GAN how its mean image correlates with
theirs: it shows that the runners learn alike. resnet9 needs more --steps to get above chance. The time to the first
step counts from the start of Python, for each generation. The first compiles with an empty cache, which the next uses.

The exit status is 1 if a runner failed; a missed target is only printed.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # Measure this checkout, whatever is installed.

from race import flags, report
from race.runners import HEADLINE, RUNNERS, Runner
from race.turns import races
from race.workloads import WORKLOADS, Workload

from fe._core.cores import cpu_count


def parse() -> tuple[argparse.Namespace, dict[Workload, list[Runner]]]:
    """The arguments, and who runs on each workload."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="of %(choices)s")
    add("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, metavar="NAME", help="of %(choices)s")
    add("--headline", action="store_true", help="only those of the main targets, all started together: 10 GiB")
    add("--rounds", type=flags.count, help="timed slices of each process (default: 4, or 10 with --headline)")
    add("--generations", type=flags.count, help="processes of each runner (default: 2, or 1 with --headline)")
    add("--steps", type=flags.count, help="steps in a slice (default: each workload's own)")
    add("--cache", type=Path, metavar="FOLDER", help="keep compiled code here (default: start with none)")
    add("--json", type=flags.output_file, metavar="FILE", help="also write the figures, and each slice's, here")
    args = parser.parse_args()
    args.rounds, args.generations = args.rounds or (4, 10)[args.headline], args.generations or (2, 1)[args.headline]
    chosen, entries = [runner for runner in RUNNERS.values() if runner.name in args.runners], {}
    for name in args.workloads:
        compared = {one for target in HEADLINE if target.workload == name for one in (target.runner, target.peer)}
        if runners := [one for one in chosen if name in one.workloads and (one.name in compared or not args.headline)]:
            entries[dataclasses.replace(WORKLOADS[name], steps=args.steps or WORKLOADS[name].steps)] = runners
    if not entries:
        listed = "; ".join(f"{runner.name} runs only {' and '.join(runner.workloads)}" for runner in chosen)
        parser.error("no main target compares these runners on these workloads" if args.headline else listed)
    return args, entries


def main() -> int:
    args, entries = parse()
    started, summaries = time.monotonic(), {}
    results = {"machine": report.machine(), "rounds": args.rounds, "generations": args.generations}
    report.print_machine(results["machine"])
    groups = [entries] if args.headline else [{workload: runners} for workload, runners in entries.items()]
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str((args.cache or Path(empty)).resolve())
        for group in groups:
            found = races(group, 1 + args.rounds, args.generations, cpu_count() if args.headline else 1)
            for workload, runs in found.items():
                summaries[workload.name] = report.summarize(workload, runs)
                report.print_runners(workload.name, summaries[workload.name])
            if args.json:
                args.json.write_text(json.dumps({"version": 2, **results, "workloads": summaries}, indent=1) + "\n")
    report.print_targets([target for summary in summaries.values() for target in summary["targets"]])
    print(f"\n{args.generations} x {args.rounds} rounds in {time.monotonic() - started:.0f} s")
    return int(any(summary["errors"] for summary in summaries.values()))


if __name__ == "__main__":
    sys.exit(main())
