"""Nested values as JSON, and back. A stored format is a Codec with a table of the kinds of value that JSON lacks."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Fields = dict[str, Any]


class NotPlain(TypeError):
    """A value has no stored form."""


class Kind(NamedTuple):
    """A kind of value that JSON lacks.

    Attributes:
        tag: Its name in a file.
        holds: Whether a value is of this kind.
        split: Gives the fields of such a value, which are encoded in turn.
        join: Takes those fields, and gives the value.
    """

    tag: str
    holds: Callable[[Any], bool]
    split: Callable[[Any], Fields]
    join: Callable[..., Any]


class Codec:
    """Stores what JSON lacks as an object whose `$` is the tag of the first of `kinds` that holds it."""

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self._kinds = kinds

    def encode(self, value: Any) -> Any:
        """`value` as JSON."""
        exact = type(value)
        if value is None or exact in (bool, int, str) or (exact is float and math.isfinite(value)):
            return value
        if exact is list:
            return [self.encode(item) for item in value]
        if exact is dict and self.is_object(value):
            return {key: self.encode(item) for key, item in value.items()}
        for kind in self._kinds:
            if kind.holds(value):
                return self.tagged(kind.tag, {name: self.encode(item) for name, item in kind.split(value).items()})
        return self.encode_other(value)

    def decode(self, stored: Any) -> Any:
        """The value that `encode` was given."""
        if isinstance(stored, list):
            return [self.decode(item) for item in stored]
        if not isinstance(stored, dict):
            return stored
        return self.untagged({name: self.decode(item) for name, item in stored.items()})

    def is_object(self, value: Mapping[Any, Any]) -> bool:
        """Whether a dict is stored as a JSON object with the same keys."""
        return "$" not in value and all(type(key) is str for key in value)

    def encode_other(self, value: Any) -> Any:
        """A value that none of the kinds holds."""
        raise NotPlain(f"a {type(value).__name__} is not plain data")

    def tagged(self, tag: str, fields: Fields) -> Any:
        """The JSON object of a value with these encoded fields."""
        return {"$": tag, **fields}

    def untagged(self, fields: Fields) -> Any:
        """The value of a JSON object whose fields have been decoded."""
        if "$" not in fields:
            return fields
        if (tag := fields.pop("$")) not in self.joins:
            raise ValueError(f"it holds a value of the unknown kind {tag!r}")
        return self.joins[tag](**fields)

    @functools.cached_property
    def joins(self) -> dict[str, Callable[..., Any]]:
        """The `join` of each kind, by its tag."""
        return {kind.tag: kind.join for kind in self._kinds}


def of_type(exact: type) -> Callable[[Any], bool]:
    """A `holds` for the values of one class, and not of its subclasses."""
    return lambda value: type(value) is exact


def items_of(exact: type, make: Callable[..., Any] | None = None) -> Kind:
    """The kind of a container that is stored as the list of its items. `make` takes those one by one."""
    join = (lambda items: make(*items)) if make else (lambda items: exact(items))
    return Kind(exact.__name__, of_type(exact), lambda value: {"items": list(value)}, join)


def paths(base: type) -> Kind:
    """The kind of the instances of `base`, which come back as Paths."""
    return Kind(
        "path", lambda value: isinstance(value, base), lambda path: {"text": os.fsdecode(path)}, lambda text: Path(text)
    )


NOT_FINITE = Kind("float", of_type(float), lambda value: {"text": repr(value)}, lambda text: float(text))
CONTAINERS = (items_of(tuple), items_of(set), items_of(frozenset))
PAIRS = Kind(
    "dict",
    lambda value: isinstance(value, Mapping),
    lambda value: {"items": [list(pair) for pair in value.items()]},
    lambda items: dict(items),
)
