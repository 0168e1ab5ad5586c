"""A step under `tf.function`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fe.backend._framework import Invoke, Numbers, Result, StepFunction, Tensor, Values, invoke_directly
from fe.backend._stacks import Stack, Stacked, stacked
from fe.backend._tensorflow import draws, masks, private
from fe.backend._tensorflow.flat import Builder, builder_of, flatten, rebuilt
from fe.backend._tensorflow.loop import Loop, loop_over

_EXACT_TRACES = 4
"""Ops often read shapes, so these stay static for this many kinds of batch. Then varying dimensions are left open."""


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
        self._loops: dict[Any, Loop | None] = {}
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

    def loop(self, stack: Stack, numbers: Numbers, feed: Callable[[Values], Values]) -> Iterable[Result] | None:
        count, columns = len(stack.batches), flatten(numbers, [])
        # XLA may round a step in a loop otherwise than one alone, and where a call ends must change no number.
        rows = stack.room if self._jit else None
        loop = self._loop_for(stack, rows, rebuilt(numbers, [0.0] * len(columns)), feed) if rows or count > 1 else None
        if loop is None:
            return None
        scalars = [private.host_tensor(stacked(column.astype(np.float32), rows)) for column in columns]
        leaves = loop.run(count, [*feed(stack.arrays(rows)).values(), *scalars])
        if not loop.has_masks:
            return Stacked(lambda row: loop.build(row)[0], leaves, count)
        # An array cannot hold a mask.
        return [masks.attached(*loop.build([tf.convert_to_tensor(leaf[at]) for leaf in leaves])) for at in range(count)]

    def _loop_for(
        self, stack: Stack, rows: int | None, numbers: Numbers, feed: Callable[[Values], Values]
    ) -> Loop | None:
        if (kind := (stack.kind, rows)) not in self._loops:
            step, leaves = self._graph_for(feed(dict(stack.batches[0])), numbers)
            self._loops[kind] = loop_over(step.function, step.build, leaves, rows)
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


def _kind(value: Any) -> Any:
    if isinstance(value, tf.Tensor):
        return value.dtype, tuple(value.shape)
    return str(tf.nest.map_structure(tf.TensorSpec.from_tensor, value))


def _alike(first: Any, second: Any) -> bool:
    """Whether two nests of specs differ in nothing but the sizes of dimensions."""

    def outline(specs: Any) -> str:  # As text, since the order of a dict's keys is that of the graph's arguments.
        return str(rebuilt(specs, [(spec.dtype, spec.shape.rank) for spec in flatten(specs, [])]))

    return outline(first) == outline(second)


def _common_spec(first: Any, *others: Any) -> Any:
    return first.most_specific_common_supertype(others)
