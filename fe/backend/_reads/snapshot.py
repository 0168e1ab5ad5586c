"""Python values as they were when a step was traced: whether they still are so, and the way back to them."""

import itertools
import operator
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

MISSING = object()
"""The value of an attribute or a global that does not exist."""

MOST_ITEMS = 10_000
"""Of a longer container, only the length is compared."""

_MOST_BYTES = 1 << 20
_SAMPLE = 4096
"""Of an array that is larger than `_MOST_BYTES`, only this many elements are compared."""


class Snapshot:
    """Places are added, each with a label for messages, and `take` then notes their values."""

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, Any], str, str]] = []
        self._attributes: list[tuple[Any, str, str]] = []
        self._containers: list[tuple[Any, str]] = []
        self._arrays: list[tuple[np.ndarray, str]] = []
        self._generators: list[tuple[Any, str]] = [(random, "random"), (np.random, "np.random")]

    def add_entry(self, namespace: dict[str, Any], name: str, label: str) -> None:
        """A name in the `__dict__` of an object or a module."""
        self._entries.append((namespace, name, label))

    def add_attribute(self, holder: Any, name: str, label: str) -> None:
        """An attribute that is in no dict that may be written: that of a class, a cell or a slot."""
        self._attributes.append((holder, name, label))

    def add_container(self, container: Any, label: str) -> None:
        self._containers.append((container, label))

    def add_array(self, array: np.ndarray, label: str) -> None:
        self._arrays.append((array, label))

    def add_generator(self, generator: Any, label: str) -> None:
        self._generators.append((generator, label))

    def include(self, other: "Snapshot") -> None:
        """Add the places of `other`, but for its generators."""
        self._entries += other._entries
        self._attributes += other._attributes
        self._containers += other._containers
        self._arrays += other._arrays

    def is_empty(self) -> bool:
        """Whether no place has been added."""
        return not (self._entries or self._attributes or self._containers or self._arrays or self._generators[2:])

    def oversized(self) -> list[str]:
        """The labels of the containers and arrays that are compared only in part."""
        arrays = [label for array, label in self._arrays if array.nbytes > _MOST_BYTES]
        return [*arrays, *(label for container, label in self._containers if len(container) > MOST_ITEMS)]

    def take(self) -> None:
        self._namespaces, self._keys = [entry[0] for entry in self._entries], [entry[1] for entry in self._entries]
        self._holders, self._names = [item[0] for item in self._attributes], [item[1] for item in self._attributes]
        self._sized = [container for container, _ in self._containers]
        self._lengths = list(map(len, self._sized))
        self._views = [view for container in self._sized if len(container) for view in _views(container)]
        self._contents = [[list(view) for view in _views(container)] for container in self._sized]
        self._values = self._now()
        self._bytes = [_bytes(array) for array, _ in self._arrays]
        self._states = [_state(generator) for generator, _ in self._generators]

    def holds(self) -> bool:
        """Whether every value is as it was. Generators do not count. It runs before each step, so C does the loops."""
        if list(map(len, self._sized)) != self._lengths:
            return False
        now = self._now()
        if not all(map(operator.is_, now, self._values)):
            if not all(map(same, now, self._values)):
                return False
            self._values = now
        return not self._arrays or [_bytes(array) for array, _ in self._arrays] == self._bytes

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The label and the present value of each place that has changed, generators aside."""
        for (*_, label), new, old in zip((*self._entries, *self._attributes), self._now(), self._values, strict=False):
            if not same(new, old):
                yield label, new
        yield from ((label, container) for container, label, _ in self._changed_containers())
        yield from ((label, a) for (a, label), old in zip(self._arrays, self._bytes, strict=True) if _bytes(a) != old)

    def draws(self) -> list[str]:
        """The labels of the generators that have been drawn from."""
        pairs = zip(self._generators, self._states, strict=True)
        return [label for (generator, label), old in pairs if not _same_state(_state(generator), old)]

    def restore(self) -> None:
        """Put every value and generator back."""
        for (namespace, name, _), old in zip(self._entries, self._values, strict=False):
            if old is MISSING:
                namespace.pop(name, None)
            else:
                namespace[name] = old
        for (holder, name, _), old in zip(self._attributes, self._values[len(self._entries) :], strict=False):
            if getattr(holder, name, MISSING) is not old:
                delattr(holder, name) if old is MISSING else setattr(holder, name, old)
        for container, _, contents in list(self._changed_containers()):
            if contents:
                _refill(container, contents)
        for (array, _), old in zip(self._arrays, self._bytes, strict=True):
            if _bytes(array) != old:
                array.flat[:: _stride(array)] = np.frombuffer(old, array.dtype)
        for (generator, _), state in zip(self._generators, self._states, strict=True):
            _set_state(generator, state)

    def _now(self) -> list[Any]:
        return [
            *map(dict.get, self._namespaces, self._keys, itertools.repeat(MISSING)),
            *map(getattr, self._holders, self._names, itertools.repeat(MISSING)),
            *itertools.chain.from_iterable(self._views),
        ]

    def _changed_containers(self) -> Iterator[tuple[Any, str, list[list[Any]]]]:
        for (container, label), length, old in zip(self._containers, self._lengths, self._contents, strict=True):
            pairs = zip(_views(container), old, strict=False)
            if len(container) != length or not all(all(map(same, view, items)) for view, items in pairs):
                yield container, label, old


def _views(container: Any) -> list[Any]:
    if len(container) > MOST_ITEMS:
        return []
    return [container.keys(), container.values()] if isinstance(container, dict) else [container]


def _refill(container: Any, contents: list[list[Any]]) -> None:
    if hasattr(container, "clear"):
        container.clear()
    else:  # An `array.array` has none before Python 3.13.
        del container[:]
    if isinstance(container, dict):
        for key, value in zip(*contents, strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents[0])
    else:
        container.extend(contents[0])


def same(new: Any, old: Any) -> bool:
    """Whether a graph that was traced with `old` serves for `new`, whatever happens to either later."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if isinstance(new, tuple):
        return len(new) == len(old) and all(map(same, new, old))
    return isinstance(new, int | float | complex | str | bytes | np.generic) and bool(new == old)


def _stride(array: np.ndarray) -> int:
    return 1 if array.nbytes <= _MOST_BYTES else max(array.size // _SAMPLE, 1)


def _bytes(array: np.ndarray) -> bytes:
    return (array if array.nbytes <= _MOST_BYTES else array.flat[:: _stride(array)]).tobytes()


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state) if hasattr(generator, "setstate") else generator.set_state(state)


def _same_state(new: Any, old: Any) -> bool:
    if isinstance(new, dict):
        return all(_same_state(new[key], old[key]) for key in new)
    return bool(np.array_equal(new, old) if isinstance(new, np.ndarray) else new == old)
