"""Take the whole state of a run, and put it back."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fe._core.errors import CheckpointError
from fe._core.part import Part, made_at
from fe._core.seeds import derive, host_rng_state, set_host_rng_state, set_host_seed
from fe._loader.source import all_sources
from fe._state.attributes import defines_state, load_attributes, save_attributes
from fe._state.codec import NotPlain, encode, is_plain, pack, unpack
from fe.backend._dispatch import handle_of
from fe.op.op import walk
from fe.summary import Summary, System

State = dict[str, Any]


def _named(parts: Sequence[Part]) -> Iterator[tuple[str, Part]]:
    """Each part under its class and its number in that class, which adding a part of another class does not change."""
    seen: collections.Counter[str] = collections.Counter()
    for part in parts:
        seen[type(part).__name__] += 1
        yield f"{type(part).__name__} {seen[type(part).__name__]}", part


class RunState:
    """The parts of a run that have state. The `save_...` methods return values that may share memory with them.

    Attributes:
        lost: The attributes and logged keys that could not be saved.
    """

    def __init__(self, system: System) -> None:
        self._system = system
        self.lost: set[str] = set()

    # Data

    def save_data(self) -> State:
        """The seed, the splits and the skipped samples, and each data set's keys, so that none is read for them."""
        pipeline = self._system.pipeline
        keys = [source.seen_keys for source in all_sources(pipeline._data)]
        return {**pipeline.state_dict(), "ops": None, "keys": keys}

    def load_data(self, saved: Mapping[str, Any]) -> None:
        pipeline = self._system.pipeline
        pipeline.load_state_dict({**saved, "ops": pipeline.state_dict()["ops"]})
        for source, keys in zip(all_sources(pipeline._data), saved["keys"], strict=True):
            source.saved_keys = keys

    # Models

    def save_models(self) -> list[State | None]:
        """None stands for a model that the run never calls, and that has therefore not made its weights."""
        handles = map(handle_of, self._system.network._models())
        return [handle.state_dict() if handle.built else None for handle in handles]

    def load_models(self, saved: Sequence[Mapping[str, Any] | None]) -> None:
        for model, state in zip(self._system.network._models(), saved, strict=True):
            if state is not None:
                handle_of(model).load_state_dict(state)

    # Ops and traces

    def save_ops(self) -> State:
        system = self._system
        return {"pipeline": self.save_parts(walk(system.pipeline.ops)), "network": self.save_parts(self._tensor_ops())}

    def load_ops(self, saved: Mapping[str, Any]) -> None:
        self.load_parts(walk(self._system.pipeline.ops), saved["pipeline"])
        self.load_parts(self._tensor_ops(), saved["network"])

    def _tensor_ops(self) -> list[Any]:
        return self._system.network._all_ops()

    def save_parts(self, parts: Sequence[Part]) -> State:
        models, saved = self._system.network._models(), {}
        for name, part in _named(parts):
            entry = {"state": part.state_dict()}
            if defines_state(type(part)):
                _check_plain(part, entry["state"])
            else:
                attributes, lost = save_attributes(part, models)
                self.lost.update(f"{type(part).__name__}.{attribute}" for attribute in lost)
                entry.update(attributes=attributes if any(attributes.values()) else {})
            if any(entry.values()):
                saved[name] = entry
        return saved

    def load_parts(self, parts: Sequence[Part], saved: Mapping[str, Any], only: Sequence[Part] | None = None) -> None:
        """Restore those of `parts` that were there when `saved` was taken, and that are among `only`, if given."""
        for name, part in _named(parts):
            entry = saved.get(name, {}) if only is None or part in only else {}
            try:
                if entry.get("state"):
                    part.load_state_dict(entry["state"])
                if entry.get("attributes"):
                    load_attributes(part, entry["attributes"])
            except Exception as error:
                error.add_note(f"Raised while restoring the state of {type(part).__name__}.\n{made_at(part)}")
                raise

    # The history

    def save_history(self) -> State:
        system = self._system
        graphs = {
            name: [[summary.name, self._history(summary)] for summary in summaries]
            for name, summaries in system.custom_graphs.items()
        }
        return {"logs": self._history(system.summary), "graphs": graphs, "resumes": system._resumes}

    def load_history(self, saved: Mapping[str, Any]) -> None:
        system = self._system
        system.summary.history.clear()
        _fill(system.summary, saved["logs"])
        system.custom_graphs = {
            name: [_fill(Summary(title), logs) for title, logs in graphs] for name, graphs in saved["graphs"].items()
        }
        system._resumes = list(saved["resumes"])

    def _history(self, summary: Summary) -> State:
        kept: State = {}
        for mode, keys in summary.history.items():
            for key, steps in keys.items():
                if is_plain(steps):
                    kept.setdefault(mode, {})[key] = steps
                else:
                    self.lost.add(f"the history of {key!r}")
        return kept

    # What differs between workers

    def save_workers(self) -> list[State]:
        """Each worker's generators and share of the metrics. All workers call it together."""
        system = self._system
        handles = [handle_of(model) for model in system.network._models()]
        own = {
            "host": host_rng_state(),
            "framework": system.network._framework().rng_state(),
            "layers": [handle.read(handle.generators()) for handle in handles],
            "metrics": self.save_parts(system._merging),
        }
        return [unpack(part) for part in system._group.gather(pack(own))] if system._group.size > 1 else [own]

    def load_workers(self, saved: Sequence[Mapping[str, Any]]) -> None:
        """Go back to what `save_workers` returned, on any number of workers."""
        system, group = self._system, self._system._group
        if group.rank >= len(saved):
            self.reseed(derive(system.pipeline._seed, system.global_step, group.rank))
        else:
            own = saved[group.rank]
            set_host_rng_state(own["host"])
            system.network._framework().set_rng_state(own["framework"])
            for handle, values in zip(map(handle_of, system.network._models()), own["layers"], strict=True):
                handle.assign(handle.generators(), values)
        shares = [part["metrics"] for part in saved[group.rank :: group.size]]
        if shares:
            self.load_parts(system._merging, shares[0])
        for share in shares[1:]:
            for name, metric in _named(system._merging):
                if name in share:
                    metric.merge_state_dict(share[name]["state"])  # type: ignore[attr-defined]

    def reseed(self, seed: int) -> None:
        """Give this worker random numbers of its own, for dropout and the like."""
        network = self._system.network
        set_host_seed(seed)
        network._framework().reseed(seed)
        for number, handle in enumerate(map(handle_of, network._models())):
            generators = handle.generators()
            handle.assign(generators, [[derive(seed, number, at) % 2**31, 0] for at in range(len(generators))])


def _fill(summary: Summary, logs: Mapping[str, Any]) -> Summary:
    for mode, keys in logs.items():
        summary.history[mode].update(keys)
    return summary


def _check_plain(part: Part, state: Any) -> None:
    try:
        encode(state, {})
    except NotPlain as error:
        raise CheckpointError(
            f"The state_dict of {type(part).__name__} cannot be saved: {error}. It may hold numbers, strings, None, "
            f"arrays and tensors, in dicts, lists, tuples and sets.\n{made_at(part)}"
        ) from None
