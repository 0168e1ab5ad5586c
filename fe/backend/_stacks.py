"""What goes into a call of several steps, and what comes out of it: arrays with a row for each step."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")

Kind = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
"""The key, the shape and the type of each array of a batch."""


class Stack(NamedTuple):
    """Consecutive batches of one kind.

    Attributes:
        kind: Of the keys that the step needs. None if one of those is no array of numbers, so that they do not stack.
        room: The most steps that a call of this phase takes. A loop that is compiled for so many serves every call.
    """

    batches: Sequence[Mapping[str, Any]]
    kind: Kind | None
    room: int

    def arrays(self, rows: int | None = None) -> dict[str, np.ndarray]:
        """A new array for each key, with a row for each batch, and then rows of zeros up to `rows`."""
        return {key: stacked([batch[key] for batch in self.batches], rows) for key, _, _ in self.kind or ()}


def stacks_of(batches: Sequence[Mapping[str, Any]], keys: Sequence[str], room: int) -> Iterator[Stack]:
    """`batches`, cut wherever the shapes or types of `keys` change."""

    def kind_of(batch: Mapping[str, Any]) -> Kind | None:
        kind = []
        for key in keys:
            if key in batch:
                if not (isinstance(value := batch[key], np.ndarray) and value.dtype.kind in "biufc"):
                    return None
                kind.append((key, value.shape, value.dtype))
        return tuple(kind) or None

    return (Stack(list(alike), kind, room) for kind, alike in itertools.groupby(batches, kind_of))


def stacked(arrays: Sequence[Any], rows: int | None = None) -> np.ndarray:
    """Arrays of one shape and type as the first of `rows` rows. For small ones, `np.stack` takes much longer."""
    array = np.array(arrays)
    if rows is None or rows == len(array):
        return array
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


class Stacked(Generic[Result]):
    """The results of several steps.

    Args:
        build: Makes a result from its leaves.
        leaves: Arrays or tensors, each with a row for each step. Later calls must not write into them.
    """

    def __init__(self, build: Callable[[Sequence[Any]], Result], leaves: Sequence[Any], count: int) -> None:
        self._build, self._leaves, self._count = build, leaves, count
        self._whole: Result | None = None

    def whole(self) -> Result:
        """One result, whose leaves have the rows of all steps."""
        if self._whole is None:
            self._whole = self._build(self._leaves)
        return self._whole

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, step: int) -> Result:
        return self._build([leaf[step] for leaf in self._leaves])

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(self._count))
