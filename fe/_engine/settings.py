"""The values through which a trace can change what a step does, on either framework."""

import collections
import functools
import itertools
import math
import types
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from fe._core.members import attributes_of as members_of
from fe._core.part import is_ours
from fe._plan.spec import StepRates
from fe._step.runtime import NetworkRuntime
from fe.backend._dispatch import framework_name, handle_of, is_distributed, to_number
from fe.backend._framework import Framework

_DEPTH = 4
_MOST_ITEMS = 100
_MOST_ELEMENTS = 4096
"""Of a longer container only the first items are compared, and a larger tensor is not."""
_SCALARS = (int, float, str, bytes, np.generic, types.NoneType)


class Settings:
    """What ops, layers and optimizers hold now: attributes, small tensors, and what their functions refer to.

    Args:
        network: The Network's runtime.
        rates: Those that are set inside each step. Their optimizers are left out, and their functions are added.
    """

    def __init__(self, network: NetworkRuntime, rates: Sequence[StepRates]) -> None:
        self._framework, self._handles = network.framework(), [handle_of(model) for model in network.models()]
        self._ops, self._steered = network.all_ops(), {id(each.handle.model) for each in rates}
        self._rate_functions = [("what lr_fn reads", function) for each in rates for function in each.functions]
        self._values = self._read()

    def changed(self) -> str | None:
        """The name of a value that is no longer the same, if there is one."""
        pairs = itertools.zip_longest(self._read(), self._values)
        return next(((new or old)[0] for new, old in pairs if new != old), None)

    def _read(self) -> list[tuple[str, object]]:
        found: list[tuple[str, object]] = []
        roots: list[tuple[str, Any]] = [*self._rate_functions]
        seen = {id(op) for op in self._ops}

        def add(name: str, entries: Iterable[tuple[str, Any]]) -> None:
            roots.extend((f"{name}.{key}", value) for key, value in entries)

        for op in self._ops:
            add(type(op).__name__, attributes_of(op))
            add(type(op).__name__, code_of(op))
        for handle in self._handles:
            layers, optimizer = (
                [handle.model, *handle.layers().values()],
                getattr(handle.model, "current_optimizer", None),
            )
            seen.update(map(id, (*layers, *handle.optimizers())))
            found.append((f"what is trainable in model {handle.name!r}", handle.trainable_flags()))
            add(handle.name, handle.variables().items())
            for layer in layers:
                add(type(layer).__name__, [*attributes_of(layer), *code_of(layer)])
            if optimizer is not None and id(handle.model) not in self._steered:
                found.append((f"the learning rate of model {handle.name!r}", handle.rates()))
                add(type(optimizer).__name__, (pair for pair in attributes_of(optimizer) if pair[0] != "state"))
        return found + values_behind(roots, seen, self._framework)


def values_behind(roots: Iterable[tuple[str, Any]], seen: Set[int], framework: Framework) -> list[tuple[str, object]]:
    """The plain values that `roots` lead to, each under the name of its root. Objects in `seen` are passed over."""
    found: list[tuple[str, object]] = []
    waiting, met = collections.deque((name, value, 1) for name, value in roots), set()
    while waiting:
        name, value, depth = waiting.popleft()
        if isinstance(value, _SCALARS):
            found.append((name, value if value == value else "nan"))
        elif id(value) not in seen and id(value) not in met:
            met.add(id(value))
            if isinstance(value, np.ndarray) or framework.is_tensor(value):
                found.append((name, _elements(value, framework)))
            elif depth < _DEPTH:
                found.append((name, id(value) if isinstance(value, types.FunctionType) else None))
                waiting.extend((name, part, depth + 1) for part in itertools.islice(_parts(value), _MOST_ITEMS))
    return found


def _elements(tensor: Any, framework: Framework) -> bytes | None:
    unreadable = framework.is_traced(tensor) or getattr(tensor, "is_sparse", False) or is_distributed(tensor)
    if unreadable or None in (shape := [*tensor.shape]):
        return None
    return to_number(tensor).tobytes() if math.prod(shape) <= _MOST_ELEMENTS else None


def attributes_of(holder: Any) -> Iterator[tuple[str, Any]]:
    """Those of a library's own class are settings only if they are public."""
    kind = type(holder)
    is_library = _is_library(kind)
    for name, value in getattr(holder, "__dict__", {}).items():
        plain = isinstance(value, _SCALARS) or not framework_name(holder)
        if not name.startswith("__") and (name[0] != "_" or (plain and not is_library)):
            yield name, value


def code_of(holder: Any) -> list[tuple[str, Any]]:
    """The class of a user's op or layer, and the method through which it reads globals."""
    kind = type(holder)
    methods = [(name, getattr(kind, name)) for name in ("forward", "call") if hasattr(kind, name)]
    return [] if _is_library(kind) or not methods else [methods[0], ("__class__", kind)]


def _is_library(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("fe", "torch", "keras", "builtins")


def _is_data(value: Any) -> bool:
    return not (callable(value) or isinstance(value, types.ModuleType) or hasattr(type(value), "__get__"))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | collections.deque):
        return value
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        return () if is_ours(value) else _read_by(value)
    if isinstance(value, type):
        members = (pair for base in value.__mro__ if not _is_library(base) for pair in vars(base).items())
        return (member for name, member in members if name[0] != "_" and _is_data(member))
    if isinstance(value, types.ModuleType) or is_ours(type(value)):
        return ()
    if not hasattr(value, "__dict__"):
        return (part for name, part in members_of(value).items() if name[0] != "_")
    return (part for _, part in attributes_of(value))


def _read_by(function: types.FunctionType) -> list[Any]:
    """Its enclosed and global variables, and the values that it may read of the modules among them."""
    names = function.__code__.co_names
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    found = [*cells, *(function.__globals__[name] for name in names if name in function.__globals__)]
    modules = [vars(module) for module in found if isinstance(module, types.ModuleType)]
    return found + [module[name] for module in modules for name in names if name in module and _is_data(module[name])]
