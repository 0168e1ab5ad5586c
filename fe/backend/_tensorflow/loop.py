"""A graph that takes a step for each row of stacked batches."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fe.backend._framework import Tensor
from fe.backend._tensorflow import private
from fe.backend._tensorflow.flat import Builder
from fe.backend._tensorflow.math import MATH

_SMALL = 1 << 15
"""The most elements that a tensor of a small graph has."""


class Loop(NamedTuple):
    """`run` takes the number of steps and their stacked leaves, and gives those from which `build` makes a result."""

    run: Callable[[int, list[Tensor]], list[Any]]
    build: Builder
    has_masks: bool


def loop_over(step: Any, build: Builder, leaves: Sequence[Tensor], rows: int | None) -> Loop | None:
    """The loop of a concrete function that takes such `leaves`. None if its outputs cannot be stacked.

    With `rows`, XLA compiles all of it, once, for any number of steps up to that. The leaves must have so many rows.
    """
    outputs = step.structured_outputs
    if not all(isinstance(output, tf.Tensor) and output.shape.is_fully_defined() for output in outputs):
        return None

    by_kind: dict[Any, list[int]] = {}  # Scalars of one type travel together, since each array adds ops to each pass.
    for place, output in enumerate(outputs):
        by_kind.setdefault(place if output.shape.rank else output.dtype.name, []).append(place)
    groups = list(by_kind.values())
    found_at = sorted((place, array, at) for array, group in enumerate(groups) for at, place in enumerate(group))

    def loop(count: Any, *stacked: Any) -> list[Any]:
        def body(at: Any, arrays: list[Any]) -> tuple[Any, list[Any]]:
            results = step(*(tf.gather(tensor, at) for tensor in stacked))
            packed = [tf.stack([results[place] for place in group]) for group in groups]
            return at + 1, [array.write(at, row) for array, row in zip(arrays, packed, strict=True)]

        firsts = [(outputs[group[0]], len(group)) for group in groups]
        arrays = [tf.TensorArray(like.dtype, rows or count, element_shape=[n, *like.shape]) for like, n in firsts]
        _, arrays = tf.while_loop(lambda at, _: at < count, body, (0, arrays), parallel_iterations=1)
        return [array.stack() for array in arrays]

    specs = [tf.TensorSpec([], tf.int32), *(tf.TensorSpec([rows, *tensor.shape], tensor.dtype) for tensor in leaves)]
    executor = functools.partial(tf.experimental.function_executor_type, "SINGLE_THREADED_EXECUTOR")
    running = executor if not rows and _is_small(step.graph) else nullcontext
    with running():
        concrete = tf.function(loop, autograph=False, jit_compile=bool(rows) or None).get_concrete_function(*specs)
    flat_call = private.flat_call(concrete)

    def run(count: int, tensors: list[Tensor]) -> list[Any]:
        with running():
            results = flat_call([private.host_tensor(np.array(count, np.int32)), *tensors])
        # Only scalars are fetched from a GPU. Metrics may count the rest where it lies.
        arrays = [t.numpy() if t.shape.rank == 2 or MATH.at_hand(t) else t for t in results]
        return [arrays[array][:count, at] for _, array, at in found_at]

    return Loop(run, build, bool(build(outputs)[1]))


def _is_small(graph: tf.Graph) -> bool:
    """Whether it is plain arithmetic on one CPU, in ops so short that handing them to other threads only costs time."""
    if len(tf.config.list_logical_devices()) > 1 or private.inner_nodes(graph):
        return False
    ops = graph.get_operations()
    sizes = [tensor.shape.num_elements() for op in ops for tensor in op.outputs]
    effects = {op.type for op in ops if op.op_def.is_stateful}
    on_variables = all("Variable" in kind or kind.startswith("Resource") for kind in effects)
    return on_variables and all(size is not None and size <= _SMALL for size in sizes)
