"""The Python values that a step's ops and Keras layers may read."""

import functools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from fe._core.part import Part
from fe.backend._reads.code import package_of
from fe.backend._reads.search import Search, read_by_framework
from fe.backend._reads.snapshot import Snapshot
from fe.backend._tensorflow import private


def snapshot_of(ops: Iterable[Part], unbuilt: bool = True) -> tuple[Snapshot, str | None]:
    """What `ops` may read, and a source of new values that they use and that no snapshot can hold, if there is one.

    Args:
        ops: The ops of a step.
        unbuilt: Whether to include layers that have not made their weights, which cannot be undone.
    """
    search = _KerasSearch(unbuilt)
    search.run(ops)
    search.snapshot.take()
    iterators = search.iterators if {"next", "__next__"} & (search.variables | search.attributes) else []
    return search.snapshot, next(iter([*search.unseeded, *iterators]), None)


class _KerasSearch(Search):
    _layer, _leaves = keras.Layer, (tf.Tensor, tf.Variable, tf.DType)

    def __init__(self, unbuilt: bool) -> None:
        super().__init__()
        self._unbuilt = unbuilt

    def _enter_layer(self, layer: Any, label: str) -> bool:
        self._waiting += [(part, label) for part in private.own_parts(layer)]
        return bool(layer.built or self._unbuilt)

    def _theirs(self, holder: Any, kind: type) -> frozenset[str]:
        if not _is_keras(kind):
            return super()._theirs(holder, kind)
        return read_by_framework(kind).union(["current_optimizer"] * issubclass(kind, keras.Model))

    def _mentioned(self, kind: type, theirs: frozenset[str]) -> set[str]:
        return {name for name in self.attributes if not (name[:1] == "_" and name in theirs and _is_keras(kind))}

    def _is_setting(self, name: str, value: Any, kind: type) -> bool:
        if name.startswith("_") and _is_keras(kind):
            return name in private.SETTINGS
        return super()._is_setting(name, value, kind)

    def _is_new(self, holder: Any, name: str, value: Any, label: str) -> bool:
        # A tensor of a graph was left behind by tracing, and no later graph can read it.
        return not tf.is_symbolic_tensor(value) and super()._is_new(holder, name, value, label)


@functools.cache
def _is_keras(kind: type) -> bool:
    return any(package_of(base) == "keras" for base in kind.__mro__)
