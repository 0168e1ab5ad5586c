"""Read a checkpoint of format 1, which knew its parts by class and number, as a snapshot of the present run."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from fe._core.errors import CheckpointError
from fe._core.modes import Phase
from fe._core.part import Part, is_ours
from fe._engine.parts import GENERATORS, PIPELINE, PROGRESS, RunParts
from fe._plan.run import Stage
from fe._state.adapt import refusal
from fe._state.identity import differences
from fe._state.journal import History
from fe._state.snapshot import Snapshot, State
from fe.backend._dispatch import MODULES
from fe.summary import System
from fe.trace.adapt import Freeze


def migrate(saved: Mapping[str, Any], source: str, system: System, parts: RunParts) -> Snapshot:
    """The snapshot in `saved`. Of a run's identity, format 1 holds only the facts that are compared here."""
    place, data, plan = saved["place"], saved["data"], system.engine.plan
    then = {**saved["setup"]["data"], **saved["setup"]["models"], "number of data sets": len(data["data"])}
    now = {**_data_facts(system, place["epoch"]), **_model_facts(parts), "number of data sets": len(parts.sources)}
    if changes := differences(*({name: str(fact) for name, fact in facts.items()} for facts in (then, now))):
        raise refusal(changes, source, acceptable=False)

    shared: dict[str, State] = {PROGRESS: _progress(place, system)}
    shared[PIPELINE] = {"seed": data["seed"], "salts": {}, "drained": data["drained"]}
    for name, state, keys in zip(parts.sources, data["data"], data["keys"], strict=True):
        shared[name] = {"state": state, "split_seed": data["seed"], "keys": keys}
    for at, (name, state) in enumerate(zip(parts.models, saved["models"], strict=True)):
        flags = saved["trainable"] and _without_freezes(saved["trainable"][at], saved["traces"], name, parts)
        shared |= {name: {**state, "trainable": flags, "attributes": {}}} if state else {}
    shared |= _placed(saved["ops"]["pipeline"], plan.pipeline.all_ops(), parts.ops, source)
    shared |= _placed(saved["ops"]["network"], plan.network.all_ops(), parts.ops, source)
    shared |= _placed(
        saved["traces"], [t for t in plan.traces.all if t not in plan.traces.merged], parts.traces, source
    )
    ranks = [
        {
            GENERATORS: {**own, "layers": dict(zip(parts.models, own["layers"], strict=True)), "aside": None},
            **_placed(own["metrics"], plan.traces.merged, parts.traces, source),
        }
        for own in saved["workers"]
    ]
    return Snapshot(shared, ranks, _history(saved["history"], data["skipped"]))


def _progress(place: Mapping[str, Any], system: System) -> State:
    mode, epoch, inside = place["mode"], place["epoch"], place["cursor"] is not None
    if inside:
        stage = Stage.TRAINING if mode == "train" else Stage.EVALUATING
    else:
        stage = Stage.TRAINED if mode == "train" and system.pipeline.get_ds_ids(epoch, "eval") else Stage.EVALUATED
    cursors = {mode: [place["ds_id"], place["batch"], place["cursor"]]} if inside else {}
    counts = {"step": place["step"], "epoch": epoch, "data_pass": epoch, "steps_before": 0}
    return {**counts, "ending": False, "stage": stage.value, "cursors": cursors}


def _placed(saved: Mapping[str, State], listed: Sequence[Part], places: Mapping[str, object], source: str) -> State:
    """The states in `saved`, which are named as in "EarlyStopping 1", under the places of their parts."""
    by_class = collections.defaultdict(list)
    for part in listed:
        by_class[type(part).__name__].append(part)
    placed: State = {}
    for kind, alike in by_class.items():
        count = sum(name.rpartition(" ")[0] == kind for name in saved)
        if is_ours(type(alike[0])) and count not in (0, len(alike)):
            raise CheckpointError(
                f"The checkpoint {source} has the state of {count} {kind}(s) and this run has {len(alike)}, but its "
                f"format does not tell which is which. Resume it once with the same {kind}s, and change them then."
            )
        for number, part in enumerate(alike, 1):
            if f"{kind} {number}" in saved:
                placed |= {name: saved[f"{kind} {number}"] for name, other in places.items() if other is part}
    return placed


def _without_freezes(flags: list[bool], traces: Mapping[str, State], model: str, parts: RunParts) -> list[Any] | None:
    """Format 1 saved the flags with each Freeze in force. None stands for a flag that the script decides."""
    if not any(name.startswith("Freeze ") and state["state"]["frozen"] for name, state in traces.items()):
        return flags
    handle = parts.models[model]
    freezes = [trace for trace in parts.traces.values() if isinstance(trace, Freeze) and trace.model is handle.model]
    if not freezes:
        return None
    before, release = handle.trainable_flags(), handle.freeze([layer for trace in freezes for layer in trace.layers])
    held = handle.trainable_flags()
    release()
    return [flag if old == new else None for flag, old, new in zip(flags, before, held, strict=True)]


def _history(saved: Mapping[str, Any], skipped: Sequence[Any]) -> History:
    def flat(logs: Mapping[str, Any], *head: Any) -> History:
        return {
            (*head, mode, key, step): value
            for mode, keys in logs.items()
            for key, steps in keys.items()
            for step, value in steps.items()
        }

    entries = flat(saved["logs"], "log")
    for name, graphs in saved["graphs"].items():
        for at, (title, logs) in enumerate(graphs):
            entries |= {("graph", name, at): title, **flat(logs, "graph", name, at)}
    entries |= {("skipped", at): record for at, record in enumerate(skipped)}
    return entries | {("resume", at): record for at, record in enumerate(saved["resumes"])}


def _data_facts(system: System, epoch: int) -> dict[str, Any]:
    pipeline = system.pipeline.runtime
    facts: dict[str, Any] = {}
    for mode in ("train", "eval"):
        facts[f"{mode} data sets"] = list(pipeline.sources(mode, epoch))
        for ds_id, source in pipeline.sources(mode, epoch).items():
            name, rows = f"{mode} data {ds_id!r}" if ds_id else f"{mode} data", source.rows()
            if not source.stream:
                facts[f"length of {name}"] = len(source.given if rows is None else rows)
            facts[f"batch size of {name}"] = pipeline.plan(Phase(mode, epoch, ds_id)).batch_size
            facts[f"{mode}_steps_per_epoch"], facts[f"max_{mode}_steps_per_epoch"] = system.engine.duration.length(mode)
    return facts


def _model_facts(parts: RunParts) -> dict[str, Any]:
    facts: dict[str, Any] = {"number of models": len(parts.models)}
    for model, handle in parts.models.items():
        facts[f"{model}: framework"] = MODULES[handle.framework.name]
        facts[f"{model}: mixed precision"] = handle.record.precision
        facts[f"{model}: optimizer"] = [type(optimizer).__name__ for optimizer in handle.optimizers()]
        for name, weight in handle.named_weights().items():
            shape, dtype = handle.framework.describe(weight)
            facts[f"{model}: weight {name}"] = f"{dtype} {tuple(map(int, shape))}"  # type: ignore[arg-type]
    return facts
