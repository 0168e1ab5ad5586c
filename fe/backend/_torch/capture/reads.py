"""All that a captured graph takes for granted: Python's values, the layouts of tensors, and torch's settings."""

import contextlib
import gc
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from fe.backend._framework import Tensor
from fe.backend._reads.code import Names, is_installed, names_in, nested, package_of
from fe.backend._reads.search import Search, read_by_framework
from fe.backend._reads.snapshot import MISSING, Snapshot, same
from fe.backend._torch.capture import private
from fe.backend._torch.capture.purity import impure_name

if TYPE_CHECKING:
    from fe.backend._torch.handle import TorchHandle

_ATTACHED = "fe_input_spec"
"""What the first call of a model adds to it."""


class _TorchSearch(Search):
    """Also finds tensors, and keeps a copy of the attributes of each object that it meets."""

    _layer, _leaves = torch.nn.Module, (torch.dtype, torch.device)

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.layers: list[torch.nn.Module] = []
        self.cached: set[types.CodeType] = set()
        self.impure: list[str] = []
        self.copies: dict[int, tuple[str, dict[str, Any], dict[str, Any]]] = {}
        self.followed: set[types.CodeType] = set()

    def follow(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Add what some code that is about to run mentions."""
        function = types.FunctionType(code, namespace, closure=tuple(types.CellType() for _ in code.co_freevars))
        functions = [function]
        if not self._is_users(function):
            names = names_in(code, True)
            self.attributes |= names.attributes
            if package_of(function) in self._packages:  # It has made a layer or an op.
                for name in sorted(names.variables & namespace.keys()):
                    self._entry(namespace, name, name)
        elif {*code.co_freevars} - {"__class__"}:
            functions = [item for item in gc.get_referrers(code) if isinstance(item, types.FunctionType)]
        self.run(functions)

    def _reach(self, value: Any, label: str) -> None:
        # It may be called by fe, or by `functools.partial`, where no witness sees that.
        if isinstance(value, types.BuiltinFunctionType) and (name := impure_name(value)):
            self.impure.append(name)
        super()._reach(value, label)

    def _reach_object(self, value: Any, label: str) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            if not vars(value):
                return
        elif hasattr(type(value), "cache_clear") and isinstance(inner := inspect.unwrap(value), types.FunctionType):
            self.cached.add(inner.__code__)
        super()._reach_object(value, label)

    def _enter_layer(self, layer: Any, label: str) -> bool:
        self.layers.append(layer)
        return True

    def _names_in(self, code: types.CodeType) -> Names:
        return names_in(code, True)

    def _follow(self, function: types.FunctionType) -> None:
        if self._is_users(function):
            self.followed.update(nested(function.__code__))
        super()._follow(function)

    def _open(self, holder: Any) -> None:
        own = getattr(holder, "__dict__", None)
        if type(own) is dict and not isinstance(holder, types.ModuleType):
            self.copies.setdefault(id(own), (type(holder).__name__, own, dict(own)))
        super()._open(holder)

    def _theirs(self, holder: Any, kind: type) -> frozenset[str]:
        if not isinstance(holder, torch.nn.Module):
            return super()._theirs(holder, kind)
        return (read_by_framework(kind) | {"current_optimizer"}) - {"train"}

    def _mentioned(self, kind: type, theirs: frozenset[str]) -> set[str]:
        return self.attributes - {"train"} if issubclass(kind, torch.nn.Module) else set(self.attributes)

    def _is_setting(self, name: str, value: Any, kind: type) -> bool:
        if issubclass(kind, torch.nn.Module):
            return "state_dict" not in name and name != "_non_persistent_buffers_set"
        return super()._is_setting(name, value, kind)

    def _is_users(self, item: Any) -> bool:
        """An installed package is followed only as far as its code runs: a layer may mention all of `transformers`."""
        return not is_installed(item)


class Reads:
    """Gathers, while some code is captured, what it reads. It also finds and undoes what that code changes."""

    def __init__(self) -> None:
        self._search = _TorchSearch()
        self.cached = self._search.cached
        """The code of the functions whose results `functools` keeps."""
        self._found: list[Snapshot] = []
        """Each was taken before any code that mentions its places had run."""
        self.state = Snapshot()
        """The places that fe's own code has read."""
        self._conditions: list[Callable[[], bool]] = []
        self._modes: list[tuple[TorchHandle, list[bool], Callable[[], None]]] = []
        self._variables: dict[ContextVar[Any], Any] = {}

    def start(self, roots: Sequence[Any]) -> str | None:
        """Search from `roots`. Returns why there can be no graph, if so."""
        self._search.run([*roots, private.MODULE_HOOKS])
        return self._take()

    def follow(self, code: types.CodeType, namespace: dict[str, Any]) -> str | None:
        """Like `start`, from code that is about to run."""
        if code in self._search.followed:
            return None
        self._search.follow(code, namespace)
        return self._take()

    def _take(self) -> str | None:
        search, found = self._search, self._search.snapshot
        if not found.is_empty():
            search.snapshot = Snapshot()
            found.take()
            self._found.append(found)
        compiled = [type(layer).__name__ for layer in search.layers if private.is_compiled(layer)]
        reasons = [
            *(f"uses {label}, which gives new values" for label in (*search.unseeded, *search.iterators)),
            *(f"calls {name}" for name in search.impure),
            *(f"uses {label}, which is too large to watch for changes" for label in found.oversized()),
            *(f"uses a {name} that is compiled already" for name in compiled),
        ]
        return next(iter(reasons), None)

    def add_state(self, namespace: dict[str, Any], name: str) -> None:
        """An entry that fe's own code reads. If it is a tensor, graphs may hold that."""
        self.state.add_entry(namespace, name, name)
        if isinstance(value := namespace.get(name), torch.Tensor):
            self._search.tensors[id(value)] = value

    def add_variable(self, variable: ContextVar[Any]) -> str | None:
        """Like `start`, from a context variable that is about to be used. The code may set it, if it also resets it."""
        if variable in self._variables:
            return None
        value = self._variables[variable] = variable.get(MISSING)
        self._conditions.append(lambda: same(variable.get(MISSING), value))
        with contextlib.suppress(LookupError):  # It has neither a value nor a default.
            self._search.run([variable.get()])
        return self._take()

    def assume(self, read: Callable[[], Any]) -> None:
        """Graphs hold only while `read` gives what it does now."""
        value = read()
        self._conditions.append(lambda: read() == value)

    def add_model(self, handle: "TorchHandle") -> None:
        """A model that is about to be called, which may change its mode."""
        record = handle.record
        if all(known.model is not handle.model for known, *_ in self._modes):
            self._modes.append((handle, _modes_of(handle), handle.modes.snapshot()))
            self.assume(
                lambda: (record.tuning, record.precision, record.channels_last, record.kept_in_eval, [*record.held])
            )
            if record.precision:
                self.assume(lambda: [(ending.final, ending.count) for ending in record.endings.values()])

    def undo_modes(self) -> list[Callable[[], None]]:
        """Put the models back into their modes. Returns what brings about those that the code left them in."""
        effects = []
        for handle, before, restore in self._modes:
            if _modes_of(handle) != before:
                effects += [handle.modes.snapshot(), _mode_unknown(handle)]
            restore()
        self._modes.clear()
        return effects

    def undo(self) -> str | None:
        """Put back all that the code has changed in Python, but for its context. Returns the first change, if any."""
        changes = [f"draws from {label}" for found in self._found for label in found.draws()]
        changes += [f"changes {label}" for found in self._found for label, _ in found.changes()]
        left = [each.name for each, value in self._variables.items() if not same(each.get(MISSING), value)]
        changes += [f"changes the context variable {name}" for name in left]
        for found in reversed(self._found) if changes else ():
            found.restore()
        for kind, own, before in self._search.copies.values():
            for name in _differences(own, before):
                changes.append(f"changes {kind}.{name}")
                own.update({name: before[name]}) if name in before else own.pop(name)
        return next(iter(changes), None)

    def knows(self, tensor: Tensor) -> bool:
        """Whether it would be seen if another tensor took its place."""
        return id(tensor) in self._search.tensors

    def guard(self) -> "Guard":
        """For the values as they are now."""
        for found in self._found:
            self.state.include(found)
        self.state.take()
        return Guard(self.state, list(self._search.tensors.values()), self._search.layers, self._conditions)


def _modes_of(handle: "TorchHandle") -> list[bool]:
    return [layer.training for layer in handle.nested_layers()]


def _mode_unknown(handle: "TorchHandle") -> Callable[[], None]:
    return lambda: setattr(handle.record, "training", None)


def _differences(now: dict[str, Any], before: dict[str, Any]) -> Iterator[str]:
    for name in sorted({*now, *before} - {_ATTACHED, "train"}):
        if not same(now.get(name, MISSING), before.get(name, MISSING)):
            yield name


class Guard:
    """Tells whether all is still as it was. That is asked before each step, so C does the loops."""

    def __init__(
        self, snapshot: Snapshot, tensors: list[Tensor], layers: Sequence[Any], conditions: Sequence[Callable[[], bool]]
    ) -> None:
        self._snapshot, self._conditions = snapshot, [private.settings_guard(), *conditions]
        self._tensors = [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_nested]
        self._layouts = private.layout_guard(self._tensors)
        self._weights = [tensor for tensor in tensors if tensor.requires_grad]
        self._namespaces = list(map(vars, layers))
        self._sizes = list(map(len, self._namespaces))

    def holds(self) -> bool:
        if not (self._snapshot.holds() and self._layouts(*self._tensors)) or self.has_hooks():
            return False
        for condition in self._conditions:
            if not condition():
                return False
        return list(map(len, self._namespaces)) == self._sizes

    def has_hooks(self) -> bool:
        """Whether a hook waits for the gradient of a weight."""
        before, after = private.TENSOR_HOOKS
        return any(map(before, self._weights)) or any(map(after, self._weights))

    def change(self) -> str:
        return next((label for label, _ in self._snapshot.changes()), "a weight or a setting")
