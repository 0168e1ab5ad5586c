"""`fe check SCRIPT`."""

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fe.cli._script import add_script_arguments, make_estimator

Row = tuple[str, str, str, str]


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_script_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Check the script's Estimator, and print the graph of each distinct phase."""
    estimator = make_estimator(args)
    from fe._engine.job import Job
    from fe._report.graph import describe_phases
    from fe._report.models import named_models

    estimator.check()
    passes = Job(estimator).plan().passes
    phases = describe_phases(estimator.system)
    Job(estimator, ("test",), max(passes.stop - 1, 1)).plan()
    phases += describe_phases(estimator.system)
    for phase in phases:
        print("\n".join(_lines(phase)), end="\n\n")
    if failed := [phase for phase in phases if phase["error"]]:
        raise ValueError(f"No batch could be followed through {failed[0]['label']}: {failed[0]['error']}")
    if not phases:
        raise ValueError("The Pipeline has no data, so there is nothing to check.")
    for name, model in named_models(estimator.network).items():
        print(f"{name}: {_parameters(model)}")
    print(f"No mistake found in {len(phases)} phase{'s' * (len(phases) != 1)}. Nothing was trained.")
    return 0


def _parameters(model: Any) -> str:
    from fe.backend._dispatch import handle_of

    handle = handle_of(model)
    if not handle.built:
        return "no parameters yet, as no op calls it"
    total, trainable = (
        sum(math.prod(weight.shape) for weight in weights)
        for weights in (handle.weights().values(), handle.trainable())
    )
    share = f" ({100 * trainable / total:.3g}%)" if 0 < trainable < total else ""
    return f"{total:,} parameters, {trainable:,} trainable{share}"


def _lines(phase: Mapping[str, Any]) -> Iterator[str]:
    from fe._report.graph import STAGES

    rows: list[Row] = []
    for stage in STAGES:
        if stage == "network" and phase["slicers"]:
            rows.append(("slicers", ", ".join(phase["slicers"]), "", ""))
        rows += [(stage * (not at), *row) for at, row in enumerate(_rows(phase[stage], ""))]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    yield phase["label"]
    for stage, name, inputs, outputs in rows:
        yield f"  {stage:{widths[0]}}  {name:{widths[1]}}  {inputs:{widths[2]}}{outputs and ' -> '}{outputs}".rstrip()


def _rows(steps: Sequence[Mapping[str, Any]], indent: str) -> Iterator[tuple[str, str, str]]:
    from fe._report.graph import spec_text

    for step in steps:
        outputs = ", ".join(f"{key} {spec_text(spec)}".rstrip() for key, spec in step["outputs"].items())
        yield indent + step["name"] + (f" ({step['note']})" if step["note"] else ""), ", ".join(step["inputs"]), outputs
        yield from _rows(step.get("body", ()), indent + "  ")
