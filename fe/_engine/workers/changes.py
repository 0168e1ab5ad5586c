"""What the traces on the first worker change of the ops, the models and the data reaches the others, or is refused."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fe._core.errors import GraphError
from fe._core.part import is_ours, made_at
from fe._engine.settings import attributes_of, code_of, values_behind
from fe._engine.workers.replicas import checksum, replicated, take_from_first
from fe._state.attributes import load_attributes, state_of_attribute
from fe._state.codec import Packed, pack, unpack
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.schedule.schedule import all_values
from fe.summary import System
from fe.trace import Trace

_NOT_SETTINGS = frozenset(("training", "train", "fe_input_spec", "optimizer", "current_optimizer", "runtime"))
_FIRST_STEPS = 3
"""After this many, what a batch's hooks have left alone is checked only in the ways that are quick."""
_SMALL_BUFFER = 1 << 16
"""A buffer with at most so many elements is always compared by its values, since a write to `.data` leaves no stamp."""
_ALWAYS = 2**62


@dataclass
class News:
    """What has changed on the first worker.

    Attributes:
        attributes: By the number of their holder.
        flags: By the number of the model, which of its parts are trainable.
        settings: Likewise those of its optimizers.
        weights: The models whose weights have changed.
        states: Those whose optimizers' state has.
    """

    attributes: dict[int, Packed] = field(default_factory=dict)
    flags: dict[int, list[bool]] = field(default_factory=dict)
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    weights: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class _Holder(NamedTuple):
    """The attributes of an op, a layer or a data set at some moment, and the plain values behind all or some."""

    objects: dict[str, Any]
    values: dict[str, Any]
    has_all_values: bool

    def changed_since(self, earlier: "_Holder") -> list[str]:
        names = [name for name, values in self.values.items() if values != earlier.values.get(name)]
        now, then = self.objects, earlier.objects
        if self.has_all_values or (len(now) == len(then) and all(map(operator.is_, now.values(), then.values()))):
            return names
        return [*dict.fromkeys([*names, *(name for name in now if name not in then or now[name] is not then[name])])]


class _Model(NamedTuple):
    """How one model is at some moment."""

    shapes: dict[str, tuple[int, ...]]
    flags: list[bool]
    settings: dict[str, Any]
    checksum: int
    hooks: set[int]
    weight_stamps: Any
    state_stamps: Any


class Changes:
    """Looks at everything that a step or a loader depends on, before and after the hooks of one event.

    The quick ways are to compare weights by their stamps, and by identity the attributes of data sets and those of
    layers that cannot change in place.
    """

    def __init__(self, system: System, of_batch: bool) -> None:
        self._system, self._of_batch, network = system, of_batch, system.network
        self._handles = [handle_of(model) for model in network.runtime.models()]
        self._all_layers = [layer for handle in self._handles for layer in (handle.model, *handle.layers().values())]
        ops = [*network.runtime.all_ops(), *system.pipeline.runtime.all_ops(), *all_values(network.slicers)]
        data = [source.given for _, _, source in system.pipeline.runtime.all_sources() if not source.streams]
        self._deep = [*ops, system.pipeline, network]
        self._holders = [*self._deep, *(given for given in data if not is_ours(type(given))), *self._all_layers]
        self._looks = self._deep_looks = _FIRST_STEPS
        self._mutable: dict[int, list[tuple[str, Any]]] = {id(layer): [] for layer in self._all_layers}
        """By the id of a layer, those of its attributes that can change in place."""

    def note(self) -> None:
        """Remember how things are."""
        self._before = self._read()

    def news(self, traces: Sequence[Trace]) -> News:
        """What `traces` have changed since `note`."""
        (holders, models), before, found = self._read(), self._before, News()
        for number, (now, then) in enumerate(zip(holders, before[0], strict=True)):
            if names := now.changed_since(then):
                within = [name for name in names if now.objects.get(name) is then.objects.get(name)]
                self._deep_looks += _ALWAYS * (bool(within) and self._is_data(number))
                self._note_mutable(self._holders[number])
                if any((state := self._state_of(number, names, within, traces)).values()):
                    found.attributes[number] = pack(state)
        for number, (new, old) in enumerate(zip(models, before[1], strict=True)):
            if new.shapes != old.shapes:
                raise _refusal(f"which weights model {self._handles[number].name!r} has", traces)
            found.flags |= {number: new.flags} if new.flags != old.flags else {}
            if repr(new.settings) != repr(old.settings):
                found.settings[number] = self._settings(number, new.settings, old.settings, traces)
            is_written = self._looks <= 0 and new.weight_stamps != old.weight_stamps
            found.weights += [number] * (is_written or new.checksum != old.checksum)
            found.states += [number] * (new.state_stamps != old.state_stamps)
            self._guard_hooks(self._handles[number], old.hooks, traces)
        self._looks += _ALWAYS if found.weights else -self._of_batch
        self._deep_looks -= self._of_batch
        return found

    def spread(self, news: News) -> None:
        """Have `news` take effect on the other workers. All call it together."""
        group = self._system.engine.group
        for handle in (self._handles[number] for number in news.weights):
            take_from_first(handle, replicated(handle), group)
        for handle in (self._handles[number] for number in news.states):
            whole = group.broadcast(None if group.rank else pack(handle.state_dict()))
            if group.rank:
                handle.load_state_dict(unpack(whole))
        for number, flags in news.flags.items():
            self._handles[number].set_trainable_flags(flags)
            self._handles[number].record.revision += 1
        if group.rank:
            for number, state in news.attributes.items():
                load_attributes(self._holders[number], unpack(state))
            for number, settings in news.settings.items():
                self._handles[number].set_optimizer_settings(settings)

    def _is_data(self, number: int) -> bool:
        return number >= len(self._deep) and id(self._holders[number]) not in self._mutable

    def _note_mutable(self, holder: Any) -> None:
        if id(holder) in self._mutable:
            self._mutable[id(holder)] = [pair for pair in self._own(holder) if not _is_constant(pair[1])]

    def _read(self) -> tuple[list[_Holder], list[_Model]]:
        handles, looks, framework = self._handles, self._looks > 0, self._system.network.runtime.framework()
        apart = [*self._holders, *(part for h in handles for part in (*h.optimizers(), *h.variables().values()))]
        known, read = set(map(id, apart)), dict[int, tuple[Any, Any]]()

        def behind(value: Any) -> Any:
            if id(value) not in read:  # Layers often share a config. The value is kept, so that its id stays its own.
                read[id(value)] = value, values_behind([("", value)], known, framework)
            return read[id(value)][1]

        holders = []
        for number, holder in enumerate(self._holders):
            if is_deep := self._deep_looks > 0 or number < len(self._deep):
                self._note_mutable(holder)
            objects = dict(getattr(holder, "__dict__", {}))
            attributes = self._own(holder) if is_deep else self._mutable.get(id(holder), ())
            values = {name: behind(objects.get(name, value)) for name, value in attributes}
            holders.append(_Holder(objects, values, is_deep))
        return holders, [
            _Model(
                {name: tuple(weight.shape) for name, weight in handle.weights().items()},
                handle.trainable_flags(),
                handle.optimizer_settings(),
                checksum(replicated(handle) if looks else _small_buffers(handle)),
                {key for table in handle.hooks() for key in table},
                *handle.stamps(),
            )
            for handle in handles
        ]

    def _own(self, holder: Any) -> list[tuple[str, Any]]:
        found = [pair for pair in attributes_of(holder) if pair[0] not in _NOT_SETTINGS and "cache" not in pair[0]]
        return [*found, *code_of(holder)]

    def _state_of(
        self, number: int, names: Sequence[str], within: Sequence[str], traces: Sequence[Trace]
    ) -> dict[str, dict[str, Any]]:
        """That of the attributes `names`, of which those `within` were changed in place."""
        holder, state = self._holders[number], dict[str, dict[str, Any]](values={}, objects={})
        own, is_layer = dict(self._own(holder)), any(holder is layer for layer in self._all_layers)
        for name in filter(own.__contains__, names):
            if name == "__class__":
                raise _refusal(f"an attribute of the class {type(holder).__name__}", traces)
            if found := state_of_attribute(own[name]):
                state[found[0]][name] = found[1]
            elif (
                callable(own[name]) or name in within or not is_layer
            ):  # A layer may keep what its latest call has left.
                behind = "a global or enclosed variable of " * callable(own[name])
                raise _refusal(f"{behind}{type(holder).__name__}.{name}", traces)
        return state

    def _guard_hooks(self, handle: ModelHandle, known: set[int], traces: Sequence[Trace]) -> None:
        """A hook that only looks does no harm on one worker. One that replaces a value is refused when it does."""
        for table in handle.hooks():
            for key in table.keys() - known:
                refusal = _refusal(f"what model {handle.name!r} computes, by a hook,", traces)
                table[key] = functools.partial(_only_looking, table[key], str(refusal))

    def _settings(self, number: int, now: dict[str, Any], then: dict[str, Any], traces: Sequence[Trace]) -> Any:
        changed = {name: value for name, value in now.items() if repr(value) != repr(then.get(name))}
        if any(name.endswith("layout") for name in changed):
            raise _refusal(f"the parameter groups of model {self._handles[number].name!r}", traces)
        return changed


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | bytes | None)


def _small_buffers(handle: ModelHandle) -> dict[str, Any]:
    """Weights are compared after each epoch, and batch norm's statistics are each worker's own until then."""
    others = {*map(id, handle.weights().values()), *map(id, handle.statistics())}
    buffers = {name: variable for name, variable in replicated(handle).items() if id(variable) not in others}
    return {name: buffer for name, buffer in buffers.items() if math.prod(buffer.shape) <= _SMALL_BUFFER}


def _only_looking(hook: Callable[..., Any], refusal: str, *arguments: Any) -> None:
    result = hook(*arguments)
    if result is not None and not any(result is argument for argument in arguments):
        raise GraphError(refusal)


def _refusal(what: str, traces: Sequence[Trace]) -> GraphError:
    return GraphError(
        f"{' or '.join(type(trace).__name__ for trace in traces)} has changed {what} on the first worker, and that "
        "cannot be sent to the others. Set every_worker = True in the trace, so that each worker makes the change.\n"
        + "\n".join(map(made_at, traces))
    )
