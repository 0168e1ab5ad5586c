"""The parts of a record that come from a run's own objects: its settings, its ops and traces, and its history."""

import math
import numbers
import os
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fe._report.graph import is_own
from fe._state.describe import arguments_of, describe, describe_each
from fe.schedule.schedule import Scheduler, all_values
from fe.summary import Summary, ValWithError

_ELEMENTS = 1000


def describe_settings(system: Any) -> dict[str, str]:
    """The arguments of the Estimator and the Pipeline that are neither data, ops nor traces."""
    pipeline = system.pipeline
    settings = {"epochs": system.total_epochs, "log_steps": system.log_steps}
    for mode, (steps, most) in getattr(system, "_lengths", {}).items():
        given = {f"{mode}_steps_per_epoch": steps, f"max_{mode}_steps_per_epoch": most}
        settings |= {name: value for name, value in given.items() if value is not None}
    settings |= {"batch_size": pipeline.batch_size, "shuffle": pipeline._shuffle, "num_process": pipeline.num_process}
    skips = {"on_error": "raise"} if pipeline._max_skipped is None else {"max_skipped": pipeline._max_skipped}
    return describe_each({**settings, "on_error": "skip", **skips})


def describe_parts(system: Any) -> list[dict[str, Any]]:
    """Every op, slicer, trace and scheduler of them, with its place, its line and its arguments."""
    network = system.network
    lists = {
        "pipeline op": system.pipeline.ops,
        "network op": network.ops,
        "pop": network.pops,
        "slicer": network.slicers,
        "trace": [item for item in system._roster._items if not is_own(item)],
    }
    return [part for kind, items in lists.items() for part in _parts(items, f"{kind} ")]


def _parts(items: Sequence[Any], prefix: str) -> Iterator[dict[str, Any]]:
    for number, item in enumerate(items, 1):
        if item is not None:
            yield from _part(item, f"{prefix}{number}")


def _part(item: Any, place: str) -> Iterator[dict[str, Any]]:
    scheduled = isinstance(item, Scheduler)
    inner = all_values([item]) if scheduled else list(getattr(item, "_inner", tuple)())
    origin = getattr(item, "_origin", None)
    yield {
        "place": place,
        "name": type(item).__name__,
        "made_at": f"{os.path.basename(origin.file)}:{origin.line}" if origin else None,
        "arguments": arguments_of(item, {id(one) for one in inner}),
    }
    if not scheduled:
        yield from _parts(inner, f"{place}.")
        return
    for number, one in enumerate(inner):
        yield from _part(one, place + string.ascii_lowercase[number % 26] * (number // 26 + 1))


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
