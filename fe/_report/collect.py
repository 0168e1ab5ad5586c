"""The parts of a record that come from a run's own objects: its settings, its ops and traces, and its history."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.hiding import hide_skipped
from fe._plan.node import inner_parts, places
from fe._state.describe import arguments_of, describe, describe_each, is_environment
from fe.op.op import Op
from fe.summary import Summary, System, ValWithError

_ELEMENTS = 1000


def describe_settings(system: System) -> dict[str, str]:
    """The arguments of the Estimator and the Pipeline that are neither data, ops nor traces."""
    pipeline = system.pipeline
    duration = system.engine.duration
    limits = {"epochs": duration.passes, "steps": duration.steps, "eval_every": duration.eval_every}
    settings: dict[str, Any] = {
        name: value for name, value in {**limits, "max_time (s)": duration.seconds}.items() if value is not None
    }
    settings |= {"log_steps": system.log_steps}
    for mode, (steps, most) in (("train", duration.train), ("eval", duration.eval)):
        given = {f"{mode}_steps_per_epoch": steps, f"max_{mode}_steps_per_epoch": most}
        settings |= {name: value for name, value in given.items() if value is not None}
    settings |= {
        "batch_size": pipeline.batch_size,
        "shuffle": pipeline.runtime.shuffle,
        "num_process": pipeline.num_process,
    }
    skips = (
        {"on_error": "raise"} if pipeline.runtime.max_skipped is None else {"max_skipped": pipeline.runtime.max_skipped}
    )
    return describe_each({**settings, "on_error": "skip", **skips})


def describe_parts(system: System) -> list[dict[str, Any]]:
    """Every op, slicer, trace and scheduler of them, with its place, its line and its arguments."""
    system.pipeline.runtime.fitting.claim()
    network = system.network
    lists = {
        "pipeline op": system.pipeline.ops,
        "network op": network.ops,
        "pop": network.pops,
        "slicer": network.slicers,
        "trace": system.engine.plan.traces.given,
    }
    return [_part(*pair) for kind, items in lists.items() for pair in places(items, f"{kind} ")]


def _part(place: str, item: Any) -> dict[str, Any]:
    origin = getattr(item, "__fe_origin__", None)
    fit = item.__fe_spec__().fit if isinstance(item, Op) else None
    return {
        "place": place,
        "name": type(item).__name__,
        "made_at": f"{os.path.basename(origin.file)}:{origin.line}" if origin else None,
        "arguments": arguments_of(item, set(map(id, inner_parts(item)))) | describe_each(fit.summary() if fit else {}),
    }


def parts_used(parts: Sequence[dict[str, Any]], phases: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Those of a record's `parts` that run in any of its `phases`."""

    def places_in(steps: Sequence[Mapping[str, Any]]) -> Iterator[str | None]:
        for step in steps:
            yield step.get("place")
            yield from places_in(step.get("body", ()))

    steps = [step for phase in phases for stage in ("pipeline", "network", "pops", "traces") for step in phase[stage]]
    used = set(places_in(steps))
    # Traces, slicers and Batch have no place in a phase.
    names = {step["name"] for step in steps if "place" not in step}.union(*(phase["slicers"] for phase in phases))
    return [part for part in parts if part["place"] in used or part["name"] in names]


def describe_verdicts(system: System) -> dict[str, Any]:
    """A test's operating points, and the requirements that it failed: None if it had none."""
    engine = system.engine
    specs = [trace.__fe_spec__() for trace in engine.plan.traces.scheduled(engine.plan.first_pass)]
    judges = [spec.failures for spec in specs if spec.failures]
    return {
        "failures": [line for judge in judges for line in judge()] if judges else None,
        "omissions": list(dict.fromkeys(line for spec in specs for line in spec.omissions())),
        "decisions": describe_decisions(system),
    }


def describe_decisions(system: System) -> dict[str, dict[str, Any]]:
    """The operating points of the latest test or export, by key."""
    return {
        key: {"text": decision.text, "threshold": to_json(np.asarray(decision.op.threshold, float))}
        for key, decision in system.engine.decisions.items()
    }


def describe_skipped(system: System) -> list[dict[str, Any]]:
    """The samples that the Pipeline has skipped."""
    return [hide_skipped(sample) for sample in system.pipeline.runtime.skipped]


def describe_extras(objects: Any) -> dict[str, str]:
    """An object, or each of a list or a dict, by name."""
    if isinstance(objects, Mapping) and not is_environment(objects):
        return describe_each(objects)
    listed = objects if isinstance(objects, list | tuple) else [] if objects is None else [objects]
    return {f"{number}. {type(item).__name__}": describe(item) for number, item in enumerate(listed, 1)}


def describe_history(summary: Summary) -> dict[str, dict[str, list[Any]]]:
    """Pairs of a step and a value, by mode and key."""
    return {
        str(mode): {
            str(key): [[to_json(step), to_json(steps[step])] for step in sorted(steps)]
            for key, steps in keys.items()
            if steps and key != "skipped_samples"
        }
        for mode, keys in summary.history.items()
        if any(keys.values())
    }


def to_json(value: Any) -> Any:
    """A logged value as JSON. NaN and infinity become text, and so does what is neither numbers nor small."""
    if isinstance(value, ValWithError):
        return dict(zip(("min", "value", "max"), map(to_json, value), strict=True))
    if isinstance(value, np.ndarray) and value.size <= _ELEMENTS and value.dtype.kind in "biuf":
        return to_json(value[()]) if value.ndim == 0 else [to_json(item) for item in value]
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(str(value) if isinstance(value, np.floating) else value)  # A float32 keeps its short form.
        return number if math.isfinite(number) else str(number)
    return describe(value)
