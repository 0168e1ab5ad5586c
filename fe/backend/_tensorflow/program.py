"""A step under `tf.function`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fe.backend._framework import Invoke, Program, Values, invoke_directly

_EXACT_TRACES = 4
"""Ops often read shapes, so these stay static for this many kinds of batch. Then varying dimensions are left open."""


@functools.cache
def _invoke_with_autograph() -> Invoke:
    return tf.autograph.to_graph(invoke_directly, recursive=True)


class GraphProgram(Program):
    """Traces the step once for each kind of batch, and then calls the graph."""

    def __init__(self, step: Callable[[Values, Invoke], Values]) -> None:
        super().__init__(step)
        self._invoke: Invoke = invoke_directly
        self._graphs: dict[Any, Any] = {}
        self._traced: list[tuple[Any, Any]] = []
        self._may_relax = True

    def __call__(self, inputs: Values) -> Values:
        return self._graph_for(inputs)(inputs)

    def prepare(self, inputs: Values) -> None:
        self._graph_for(inputs)

    def _graph_for(self, inputs: Values) -> Any:
        kind = tuple([(key, _kind(value)) for key, value in inputs.items()])
        graph = self._graphs.get(kind)
        if graph is None:
            graph = self._graphs[kind] = self._find_or_trace(tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs))
        return graph

    def _find_or_trace(self, exact: Any) -> Any:
        alike = [(specs, graph) for specs, graph in self._traced if _alike(specs, exact)]
        for specs, graph in alike:
            if all(tf.nest.flatten(tf.nest.map_structure(lambda a, b: a.is_subtype_of(b), exact, specs))):
                return graph
        if self._may_relax and len(alike) >= _EXACT_TRACES:
            try:
                return self._trace(tf.nest.map_structure(_common_spec, exact, *[specs for specs, _ in alike]))
            except (TypeError, ValueError):  # Some op needs static shapes. A real fault shows again below.
                self._may_relax = False
        return self._trace(exact)

    def _trace(self, specs: Any) -> Any:
        invoke = self._invoke
        try:
            graph = tf.function(lambda inputs: self._step(inputs, invoke), autograph=False).get_concrete_function(specs)
        except TypeError:
            # Python's `if`, `and` or `range` met a tensor. AutoGraph is slow and noisy, so it is used only then.
            if invoke is not invoke_directly:
                raise
        else:
            self._traced.append((specs, graph))
            return graph
        self._invoke = _invoke_with_autograph()
        return self._trace(specs)


def _kind(value: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value.dtype, tuple(value.shape)
    return str(tf.nest.map_structure(tf.TensorSpec.from_tensor, value))


def _alike(first: Any, second: Any) -> bool:
    """Whether two nests of specs differ in nothing but the sizes of dimensions."""
    outlines = [tf.nest.map_structure(lambda spec: (spec.dtype, spec.shape.rank), specs) for specs in (first, second)]
    return outlines[0] == outlines[1]


def _common_spec(first: Any, *others: Any) -> Any:
    return first.most_specific_common_supertype(others)
