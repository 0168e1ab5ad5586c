"""What the traces on the first worker change of the ops, the models and the data reaches the others, or is refused."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fe._core.errors import GraphError
from fe._core.part import is_ours, made_at
from fe._engine.settings import attributes_of, values_behind
from fe._engine.workers.replicas import checksum, replicated, take_from_first
from fe._state.attributes import load_attributes, state_of_attribute
from fe._state.codec import Packed, pack, unpack
from fe.backend._dispatch import handle_of
from fe.schedule.schedule import all_values
from fe.summary import System
from fe.trace import Trace

_NOT_SETTINGS = frozenset(("training", "train", "fe_input_spec", "optimizer", "current_optimizer", "runtime"))
_FIRST_STEPS = 3
"""After this many, a batch's hooks that have left the weights alone are trusted, until the replicas are compared."""


@dataclass
class News:
    """What has changed on the first worker.

    Attributes:
        attributes: By the number of their holder.
        flags: By the number of the model, which of its parts are trainable.
        settings: Likewise those of its optimizers.
        weights: The models whose weights have changed.
    """

    attributes: dict[int, Packed] = field(default_factory=dict)
    flags: dict[int, list[bool]] = field(default_factory=dict)
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    weights: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Changes:
    """Looks at everything that a step or a loader depends on, before and after the hooks of one event.

    Around a batch's hooks, the attributes of layers and data sets are compared by identity, which is quick.
    """

    def __init__(self, system: System, of_batch: bool) -> None:
        self._system, self._of_batch, network = system, of_batch, system.network
        self._handles = [handle_of(model) for model in network.runtime.models()]
        self._all_layers = [layer for handle in self._handles for layer in (handle.model, *handle.layers().values())]
        ops = [*network.runtime.all_ops(), *system.pipeline.runtime.all_ops(), *all_values(network.slicers)]
        data = [source.given for _, _, source in system.pipeline.runtime.all_sources() if not source.streams]
        self._deep = [*ops, system.pipeline, network]
        self._holders = [*self._deep, *(given for given in data if not is_ours(type(given))), *self._all_layers]
        self._looks = _FIRST_STEPS

    def note(self) -> None:
        """Remember how things are."""
        self._before = self._read()

    def news(self, traces: Sequence[Trace]) -> News:
        """What `traces` have changed since `note`."""
        (holders, flags, settings, marks), before, found = self._read(), self._before, News()
        for number, (now, then) in enumerate(zip(holders, before[0], strict=True)):
            same = operator.is_ if self._is_shallow(number) else operator.eq
            if len(now) != len(then) or not all(map(same, now.values(), then.values())):
                names = [name for name in now if name not in then or not same(now[name], then[name])]
                if any((state := self._state_of(number, names, traces)).values()):
                    found.attributes[number] = pack(state)
        for number in range(len(self._handles)):
            found.flags |= {number: flags[number]} if flags[number] != before[1][number] else {}
            if settings and repr(settings[number]) != repr(before[2][number]):
                found.settings[number] = self._settings(number, settings[number], before[2][number], traces)
            found.weights += [number] if marks and marks[number] != before[3][number] else []
        self._looks = _FIRST_STEPS * 2**62 if found.weights else self._looks - self._of_batch
        return found

    def spread(self, news: News) -> None:
        """Have `news` take effect on the other workers. All call it together."""
        group = self._system.engine.group
        for handle in (self._handles[number] for number in news.weights):
            take_from_first(handle, replicated(handle), group)
        for number, flags in news.flags.items():
            self._handles[number].set_trainable_flags(flags)
            self._handles[number].record.revision += 1
        if group.rank:
            for number, state in news.attributes.items():
                load_attributes(self._holders[number], unpack(state))
            for number, settings in news.settings.items():
                self._handles[number].set_optimizer_settings(settings)

    def _is_shallow(self, number: int) -> bool:
        return self._of_batch and number >= len(self._deep)

    def _read(self) -> tuple[list[dict[str, Any]], list[list[bool]], list[dict[str, Any]], list[int]]:
        handles, looks, framework = self._handles, self._looks > 0, self._system.network.runtime.framework()
        apart = [*self._holders, *(part for h in handles for part in (*h.optimizers(), *h.variables().values()))]
        known = set(map(id, apart))
        holders = [
            dict(getattr(holder, "__dict__", {}))
            if self._is_shallow(number)
            else {name: values_behind([(name, value)], known, framework) for name, value in self._own(holder)}
            for number, holder in enumerate(self._holders)
        ]
        settings = [handle.optimizer_settings() for handle in handles]
        marks = [checksum(replicated(handle)) for handle in handles if looks]
        return holders, [handle.trainable_flags() for handle in handles], settings, marks

    def _own(self, holder: Any) -> list[tuple[str, Any]]:
        found = [pair for pair in attributes_of(holder) if pair[0] not in _NOT_SETTINGS and "cache" not in pair[0]]
        has_users_code = hasattr(holder, "forward") and not is_ours(type(holder))
        return [*found, *([("forward", type(holder).forward)] if has_users_code else [])]

    def _state_of(self, number: int, names: Sequence[str], traces: Sequence[Trace]) -> dict[str, dict[str, Any]]:
        holder, state = self._holders[number], dict[str, dict[str, Any]](values={}, objects={})
        own, is_layer = dict(self._own(holder)), any(holder is layer for layer in self._all_layers)
        for name in filter(own.__contains__, names):
            if found := state_of_attribute(own[name]):
                state[found[0]][name] = found[1]
            elif callable(own[name]) or not is_layer:  # A layer may keep what its latest call has left.
                behind = "a global or enclosed variable of " * callable(own[name])
                raise _refusal(f"{behind}{type(holder).__name__}.{name}", traces)
        return state

    def _settings(self, number: int, now: dict[str, Any], then: dict[str, Any], traces: Sequence[Trace]) -> Any:
        changed = {name: value for name, value in now.items() if repr(value) != repr(then.get(name))}
        if any(name.endswith("layout") for name in changed):
            raise _refusal(f"the parameter groups of model {self._handles[number].name!r}", traces)
        return changed


def _refusal(what: str, traces: Sequence[Trace]) -> GraphError:
    return GraphError(
        f"{' or '.join(type(trace).__name__ for trace in traces)} has changed {what} on the first worker, and that "
        "cannot be sent to the others. Set every_worker = True in the trace, so that each worker makes the change.\n"
        + "\n".join(map(made_at, traces))
    )
