"""Read and put back the attributes of an object and the items of a container, and tell whose they are."""

import collections
import functools
import inspect
import operator
import types
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

MADE_BY = frozenset({"__fe_origin__", "__fe_arguments__"})
"""The attributes in which a `Described` remembers how it was made."""


def package_of(kind: type) -> str:
    """The top-level package that defines a class."""
    return str(kind.__module__).partition(".")[0]


def methods_from(kind: type, packages: Collection[str]) -> list[types.FunctionType]:
    """The methods and property accessors of those classes in the ancestry of `kind` that `packages` define."""
    members = [item for base in kind.__mro__ if package_of(base) in packages for item in vars(base).values()]
    members += [accessor for item in members if isinstance(item, property) for accessor in (item.fget, item.fset)]
    return [inspect.unwrap(item) for item in members if isinstance(item, types.FunctionType)]


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(name for base in bases for name, item in vars(base).items() if inspect.ismemberdescriptor(item))


def attributes_of(owner: object, without: Collection[str] = MADE_BY) -> dict[str, Any]:
    """What the dict and the slots of `owner` hold, read past any `__getattribute__`."""
    kind: type = type(owner)
    found: dict[str, Any] = {}
    for name in ("__dict__", *_slots(kind)):
        with suppress(AttributeError):  # It has no dict, or the slot is empty.
            item = object.__getattribute__(owner, name)
            found.update(item if name == "__dict__" else {name: item})
    return {name: item for name, item in found.items() if name not in without}


def set_attribute(owner: object, name: str, value: Any) -> None:
    """Set an attribute, past any `__setattr__` or property."""
    kind: type = type(owner)
    if name in _slots(kind):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def put_attributes(owner: object, saved: Mapping[str, Any], without: Collection[str] = MADE_BY) -> None:
    """Make `attributes_of(owner, without)` be `saved`."""
    now = attributes_of(owner, without)
    for name in now.keys() - saved.keys():
        object.__delattr__(owner, name)
    for name, value in saved.items():
        if name not in now or now[name] is not value:
            set_attribute(owner, name, value)


def same_items(now: Collection[Any], before: Collection[Any]) -> bool:
    """Whether both hold the very same objects, in the same order."""
    return len(now) == len(before) and all(map(operator.is_, now, before))


def items_in(container: Any) -> list[Any] | dict[Any, Any]:
    """What a container holds now, for `put_items`."""
    return dict(container.items()) if isinstance(container, dict) else list(container)


def put_items(container: Any, saved: list[Any] | dict[Any, Any]) -> None:
    """Make a dict, a set, a deque or a mutable sequence hold what `items_in` gave. One that does is not touched."""
    if isinstance(saved, dict):
        if not (same_items(container, saved) and same_items(container.values(), saved.values())):
            container.clear()
            for key, item in saved.items():  # A Counter's `update` would add.
                container[key] = item
    elif same_items(container, saved):
        return
    elif isinstance(container, set | list | collections.deque):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
    else:
        container[:] = saved
