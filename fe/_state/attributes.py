"""The state of a user's op or trace that defines no `state_dict`: whichever of its attributes can be stored."""

import collections
import dis
import enum
import functools
import importlib
import inspect
import logging
import os
import random
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.members import MADE_BY, methods_from, package_of
from fe._core.nest import leaves
from fe._core.part import Part, is_ours
from fe._state.codec import is_plain, pack, unpack
from fe.backend._dispatch import framework_name, get_framework, to_number
from fe.backend._handle import ModelHandle

_LIBRARIES = ("fe", "torch", "keras", "tensorflow")
_FIXED = {"system", "per_ds", *MADE_BY, "__fe_per_ds_on__", "__fe_per_ds_copies__"}
_GENERATORS = ("Random", "Generator", "RandomState", "SeedGenerator")
_NO_STATE = {"training", "built", "name", "model_name", "mixed_precision", "optimizer", "current_optimizer", "compiled"}
_NO_STATE |= {"supports_jit", "steps_per_execution", "stop_training", "_build_shapes_dict", "_build_at_init"}


def defines_state(kind: type) -> bool:
    """Whether a user has written the `state_dict` of this class."""
    return any("state_dict" in vars(base) for base in kind.__mro__ if not is_ours(base))


@functools.cache
def _set_by_libraries(kind: type) -> frozenset[str]:
    """The attributes that the base classes from fe and the frameworks assign, and so save if need be."""
    return frozenset(_FIXED).union(*map(_set_by, methods_from(kind, _LIBRARIES)))


@functools.cache
def _set_by(method: Any) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(method) if step.opname == "STORE_ATTR")


def _settings(part: Part) -> dict[str, Any]:
    """The constructor's arguments that cannot change in place. The script gives them again, maybe with a new value."""
    args, kwargs = part.__fe_arguments__
    try:
        given = inspect.signature(type(part).__init__).bind_partial(part, *args, **kwargs).arguments
    except (TypeError, ValueError):
        return {}
    return {name: value for name, value in given.items() if _is_immutable(value)}


def _is_immutable(value: Any) -> bool:
    kinds = int | float | str | None | enum.Enum | re.Pattern | slice | range | os.PathLike | np.dtype
    return isinstance(value, kinds) or type(value).__name__ in ("dtype", "DType", "device")


def _own(part: Part) -> Iterator[tuple[str, Any]]:
    if not is_ours(type(part)):
        kind: type = type(part)
        theirs, settings = _set_by_libraries(kind), _settings(part)
        for name, value in vars(part).items():
            if name not in theirs and not (name in settings and settings[name] is value):
                yield name, value


def save_attributes(part: Part, models: Sequence[Any] = ()) -> tuple[dict[str, Any], list[str]]:
    """The state in the attributes of `part`, and the names of those that cannot be saved. `models` are saved anyway."""
    values, objects, lost = {}, {}, []
    for name, value in _own(part):
        if is_plain(value):
            values[name] = value
        elif all(_holds_no_state(leaf, models) for leaf in leaves(value)):
            continue
        elif (state := _state_of(value)) is not None and is_plain(state):
            objects[name] = state
        else:
            lost.append(name)
    return {"values": values, "objects": objects}, lost


def state_of_attribute(value: Any) -> tuple[str, Any] | None:
    """Where `save_attributes` would put `value`, and in what form. None if it cannot be saved."""
    if is_plain(value):
        return "values", value
    is_generator_or_variable = type(value).__name__ in _GENERATORS or hasattr(value, "assign")
    return ("objects", _state_of(value)) if is_generator_or_variable and _state_of(value) is not None else None


def save_generators(part: Part) -> dict[str, Any]:
    """Like `save_attributes`, for those that are random generators, as a copy."""
    found = {name: value for name, value in _own(part) if type(value).__name__ in _GENERATORS}
    return unpack(pack({"values": {}, "objects": {name: _state_of(value) for name, value in found.items()}}))


def save_layer_attributes(handle: ModelHandle) -> dict[str, dict[str, Any]]:
    """By the number of the layer, where the model is 0, the attributes that may change during a run.

    Of a framework's layer those are its public numbers, such as a dropout rate. Of a user's, all plain data.
    """
    saved: dict[str, dict[str, Any]] = {}
    for at, layer in enumerate([handle.model, *handle.layers().values()]):
        kind: type = type(layer)
        values = {
            name: value
            for name, value in vars(layer).items()
            if name not in _NO_STATE
            and (
                (name[0] != "_" and type(value) in (bool, int, float))
                if package_of(kind) in _LIBRARIES or name in _set_by_libraries(kind)
                else name not in _library_state(handle.framework.name) and _is_layer_state(value)
            )
        }
        saved |= {str(at): values} if values else {}
    return saved


@functools.cache
def _library_state(framework: str) -> frozenset[str]:
    """The attributes that a framework puts on every layer."""
    library = importlib.import_module({"torch": "torch.nn", "tf": "keras"}[framework])
    return frozenset(vars(library.Module() if framework == "torch" else library.Layer(name="plain")))


def _is_layer_state(value: Any) -> bool:
    """Whether `value` is plain data that is neither a weight nor a result which the last call left behind."""
    if any(
        getattr(leaf, "requires_grad", False) or hasattr(leaf, "assign") or hasattr(leaf, "graph")
        for leaf in leaves(value)
    ):
        return False
    return is_plain(value)


def load_attributes(part: object, saved: Mapping[str, Any]) -> None:
    """Go back to what `save_attributes` returned."""
    for name, value in saved["values"].items():
        if not _fill(getattr(part, name, None), value):
            setattr(part, name, value)
    for name, state in saved["objects"].items():
        if (holder := getattr(part, name, None)) is not None:
            _load_state(holder, state)


def _holds_no_state(value: Any, models: Sequence[Any]) -> bool:
    if isinstance(value, Part | type | types.ModuleType | logging.Logger | int | float | str | None):
        return True
    if any(value is known for model in models for known in (model, getattr(model, "current_optimizer", None))):
        return True
    weighted = getattr(value, "variables", None) or (hasattr(value, "state_dict") and value.state_dict())
    return callable(value) and not weighted


def _state_of(value: Any) -> Any:
    """The state of a generator, or of an object that can give and take its own."""
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "get_state") and hasattr(value, "set_state"):
        return value.get_state()
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict()
    return [to_number(variable) for variable in _variables(value)] or None


def _load_state(holder: Any, state: Any) -> None:
    if isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    elif hasattr(holder, "set_state"):
        holder.set_state(state)
    elif hasattr(holder, "load_state_dict"):
        holder.load_state_dict(state)
    else:
        for variable, value in zip(_variables(holder), state, strict=True):
            variable.assign(value)


def _variables(value: Any) -> list[Any]:
    """The variables of a Keras layer or metric, or of a TensorFlow or Keras generator."""
    if not hasattr(value, "__dict__") or framework_name(value) != "tf" or isinstance(value, dict | list | tuple):
        return []
    found = getattr(value, "variables", None) or [getattr(value, "state", value)]
    return [variable for variable in found if hasattr(variable, "assign")]


def _fill(current: Any, saved: Any) -> bool:
    """Write `saved` into `current`, if that can be done: the script or a compiled step may hold the same object."""
    if isinstance(current, list) and isinstance(saved, list):
        kept = [_refill(old, new) for old, new in zip(current, saved, strict=False)]
        current[:] = [*kept, *saved[len(kept) :]]
    elif isinstance(current, dict) and isinstance(saved, dict):
        factory = getattr(current, "default_factory", None) if isinstance(saved, collections.defaultdict) else None
        # An inner defaultdict gets its factory, which could not be stored, from the outer one.
        items = {key: _refill(current.get(key, factory and factory()), value) for key, value in saved.items()}
        current.clear()
        dict.update(current, items) if isinstance(current, collections.Counter) else current.update(items)
    elif (name := framework_name(current)) and get_framework(name).is_tensor(current):
        return get_framework(name).overwrite(current, saved)
    else:
        return False
    return True


def _refill(current: Any, saved: Any) -> Any:
    # An inner list or dict may stand in several places, as in `[[]] * 3`, so only what needs its identity keeps it.
    keeps_identity = isinstance(current, collections.defaultdict) or framework_name(current)
    return current if keeps_identity and _fill(current, saved) else saved
