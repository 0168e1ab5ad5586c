"""Which weights a model holds, in words such as "best, epoch 2, EMA"."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from fe._plan.spec import KnownWeights, TraceSpec
from fe._report.models import hash_weights, named_models
from fe._report.record import Record, hash_file
from fe.backend._dispatch import handle_of
from fe.schedule.schedule import all_values
from fe.summary import System


class Weights(TypedDict):
    """The weights that a model holds, as JSON.

    Attributes:
        sha256: Their hash.
        text: Where they come from.
        not_best: If a BestModelSaver has kept other weights, a sentence that says so.
    """

    sha256: str | None
    text: str
    not_best: str | None


def which_weights(system: System) -> dict[str, Weights]:
    """The weights of each model, by name."""
    specs = [trace.__fe_spec__() for trace in all_values(system.engine.plan.traces.given)]
    return {name: _weights(name, model, system, specs) for name, model in named_models(system.network).items()}


def mark_foreign(held: Mapping[str, Weights], system: System, record: Record) -> dict[str, dict[str, Any]]:
    """Add `foreign` to weights that are none which the training in `record` ended with or saved."""
    known = {model["final_weights"] for model in record["models"]}
    known |= {one["sha256"] for model in record["models"] for one in model.get("known_weights", ())}
    has_ended = record["fit"] and record["fit"]["status"] in ("completed", "stopped")
    marked = {name: dict(one) for name, one in held.items()}
    for name, model in named_models(system.network).items():
        handle = handle_of(model)
        if has_ended and handle.built and held[name]["sha256"] not in known:
            path = handle.record.loaded_from if handle.mark() == handle.record.loaded_mark else None
            marked[name]["foreign"] = not (path and hash_file(path) in record["saved"].values())
    return marked


def is_averaged(model: Any, specs: Iterable[TraceSpec]) -> bool:
    """Whether one of the traces has put a moving average into the model."""
    return any(spec.averages(model) for spec in specs if spec.averages)


def _weights(name: str, model: Any, system: System, specs: Sequence[TraceSpec]) -> Weights:
    digest = hash_weights(model)
    # A report tells of an earlier process, so it counts only where the savers know nothing.
    by_key: dict[str | None, KnownWeights] = {}
    for spec in sorted(specs, key=lambda spec: spec.priority):
        for one in spec.weights(model, name) if spec.weights else ():
            by_key.setdefault(one.best_by, one)
    bests = [one for key, one in by_key.items() if key]
    for one in bests:
        if one.sha256 == digest:
            return {"sha256": digest, "text": _text("best", one, f" (by {one.best_by})"), "not_best": None}
    final = by_key.get(None)
    is_final = final and final.sha256 == digest
    text = _text("final", final) if final and is_final else _origin(model, system, specs)
    kept = " and ".join(f"epoch {one.epoch} by {one.best_by}" for one in bests)
    not_best = f"The weights of {name} ({text}) are not the best that were saved, which are those of {kept}."
    return {"sha256": digest, "text": text, "not_best": not_best if bests else None}


def start_of(model: Any) -> str | None:
    """What a model has been through, if it is not as `model_fn` made it and no file gave it its weights."""
    handle = handle_of(model)
    if (
        not handle.built
        or handle.mark() == handle.record.loaded_mark
        or not (updates := int(handle.record.updates.get()))
    ):
        return None
    return f"weights that had taken {updates:,} update{'s' * (updates > 1)} in an earlier training"


def _text(kind: str, known: KnownWeights, after: str = "") -> str:
    return f"{kind}, epoch {known.epoch}{', EMA' * known.averaged}{after}"


def _origin(model: Any, system: System, specs: Sequence[TraceSpec]) -> str:
    handle = handle_of(model)
    if not handle.built:
        return "not made yet"
    record, mark = handle.record, handle.mark()
    if mark == record.loaded_mark:
        return f"loaded from {record.loaded_from}"
    if not int(record.updates.get()) and record.loaded_mark is None and record.built_mark in (None, mark):
        return "as built, not trained here"
    if mark == record.trained_mark:
        return f"final, epoch {system.epoch_idx}{', EMA' * is_averaged(model, specs)}"
    return "changed by the script after training" if record.trained_mark else "set by the script or an unfinished fit"
