"""The parts of a run that have state, each under the name that it has in snapshots and in the run's identity."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fe._core.codec import NotPlain
from fe._core.errors import CheckpointError
from fe._core.hiding import hide_skipped
from fe._core.part import Part, made_at
from fe._core.seeds import derive
from fe._data.entry import DataEntry
from fe._data.runtime import PipelineRuntime
from fe._engine.generators import Generators
from fe._plan.node import places
from fe._state.attributes import defines_state, load_attributes, save_attributes, save_layer_attributes
from fe._state.codec import encode, is_plain, pack, unpack
from fe._state.given import given_again, note_given, without_given
from fe._state.journal import History
from fe._state.snapshot import Snapshot, State, Stateful, capture, restore
from fe._state.spread import Spread, holds_shards
from fe.backend._dispatch import framework_name, handle_of
from fe.backend._handle import ModelHandle
from fe.op.op import Op
from fe.summary import Summary, System

GENERATORS, PROGRESS, PIPELINE, MEANS, COMPILED = "generators", "progress", "pipeline", "means", "compiled"


class RunParts:
    """Takes snapshots of the run that `system` has a plan for, and goes back to them.

    Attributes:
        sources: The data sets by name, such as "train data".
        models: By their order of first use, such as "model 1".
        ops: The ops, slicers and schedulers by place, such as "network op 2.1".
        traces: Likewise the given traces, and fe's own mean losses.
        lost: The attributes and logged keys that could not be saved.
    """

    def __init__(self, system: System) -> None:
        plan, pipeline, network = system.engine.plan, system.pipeline, system.network
        self._system, self._plan = system, plan
        self.sources = _named_sources(plan.pipeline)
        self.models = {f"model {n}": handle_of(model) for n, model in enumerate(plan.network.models(), 1)}
        lists = {"pipeline op": pipeline.ops, "network op": network.ops, "pop": network.pops, "slicer": network.slicers}
        self.ops = dict(pair for kind, items in lists.items() for pair in places(items, f"{kind} "))
        given = {name: trace for name, trace in places(plan.traces.given, "trace ") if trace in plan.traces.all}
        self.traces = {MEANS: plan.traces.means, **given}
        self.generators = Generators(plan.network)
        self.lost: set[str] = set()
        self._hidden: dict[int, tuple[Any, Any]] = {}
        """By id, skipped samples and what checkpoints hold of them. That stays one object, so it is written once."""
        for part in (*self.ops.values(), *self.traces.values()):
            if isinstance(part, Part):
                note_given(part)
        for layer in (layer for handle in self.models.values() if handle.built for layer in _layers(handle)):
            note_given(layer, is_layer=True)

    def data(self) -> dict[str, Stateful]:
        """What decides the next batch. A resume restores it before the warm-up reads anything."""
        sources = {name: _SourceState(source) for name, source in self.sources.items()}
        fitted = {name: op for name, op in self.ops.items() if isinstance(op, Op) and op.__fe_spec__().fit}
        return {
            PIPELINE: self._plan.pipeline,
            **sources,
            **self._states_of(fitted),
            PROGRESS: self._system.engine.progress,
        }

    def learnt(self) -> dict[str, Stateful]:
        """The models, the ops, and which of their steps are compiled."""
        models = {name: ModelState(handle) for name, handle in self.models.items()}
        return {**models, **self._states_of(self.ops), COMPILED: self._plan.network.ledgers}

    def trace_states(self, merged: bool | None = None) -> dict[str, Stateful]:
        """The traces: all of them, or of this worker's those that tally its own shards, or the others."""
        traces = self._plan.traces
        return self._states_of(
            {
                name: trace
                for name, trace in self.traces.items()
                if merged is None or (trace in traces.here and (trace in traces.merged) == merged)
            }
        )

    def _states_of(self, parts: Mapping[str, object]) -> dict[str, Stateful]:
        models = [handle.model for handle in self.models.values()]
        return {name: _PartState(part, models, self.lost) for name, part in parts.items() if isinstance(part, Part)}

    def capture(self, spread: Spread | None = None) -> Snapshot | None:
        """The whole state, on the first worker, but for the tensors that go into `spread`. All call it together."""
        group, traces = self._system.engine.group, self.trace_states(merged=False)
        streams = {name: part for name, part in self.data().items() if name in self.presharded()}
        own = capture({GENERATORS: self.generators, **streams, **self.trace_states(merged=True)})
        ranks = list(map(unpack, group.exchange({0: pack(own)}).values())) if group.size > 1 else [own]
        if group.rank and spread is None:
            return None
        shared = capture({**({} if group.rank else self.data()), **self.learnt(), **traces})
        for name in list(shared) if spread else ():
            if name in self.models or holds_shards(shared[name]):
                shared[name] = spread.take(name, shared[name], self._is_replicated(name))  # type: ignore[union-attr]
        return None if group.rank else Snapshot(shared, ranks, self.history())

    def presharded(self) -> set[str]:
        """The data sets of which each worker reads a stream of its own."""
        return {name for name, source in self.sources.items() if source.presharded}

    def _is_replicated(self, name: str) -> Callable[[str, Any], bool]:
        """Tells by its path whether a value in the state of a part is a tensor that is the same on all workers."""
        handle = self.models.get(name)
        base = handle.record.base.digests if handle and handle.record.base else {}
        weights = {key.replace("/", ".") for key in handle.weights()} - base.keys() if handle else ()

        def is_replicated(path: str, value: Any) -> bool:
            inside = path.removeprefix(f"{name}/")
            is_weight = inside.removeprefix("model/stored/") in weights
            is_dense = framework_name(value) == "torch" and hasattr(value, "ndim") and not value.is_sparse
            return bool(weights and is_dense and value.ndim and (is_weight or inside.startswith("optimizers/")))

        return is_replicated

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to all of `snapshot` but its `data`. It may be that of another number of workers."""
        group = self._system.engine.group
        restore({**self.learnt(), **self.trace_states(merged=False)}, snapshot.shared)
        self.load_history(snapshot.history)
        shards = snapshot.ranks[group.rank :: group.size]
        if not shards or GENERATORS not in shards[0]:
            self.generators.reseed(derive(self._plan.pipeline.seed, self._system.global_step, group.rank))
        for shard in shards[:1]:
            restore({GENERATORS: self.generators, **self.trace_states(merged=True)}, shard)
        for shard in shards[1:]:
            for name in shard.keys() & self.traces.keys():
                self.traces[name].merge_state_dict(shard[name]["state"])
        self._plan.network.select_optimizers(self._system.pass_idx)

    def history(self) -> History:
        """The logs, the custom graphs, the skipped samples and the resumes."""
        system = self._system
        entries: History = {("log", *key): value for key, value in self._logs(system.summary)}
        for name, summaries in system.custom_graphs.items():
            for at, summary in enumerate(summaries):
                entries[("graph", name, at)] = summary.name
                entries |= {("graph", name, at, *key): value for key, value in self._logs(summary)}
        entries |= {("skipped", at): self._hide(record) for at, record in enumerate(self._plan.pipeline.skipped)}
        return entries | {("resume", at): record for at, record in enumerate(system.engine.resumes)}

    def _logs(self, summary: Summary) -> Iterator[tuple[tuple[str, str, int], Any]]:
        for mode, keys in summary.history.items():
            for key, steps in keys.items():
                if not is_plain(next(reversed(steps.values()), None)):
                    self.lost.add(f"the history of {key!r}")
                values = map(self._hide, steps.values()) if key == "skipped_samples" else steps.values()
                yield from (((mode, key, step), value) for step, value in zip(steps, values, strict=True))

    def _hide(self, skipped: Any) -> Any:
        """The record of a skipped sample, or a list of them, without the text that may be a credential."""
        if id(skipped) not in self._hidden:
            hidden = list(map(self._hide, skipped)) if isinstance(skipped, list) else hide_skipped(skipped)
            self._hidden[id(skipped)] = (skipped, hidden)
        return self._hidden[id(skipped)][1]

    def load_history(self, entries: History) -> None:
        """Go back to what `history` returned."""
        system, lists = self._system, collections.defaultdict(list)
        system.summary.history.clear()
        graphs: dict[str, dict[int, Summary]] = collections.defaultdict(dict)
        for (kind, *key), value in entries.items():
            if kind == "log":
                system.summary.history[key[0]][key[1]][key[2]] = value
            elif kind == "graph" and len(key) == 2:
                graphs[key[0]].setdefault(key[1], Summary(None)).name = value
            elif kind == "graph":
                graphs[key[0]].setdefault(key[1], Summary(None)).history[key[2]][key[3]][key[4]] = value
            else:
                lists[kind].append(value)
        system.custom_graphs = {name: list(summaries.values()) for name, summaries in graphs.items()}
        self._plan.pipeline.skipped[:], system.engine.resumes = lists["skipped"], lists["resume"]
        logged = (
            value for keys in system.summary.history.values() for value in keys.get("skipped_samples", {}).values()
        )
        self._hidden = {id(one): (one, one) for one in (*lists["skipped"], *logged)}


def _named_sources(pipeline: PipelineRuntime) -> dict[str, DataEntry]:
    named: dict[str, DataEntry] = {}
    for mode, ds_id, source in pipeline.all_sources():
        first = name = f"{mode} data" + f" {ds_id!r}" * bool(ds_id)
        for number in range(2, len(named) + 2):  # A scheduler may give several under one ds_id.
            name = f"{first} #{number}" if name in named else name
        named[name] = source
    return named


class _SourceState:
    """A data set's split and place, and its keys, so that a resume need not read a sample for those."""

    def __init__(self, source: DataEntry) -> None:
        self._source = source

    def state_dict(self) -> State:
        source = self._source
        return {"state": source.state_dict(), "split_seed": source.split_seed, "keys": source.seen_keys}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source.load_state_dict(state["state"])
        self._source.saved_split_seed, self._source.saved_keys = state["split_seed"], state["keys"]


class ModelState:
    """A model with its optimizers, which of its parts are trainable, and the plain attributes of its layers.

    In a state that is to be loaded, None in place of a flag or an optimizer keeps the script's, and so does naming one
    of an optimizer's settings in `kept`.
    """

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle_of(handle.model)

    def state_dict(self) -> State:
        handle = self._handle
        if not handle.built:  # The run never calls it.
            return {}
        layers = _layers(handle)
        split = {at: without_given(layers[int(at)], values) for at, values in save_layer_attributes(handle).items()}
        attributes = {at: values for at, (values, _) in split.items() if values}
        state = {**handle.state_dict(), "trainable": handle.own_flags(), "attributes": attributes}
        given = {at: tags for at, (_, tags) in split.items() if tags}
        return {**state, "given": given} if given else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        handle = self._handle
        own, settings = handle.state_dict(), handle.optimizer_settings()
        saved = [*state["optimizers"], *[None] * len(own["optimizers"])]
        optimizers = [
            mine if theirs is None else theirs for mine, theirs in zip(own["optimizers"], saved, strict=False)
        ]
        handle.load_state_dict({**state, "optimizers": optimizers, "scaler": state["scaler"] or own["scaler"]})
        handle.set_optimizer_settings({name: settings[name] for name in state.get("kept", ()) if name in settings})
        if flags := state["trainable"]:
            pairs = zip(handle.trainable_flags(), flags, strict=True)
            handle.set_trainable_flags([mine if theirs is None else theirs for mine, theirs in pairs])
        for at, layer in enumerate(_layers(handle)):
            values = given_again(layer, state.get("given", {}).get(str(at), {})) | state["attributes"].get(str(at), {})
            load_attributes(layer, {"values": values, "objects": {}})


def _layers(handle: ModelHandle) -> list[Any]:
    return [handle.model, *handle.layers().values()]


class _PartState:
    """An op or a trace: its `state_dict`, and the attributes of a user's that defines none."""

    def __init__(self, part: Part, models: Sequence[Any], lost: set[str]) -> None:
        self._part, self._models, self._lost = part, models, lost

    def state_dict(self) -> State:
        part = self._part
        entry = {"state": part.state_dict()}
        if defines_state(type(part)):
            _check_plain(part, entry["state"])
        else:
            attributes, lost = save_attributes(part, self._models)
            self._lost.update(f"{type(part).__name__}.{attribute}" for attribute in lost)
            attributes["values"], given = without_given(part, attributes["values"])
            entry.update(attributes=attributes if any(attributes.values()) else {})
            entry.update({"given": given} if given else {})
        return entry if any(entry.values()) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state.get("state"):
                self._part.load_state_dict(state["state"])
            if state.get("attributes"):
                load_attributes(self._part, state["attributes"])
            load_attributes(self._part, {"values": given_again(self._part, state.get("given", {})), "objects": {}})
        except Exception as error:
            error.add_note(f"Raised while restoring the state of {type(self._part).__name__}.\n{made_at(self._part)}")
            raise


def _check_plain(part: Part, state: Any) -> None:
    try:
        encode(state, {})
    except NotPlain as error:
        raise CheckpointError(
            f"The state_dict of {type(part).__name__} cannot be saved: {error}. It may hold numbers, strings, None, "
            f"arrays and tensors, in dicts, lists, tuples and sets.\n{made_at(part)}"
        ) from None
