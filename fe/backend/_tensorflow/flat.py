"""Nests as flat lists, which enter and leave a graph several times as fast as `tf.nest` takes them."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

Builder = Callable[[Iterator[Any]], Any]
"""Makes a nest of a known structure from the next of some leaves."""


def flatten(nest: Any, into: list[Any]) -> list[Any]:
    """`into`, with the leaves of `nest` added. None is no leaf."""
    if isinstance(nest, tf.Tensor | float):
        into.append(nest)
    elif nest is not None:
        if (parts := _parts(nest)) is None:
            into.append(nest)
        for part in parts or ():
            flatten(part, into)
    return into


def builder_of(nest: Any) -> Builder:
    """What undoes `flatten` for any nest with this structure."""
    if nest is None:
        return lambda leaves: None
    if (parts := _parts(nest)) is None:
        return next
    builders, kind = list(map(builder_of, parts)), type(nest)
    if kind is dict:
        keyed = list(zip(nest, builders, strict=True))
        return lambda leaves: {key: build(leaves) for key, build in keyed}
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_asdict")):
        make = list if kind is list else lambda items: tuple.__new__(kind, items)
        return lambda leaves: make([build(leaves) for build in builders])
    outline = tf.nest.map_structure(lambda _: 0, nest)
    return lambda leaves: tf.nest.pack_sequence_as(outline, [build(leaves) for build in builders])


def _parts(nest: Any) -> Any:
    if type(nest) is dict:
        return nest.values()
    if type(nest) in (list, tuple) or (isinstance(nest, tuple) and hasattr(nest, "_asdict")):
        return nest
    return tf.nest.flatten(nest) if tf.nest.is_nested(nest) else None
