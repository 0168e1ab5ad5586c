"""A step under `tf.function`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fe.backend._framework import Invoke, Numbers, Result, StepFunction, Tensor, Values, invoke_directly
from fe.backend._tensorflow import draws, masks, private
from fe.backend._tensorflow.flat import Builder, builder_of, flatten, rebuilt

_EXACT_TRACES = 4
"""Ops often read shapes, so these stay static for this many kinds of batch. Then varying dimensions are left open."""

_SMALL = 1 << 15
"""The most elements that a tensor of a small graph has."""


@functools.cache
def _invoke_with_autograph() -> Invoke:
    return tf.autograph.to_graph(invoke_directly, recursive=True)


class Graph(NamedTuple):
    """A traced step. It takes and gives leaves, from which `build` makes its result and the masks in that."""

    function: Any
    call: Callable[[list[Tensor]], Sequence[Tensor]]
    build: Builder


class GraphFunction(StepFunction[Numbers, Result]):
    """Traces the step once for each kind of batch, and then calls the graph."""

    def __init__(self, step: Callable[[Values, Numbers, Invoke], Result], jit: bool = False) -> None:
        super().__init__(step)
        self._jit = jit
        self._loops: dict[Any, Graph | None] = {}
        self._invoke: Invoke = invoke_directly
        self._graphs: dict[Any, Graph] = {}
        self._traced: list[tuple[Any, Graph]] = []
        self._may_relax = True
        self._draws: set[str] = set()

    def __call__(self, inputs: Values, numbers: Numbers) -> Result:
        graph, tensors = self._graph_for(inputs, numbers)
        return masks.attached(*graph.build(graph.call(tensors)))

    def prepare(self, inputs: Values, numbers: Numbers) -> None:
        self._graph_for(inputs, numbers)

    def many(
        self, batches: Sequence[Values], numbers: Sequence[Numbers], feed: Callable[[Values], Values]
    ) -> Iterator[Result]:
        for kind, alike in itertools.groupby(zip(batches, numbers, strict=True), lambda pair: _array_kinds(pair[0])):
            run, theirs = zip(*alike, strict=True)
            loop = self._loop_for(kind, len(run), run[0], theirs[0], feed) if kind and len(run) > 1 else None
            if loop is None:
                yield from super().many(run, theirs, feed)
                continue
            stacked = feed({key: np.stack([batch[key] for batch in run]) for key in run[0]})
            columns = [
                tf.constant(column, tf.float32) for column in zip(*(flatten(n, []) for n in theirs), strict=True)
            ]
            arrays = [tensor.numpy() for tensor in loop.call([*stacked.values(), *columns])]
            for _, *row in zip(run, *arrays, strict=True):
                result, found = loop.build(row)
                # An array cannot hold a mask.
                yield masks.attached(*loop.build(list(map(tf.constant, row)))) if found else result

    def _loop_for(
        self, kind: Any, steps: int, batch: Values, numbers: Numbers, feed: Callable[[Values], Values]
    ) -> Graph | None:
        if kind not in self._loops:
            self._loops[kind] = _loop_over(*self._graph_for(feed(batch), numbers), self._jit)
        return self._loops[kind]

    def stateful_draws(self) -> set[str]:
        return set(self._draws)

    def _graph_for(self, inputs: Values, numbers: Numbers) -> tuple[Graph, list[Tensor]]:
        """The graph for such arguments, and their leaves. The structure of `numbers` is the same in each call."""
        found = masks.masks_in(inputs) if any(map(masks.has_mask, inputs.values())) else {}
        kind = tuple([(key, _kind(value)) for key, value in [*inputs.items(), *found.items()]])
        scalars = [private.host_tensor(np.array(number, np.float32)) for number in flatten(numbers, [])]
        graph = self._graphs.get(kind)
        if graph is None:
            arguments = inputs, found, rebuilt(numbers, scalars)
            specs = rebuilt(arguments, map(tf.TensorSpec.from_tensor, flatten(arguments, [])))
            graph = self._graphs[kind] = self._find_or_trace(specs)
        return graph, flatten(found, flatten(inputs, [])) + scalars

    def _find_or_trace(self, exact: Any) -> Graph:
        alike = [(specs, graph) for specs, graph in self._traced if _alike(specs, exact)]
        for specs, graph in alike:
            if all(a.is_subtype_of(b) for a, b in zip(flatten(exact, []), flatten(specs, []), strict=True)):
                return graph
        if self._may_relax and len(alike) >= _EXACT_TRACES:
            try:
                common = map(_common_spec, flatten(exact, []), *(flatten(specs, []) for specs, _ in alike))
                return self._trace(rebuilt(exact, common))
            except (TypeError, ValueError):  # Some op needs static shapes. A real fault shows again below.
                self._may_relax = False
        return self._trace(exact)

    def _trace(self, specs: Any) -> Graph:
        invoke, position = self._invoke, draws.current_position()
        builders: list[Builder] = []

        def step(*tensors: Any) -> list[Any]:
            inputs, found, numbers = rebuilt(specs, tensors)
            with draws.counted_draws(position):
                result = self._step(masks.attached(inputs, found), numbers, invoke)
            given = result, masks.masks_in(result)
            leaves = flatten(given, [])
            distinct = {id(leaf): leaf for leaf in leaves}  # A loss is also in its tally.
            places = {identity: at for at, identity in enumerate(distinct)}
            builders.append(builder_of(given, (places[id(leaf)] for leaf in leaves)))
            return list(distinct.values())

        try:
            function = tf.function(step, autograph=False, jit_compile=self._jit or None)
            concrete = function.get_concrete_function(*flatten(specs, []))
            graph = Graph(concrete, private.flat_call(concrete), builders[-1])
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
            self._draws |= draws.stateful_draws(graph.function.graph)
            return graph
        self._invoke = _invoke_with_autograph()
        return self._trace(specs)


def _loop_over(step: Graph, leaves: Sequence[Tensor], jit: bool) -> Graph | None:
    """A graph that takes a step for each row of stacked `leaves`. None if the outputs cannot be stacked."""
    outputs = step.function.structured_outputs
    if not all(isinstance(output, tf.Tensor) and output.shape.is_fully_defined() for output in outputs):
        return None

    groups: dict[Any, list[int]] = {}  # Scalars of one type travel together, since each array adds ops to each pass.
    for place, output in enumerate(outputs):
        groups.setdefault(place if output.shape.rank else output.dtype.name, []).append(place)

    def loop(*stacked: Any) -> list[Any]:
        count = tf.shape(stacked[0])[0]

        def body(at: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
            results = step.function(*(tf.gather(tensor, at) for tensor in stacked))
            packed = [tf.stack([results[place] for place in group]) for group in groups.values()]
            return at + 1, [array.write(at, row) for array, row in zip(rows, packed, strict=True)]

        firsts = [(outputs[group[0]], len(group)) for group in groups.values()]
        rows = [tf.TensorArray(like.dtype, count, element_shape=[size, *like.shape]) for like, size in firsts]
        _, rows = tf.while_loop(lambda at, _: at < count, body, (0, rows), parallel_iterations=1)
        columns = [column for array in rows for column in tf.unstack(array.stack(), axis=1)]
        return [columns[at] for at in np.argsort([place for group in groups.values() for place in group])]

    specs = [tf.TensorSpec([None, *tensor.shape], tensor.dtype) for tensor in leaves]
    executor = functools.partial(tf.experimental.function_executor_type, "SINGLE_THREADED_EXECUTOR")
    running = executor if not jit and _is_small(step.function.graph) else nullcontext
    with running():
        concrete = tf.function(loop, autograph=False).get_concrete_function(*specs)
    flat_call = private.flat_call(concrete)

    def call(tensors: list[Tensor]) -> Sequence[Tensor]:
        with running():
            return flat_call(tensors)

    return Graph(concrete, call, step.build)


def _is_small(graph: tf.Graph) -> bool:
    """Whether it is plain arithmetic on one CPU, in ops so short that handing them to other threads only costs time."""
    if len(tf.config.list_logical_devices()) > 1 or private.inner_nodes(graph):
        return False
    ops = graph.get_operations()
    sizes = [tensor.shape.num_elements() for op in ops for tensor in op.outputs]
    effects = {op.type for op in ops if op.op_def.is_stateful}
    on_variables = all("Variable" in kind or kind.startswith("Resource") for kind in effects)
    return on_variables and all(size is not None and size <= _SMALL for size in sizes)


def _array_kinds(batch: Values) -> tuple[Any, ...] | None:
    """The shapes and types of a batch, or None if it holds something that does not stack."""
    kinds = []
    for key, value in batch.items():
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
            return None
        kinds.append((key, value.shape, value.dtype))
    return tuple(kinds)


def _kind(value: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value.dtype, private.shape_tuple(value)
    return str(tf.nest.map_structure(tf.TensorSpec.from_tensor, value))


def _alike(first: Any, second: Any) -> bool:
    """Whether two nests of specs differ in nothing but the sizes of dimensions."""

    def outline(specs: Any) -> str:  # As text, since the order of a dict's keys is that of the graph's arguments.
        return str(rebuilt(specs, [(spec.dtype, spec.shape.rank) for spec in flatten(specs, [])]))

    return outline(first) == outline(second)


def _common_spec(first: Any, *others: Any) -> Any:
    return first.most_specific_common_supertype(others)
