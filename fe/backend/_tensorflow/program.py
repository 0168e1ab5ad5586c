"""A step under `tf.function`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fe.backend._framework import Invoke, Program, Values, invoke_directly
from fe.backend._tensorflow import draws, masks

_EXACT_TRACES = 4
"""Ops often read shapes, so these stay static for this many kinds of batch. Then varying dimensions are left open."""


@functools.cache
def _invoke_with_autograph() -> Invoke:
    return tf.autograph.to_graph(invoke_directly, recursive=True)


class GraphProgram(Program):
    """Traces the step once for each kind of batch, and then calls the graph."""

    def __init__(self, step: Callable[[Values, Invoke], Values], jit: bool = False) -> None:
        super().__init__(step)
        self._jit = jit
        self._loops: dict[Any, Any] = {}
        self._invoke: Invoke = invoke_directly
        self._graphs: dict[Any, Any] = {}
        self._traced: list[tuple[Any, Any]] = []
        self._may_relax = True
        self._draws: set[str] = set()

    def __call__(self, inputs: Values) -> Values:
        if any(map(masks.has_mask, inputs.values())):
            inputs = masks.packed(inputs)
        return masks.unpacked(_call(self._graph_for(inputs), inputs))

    def prepare(self, inputs: Values) -> None:
        self._graph_for(inputs)

    def many(self, batches: Sequence[Values], feed: Callable[[Values], Values]) -> Iterator[Values]:
        for kind, alike in itertools.groupby(batches, _array_kinds):
            run = list(alike)
            loop = self._loop_for(kind, run, feed) if kind and len(run) > 1 else None
            if loop is None:
                yield from super().many(run, feed)
                continue
            outputs = _call(loop, feed({key: np.stack([batch[key] for batch in run]) for key in run[0]}))
            arrays = tf.nest.map_structure(lambda tensor: tensor.numpy(), outputs)
            for at in range(len(run)):
                yield masks.unpacked({key: _row(value, at) for key, value in arrays.items()})

    def _loop_for(self, kind: Any, run: Sequence[Values], feed: Callable[[Values], Values]) -> Any:
        if kind not in self._loops:
            self._loops[kind] = self._trace_loop(feed(run[0]))
        return self._loops[kind]

    def _trace_loop(self, inputs: Values) -> Any:
        """A graph that takes a step for each row of stacked inputs. None if the outputs cannot be stacked."""
        step = self._graph_for(inputs)
        outputs = tf.nest.flatten(step.structured_outputs)
        if not all(isinstance(output, tf.Tensor) and output.shape.is_fully_defined() for output in outputs):
            return None

        def loop(*stacked: Any) -> Values:
            count = tf.shape(stacked[0])[0]

            def body(at: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
                results = tf.nest.flatten(step(*(tf.gather(tensor, at) for tensor in stacked)))
                return at + 1, [array.write(at, result) for array, result in zip(rows, results, strict=True)]

            rows = [tf.TensorArray(output.dtype, count, element_shape=output.shape) for output in outputs]
            _, rows = tf.while_loop(lambda at, _: at < count, body, (0, rows), parallel_iterations=1)
            return tf.nest.pack_sequence_as(step.structured_outputs, [array.stack() for array in rows])

        specs = [tf.TensorSpec([None, *tensor.shape], tensor.dtype) for tensor in tf.nest.flatten(inputs)]
        return tf.function(loop, autograph=False).get_concrete_function(*specs)

    def stateful_draws(self) -> set[str]:
        return set(self._draws)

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
        invoke, position = self._invoke, draws.current_position()

        def step(*tensors: Any) -> Values:
            with draws.counted_draws(position):
                return masks.packed(self._step(masks.unpacked(tf.nest.pack_sequence_as(specs, tensors)), invoke))

        try:
            function = tf.function(step, autograph=False, jit_compile=self._jit or None)
            graph = function.get_concrete_function(*tf.nest.flatten(specs))
        except (AttributeError, NotImplementedError) as error:
            if "numpy" in str(error):
                error.add_note("In a TensorFlow graph, tensors have no values yet. Use fe.backend, or pass eager=True.")
            raise
        except TypeError as error:
            # Python's `if`, `and` or `range` met a tensor. AutoGraph is slow and noisy, so it is used only then.
            if invoke is not invoke_directly:
                if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
                    error.add_note("Write this with `def` in a file, or with &, | and `where`; or pass eager=True.")
                raise
        else:
            self._traced.append((specs, graph))
            self._draws |= draws.stateful_draws(graph.graph)
            return graph
        self._invoke = _invoke_with_autograph()
        return self._trace(specs)


def _call(graph: Any, inputs: Values) -> Values:
    """Call a graph that `inputs` are known to fit. For a small step, checking that again costs more than the graph."""
    return graph._call_flat(tf.nest.flatten(inputs), graph.captured_inputs)


def _array_kinds(batch: Values) -> tuple[Any, ...] | None:
    """The shapes and types of a batch, or None if it holds something that does not stack."""
    kinds = []
    for key, value in batch.items():
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            kinds.append((key, value.shape, value.dtype))
        elif not isinstance(value, float):
            return None
    return tuple(kinds)


def _row(stacked: Any, at: int) -> Any:
    if type(stacked) is list:  # Walking a nest costs more than a small step.
        return [_row(part, at) for part in stacked]
    return stacked[at] if isinstance(stacked, np.ndarray) else tf.nest.map_structure(lambda part: part[at], stacked)


def _kind(value: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value.dtype, value._shape_tuple()
    return str(tf.nest.map_structure(tf.TensorSpec.from_tensor, value))


def _alike(first: Any, second: Any) -> bool:
    """Whether two nests of specs differ in nothing but the sizes of dimensions."""
    outlines = [tf.nest.map_structure(lambda spec: (spec.dtype, spec.shape.rank), specs) for specs in (first, second)]
    return outlines[0] == outlines[1]


def _common_spec(first: Any, *others: Any) -> Any:
    return first.most_specific_common_supertype(others)
