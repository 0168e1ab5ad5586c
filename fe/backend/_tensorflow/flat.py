"""Nests as flat lists, which enter and leave a graph several times as fast as `tf.nest` takes them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

Builder = Callable[[Sequence[Any]], Any]
"""Makes a nest of a known structure from its leaves."""

_PLAIN = tf.Tensor, float


def flatten(nest: Any, into: list[Any]) -> list[Any]:
    """`into`, with the leaves of `nest` added. None is no leaf."""
    if (parts := _parts(nest)) is None:
        into += [] if nest is None else [nest]
    for part in parts or ():
        if isinstance(part, _PLAIN):
            into.append(part)
        elif part is not None:
            flatten(part, into)
    return into


def builder_of(nest: Any, places: Iterator[int]) -> Builder:
    """What undoes `flatten` for any nest with this structure. `places` tells where each leaf in turn will be found."""
    if nest is None:
        return lambda leaves: None
    if (parts := _parts(nest)) is None:
        return operator.itemgetter(next(places))
    builders, kind = [builder_of(part, places) for part in parts], type(nest)
    make: Callable[[Iterable[Any]], Any]
    if kind is dict:
        keys = list(nest)
        return lambda leaves: dict(zip(keys, map(operator.call, builders, itertools.repeat(leaves)), strict=False))
    if kind in (list, tuple):
        make = kind
    elif issubclass(kind, tuple) and hasattr(kind, "_asdict"):
        make = functools.partial(tuple.__new__, kind)
    else:
        outline = tf.nest.map_structure(lambda _: 0, nest)
        return lambda leaves: tf.nest.pack_sequence_as(outline, [build(leaves) for build in builders])
    return lambda leaves: make(map(operator.call, builders, itertools.repeat(leaves)))


def rebuilt(nest: Any, leaves: Iterable[Any]) -> Any:
    """`nest` with other `leaves`."""
    return builder_of(nest, itertools.count())(list(leaves))


def _parts(nest: Any) -> Any:
    if type(nest) is dict:
        return nest.values()
    if type(nest) in (list, tuple) or (isinstance(nest, tuple) and hasattr(nest, "_asdict")):
        return nest
    return tf.nest.flatten(nest) if tf.nest.is_nested(nest) else None
