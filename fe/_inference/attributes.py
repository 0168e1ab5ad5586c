"""What an op holds beyond the arguments that made it: a threshold that was tuned, a scaler that was fitted."""

import enum
import hashlib
import inspect
import itertools
import logging
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np

from fe._core.digests import hash_array
from fe._core.members import attributes_of, put_attributes
from fe._core.part import Part, is_ours
from fe.backend._dispatch import framework_name, to_number
from fe.backend._handle import ModelHandle

Path = list[list[Any]]
"""The way to a value inside an op, in steps of `["attribute", name]` or `["item", key]`."""

ABSENT = ...
"""Stands for an attribute or an item that is not there."""

_SCALARS = (type(None), bool, int, float, str, bytes)
_NO_STATE = (
    *(types.ModuleType, logging.Logger, ModelHandle),
    *(random.Random, np.random.Generator, np.random.RandomState),
)


def class_settings(part: Part) -> dict[str, Any]:
    """The numbers and texts that a user's op takes from its classes, where a script may have changed them."""
    names = {name for kind in type(part).__mro__ if not is_ours(kind) for name in vars(kind) if name[0] != "_"}
    values = {name: inspect.getattr_static(part, name) for name in sorted(names - vars(part).keys())}
    return {name: value for name, value in values.items() if type(value) in _SCALARS}


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor or a variable of either framework that holds values."""
    return _has_tensor_type(value) and hasattr(value, "numpy")


def _has_tensor_type(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype") and bool(framework_name(value))


def may_hold_samples(value: Any) -> bool:
    """Whether `value` is data, and neither a single number nor an object with workings of its own."""
    return isinstance(value, np.ndarray | str | bytes | Mapping | Sequence | Set) or _has_tensor_type(value)


def is_plain(value: Any) -> bool:
    """Whether `value` is data that comes back from a bundle with its type."""
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_plain, value))
    if type(value) is dict:
        return is_plain(list(value.items()))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufU" or (value.dtype.kind == "O" and is_plain(value.tolist()))
    return type(value) in _SCALARS or isinstance(value, PurePath | np.dtype)


def fingerprint(value: Any, models: Sequence[Any]) -> str:
    """A text that is equal for values that hold the same. A model counts by its place in `models`."""
    seen = {id(model): (model, f"model {number}") for number, model in enumerate(models)}

    def digest(item: Any) -> str:
        if type(item) in _SCALARS or isinstance(item, enum.Enum | PurePath | np.dtype | type | types.CodeType):
            return repr(item)
        if isinstance(item, Iterator):
            return "iterator"
        if id(item) not in seen:
            seen[id(item)] = item, "itself"
            parts = [type(item).__qualname__, *map(digest, _contents(item))]
            parts = sorted(parts) if isinstance(item, set | frozenset) else parts
            seen[id(item)] = item, hashlib.sha256(repr(parts).encode()).hexdigest()
        return seen[id(item)][1]

    return digest(value)


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        array = np.asarray(to_number(value))
        content = array.tolist() if array.dtype.kind in "OT" else hash_array(array)
        return array.dtype, array.shape, content
    if isinstance(value, _NO_STATE) or type(value).__name__ == "Generator" or _has_tensor_type(value):
        return ()
    if isinstance(value, Mapping):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.FunctionType):
        return value.__code__, value.__defaults__, inspect.getclosurevars(value).nonlocals
    if getattr(value, "__dict__", None):
        return [attributes_of(value)]
    try:
        parts = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # A lock, a file or a library's handle, which cannot be looked into.
        return ()
    return [parts] if isinstance(parts, str) else [*parts[1:3], *(list(rest or ()) for rest in parts[3:5])]


def changes(
    now: Any, made: Any, path: Path, encode: Callable[[Any], Any], models: Sequence[Any]
) -> Iterator[tuple[Path, Any]]:
    """What turns `made` into `now`: pairs of a path and an encoded value. Raises a ValueError if nothing can."""
    if now is made or fingerprint(now, models) == fingerprint(made, models):
        return
    is_named = isinstance(now, types.FunctionType | types.BuiltinFunctionType | np.ufunc | enum.Enum | type)
    if now is ABSENT or is_plain(now) or is_tensor(now) or is_named or any(now is model for model in models):
        yield path, encode(now)
        return
    if type(now) is type(made) and isinstance(now, MutableMapping):
        step, new, old = "item", dict(now), dict(made)
    elif type(now) is type(made) and isinstance(now, list | tuple) and len(now) == len(made):
        step, new, old = "item", dict(enumerate(now)), dict(enumerate(made))
    elif type(now) is type(made) and getattr(now, "__dict__", None) and len(path) < 32:
        step, new, old = "attribute", attributes_of(now), attributes_of(made)
    elif type(now) in (list, tuple) and all(map(is_tensor, now)):
        yield path, encode(now)
        return
    else:
        raise ValueError(f"a {type(now).__name__} cannot be stored")
    for key in {**old, **new}:
        yield from changes(new.get(key, ABSENT), old.get(key, ABSENT), [*path, [step, key]], encode, models)


def put(owner: Any, path: Path, value: Any) -> None:
    """Set what `path` leads to. A variable keeps its identity."""
    for step, key in path[:-1]:
        owner = attributes_of(owner)[key] if step == "attribute" else owner[key]
    step, key = path[-1]
    holder = attributes_of(owner) if step == "attribute" else owner
    old: Any = holder.get(key) if isinstance(holder, Mapping) else holder[key]
    if value is ABSENT:
        holder.pop(key, None)
    elif is_tensor(value) and hasattr(old, "assign"):
        old.assign(value)
    else:
        holder[key] = value
    if step == "attribute":
        put_attributes(owner, holder)
