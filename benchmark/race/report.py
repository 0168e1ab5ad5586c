"""Turn runs into figures, and print them."""

import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from statistics import mean, median
from typing import Any

from fe._core.cores import cpu_count
from race.runners import PLAIN, RUNNERS, TARGETS
from race.turns import Run
from race.workloads import Workload

Runs = Mapping[str, Sequence[Run]]

_QUIET_CORES = 0.15
_LIBRARIES = ("torch", "lightning", "pytorch-ignite", "tensorflow", "keras", "jax")


def machine() -> dict[str, Any]:
    """What the figures depend on."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {name: package.version for name in _LIBRARIES for package in metadata.distributions(name=name)}
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": cpu_count(),
        "python": platform.python_version(),
        **found,
    }


def errors(runs: Runs) -> dict[str, str]:
    return {name: run.error for name, group in runs.items() for run in group if run.error}


def stray_cores(runs: Runs) -> float:
    """How many cores other programs used during an average slice."""
    return mean([cores for group in runs.values() for run in group for cores in run.stray_cores] or [0.0])


def summarize(workload: Workload, runs: Runs) -> dict[str, Any]:
    """The figures of the runners that came through. A ratio is taken within each round, and then summarized."""
    failed = errors(runs)
    runs = {name: group for name, group in runs.items() if name not in failed}
    samples = workload.steps * workload.batch_size
    values = {
        "speed": {name: [samples / time for run in group for time in run.seconds[1:]] for name, group in runs.items()},
        "memory": {name: [run.peak_mib for run in group] for name, group in runs.items()},
    }

    def ratio(measure: str, name: str, peer: str) -> dict[str, Any]:
        return _spread(ours / theirs for ours, theirs in zip(values[measure][name], values[measure][peer], strict=True))

    runners = {}
    for name, group in runs.items():
        plain = PLAIN.get(RUNNERS[name].framework)
        runners[name] = {
            "samples_per_second": _spread(values["speed"][name]),
            "to_plain_loop": ratio("speed", name, plain) if plain in runs else None,
            "score": _spread(run.score for run in group),
            "peak_mib": _spread(values["memory"][name]),
            "first_step_seconds": [run.first_step_seconds for run in group if run.first_step_seconds],
        }
    targets = []
    for target in TARGETS:
        if target.workload == workload.name and {target.runner, target.peer} <= runs.keys():
            found = ratio(target.measure, target.runner, target.peer)
            met = found["median"] >= target.bound if target.measure == "speed" else found["median"] <= target.bound
            targets.append({**target._asdict(), "ratio": found, "met": met})
    sizes = {"batch_size": workload.batch_size, "steps": workload.steps}
    return {**sizes, "runners": runners, "targets": targets, "stray_cores": stray_cores(runs), "errors": failed}


def print_machine(facts: Mapping[str, Any]) -> None:
    print(", ".join(f"{key} {value}" for key, value in facts.items()), flush=True)


def print_disturbance(cores: float) -> None:
    if cores > _QUIET_CORES:
        print(f"Other programs used {cores:.2f} cores meanwhile. Take figures on an idle machine.", flush=True)


def print_errors(failed: Mapping[str, str]) -> None:
    for name, error in failed.items():
        print(f"\n{name} FAILED. {error}", flush=True)


def print_runners(name: str, summary: Mapping[str, Any]) -> None:
    print(f"\n{name}: batch {summary['batch_size']}, slices of {summary['steps']} steps")
    line = "{:<12}{:>11}{:>24}{:>10}{:>8}{:>10}{:>16}".format
    print(line("runner", "samples/s", "min to max", "to plain", "score", "peak MiB", "first step, s"))
    for runner, row in summary["runners"].items():
        speed, to_plain = row["samples_per_second"], row["to_plain_loop"]
        cells = (
            f"{speed['median']:,.0f}",
            f"{speed['min']:,.0f} to {speed['max']:,.0f}",
            f"{to_plain['median']:.2f}" if to_plain else "",
            f"{row['score']['median']:.3f}",
            f"{row['peak_mib']['median']:.0f}",
            ", ".join(f"{seconds:.1f}" for seconds in row["first_step_seconds"]),
        )
        print(line(runner, *cells), flush=True)
    print_disturbance(summary["stray_cores"])
    print_errors(summary["errors"])


def print_targets(targets: Sequence[Mapping[str, Any]]) -> None:
    line = "{:<13}{:<8}{:<25}{:>7}{:>15}{:>10}  {}".format
    if targets:
        print("\n" + line("workload", "measure", "ratio of", "median", "min to max", "target", "result"))
    for row in sorted(targets, key=lambda row: row["measure"] == "memory"):
        ratio = row["ratio"]
        cells = (
            f"{row['runner']} / {row['peer']}",
            f"{ratio['median']:.3f}",
            f"{ratio['min']:.2f} to {ratio['max']:.2f}",
            f"{'>=' if row['measure'] == 'speed' else '<='} {row['bound']:.2f}",
            "met" if row["met"] else "MISSED",
        )
        print(line(row["workload"], row["measure"], *cells))


def _spread(values: Iterable[float]) -> dict[str, Any]:
    values = list(values)
    return {"median": median(values), "min": min(values), "max": max(values), "values": values}
