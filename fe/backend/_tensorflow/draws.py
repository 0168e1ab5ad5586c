"""`tf.random` in a traced step, as stateless ops that are keyed on a count which a checkpoint can hold.

TensorFlow keeps the state of such an op inside its kernel. Each graph has kernels of its own, so with a seed every new
trace would give the same numbers again.
"""

import functools
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from fe._core.seeds import derive
from fe.backend._framework import Tensor
from fe.backend._tensorflow import private

_REPLACED = "_replaced_by_stateless"


def _with_parameter_axes(op: Any) -> Tensor:
    return tf.concat([op.inputs[0], tf.shape(op.inputs[1], op.inputs[0].dtype)], 0)


def _shuffled(op: Any, seed: Tensor) -> Tensor:
    order = tf.argsort(tf.random.stateless_uniform(tf.shape(op.inputs[0])[:1], seed, dtype=tf.float64))
    return tf.gather(op.inputs[0], order)


def _box(op: Any, seed: Tensor) -> Any:
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    size, boxes, covered = op.inputs
    return tf.image.stateless_sample_distorted_bounding_box(size, boxes, seed, covered, *map(op.get_attr, names))


_STATELESS: dict[str, Callable[[Any, Tensor], Any]] = {
    "RandomUniform": lambda op, seed: tf.random.stateless_uniform(op.inputs[0], seed, dtype=op.outputs[0].dtype),
    "RandomUniformInt": lambda op, seed: tf.random.stateless_uniform(
        op.inputs[0], seed, op.inputs[1], op.inputs[2], op.outputs[0].dtype
    ),
    "RandomStandardNormal": lambda op, seed: tf.random.stateless_normal(op.inputs[0], seed, dtype=op.outputs[0].dtype),
    "TruncatedNormal": lambda op, seed: tf.random.stateless_truncated_normal(
        op.inputs[0], seed, dtype=op.outputs[0].dtype
    ),
    "Multinomial": lambda op, seed: tf.random.stateless_categorical(*op.inputs, seed, op.outputs[0].dtype),
    "RandomGamma": lambda op, seed: tf.random.stateless_gamma(
        _with_parameter_axes(op), seed, op.inputs[1], dtype=op.outputs[0].dtype
    ),
    "RandomPoissonV2": lambda op, seed: tf.random.stateless_poisson(
        _with_parameter_axes(op), seed, op.inputs[1], op.outputs[0].dtype
    ),
    "RandomShuffle": _shuffled,
    "SampleDistortedBoundingBoxV2": _box,
}


class Position:
    """A key and a count of draws. Both start again when TensorFlow is seeded."""

    def __init__(self) -> None:
        with tf.init_scope():
            self.variable = tf.Variable([secrets.randbits(31), 0], dtype=tf.int64, trainable=False)
        self.traces = 0
        self.followed: Any = None


@functools.cache
def _only_position() -> Position:
    return Position()


def current_position() -> Position:
    """Call it outside `tf.function`, which would trace twice on seeing a new variable."""
    position = _only_position()
    if position.followed is not private.eager_generator():
        position.followed, position.traces, seed = private.eager_generator(), 0, private.global_seed()
        with tf.init_scope():
            position.variable.assign([secrets.randbits(31) if seed is None else derive(int(seed)) % 2**31, 0])
    return position


def draw_state() -> dict[str, np.ndarray]:
    """The state of `tf.random` in traced steps and, if it is seeded, in eager ones."""
    state = {"traced": np.array(current_position().variable.numpy())}
    if private.global_seed() is not None:
        state["eager"] = np.array(private.eager_generator().getstate()[1], np.uint32)
    return state


def set_draw_state(state: Mapping[str, np.ndarray]) -> None:
    """Go back to what `draw_state` returned. A checkpoint may have neither part."""
    position, seed = current_position(), private.global_seed()
    if "eager" in state and seed is not None:
        version, words, gauss = private.eager_generator().getstate()
        if (saved := tuple(state["eager"].tolist())) != words:
            tf.random.set_seed(seed)  # This drops the kernels that have drawn.
            position.followed = private.eager_generator()
            position.followed.setstate((version, saved, gauss))
    if "traced" in state:
        position.variable.assign(state["traced"])


@contextmanager
def listening(callback: Callable[..., Any]) -> Iterator[None]:
    """Show `callback` each op that this thread makes during the block. In a graph, it returns the op's outputs."""
    private.add_op_callback(callback)
    try:
        yield
    finally:
        private.remove_op_callback(callback)


@contextmanager
def counted_draws(position: Position) -> Iterator[None]:
    """Replace the stateful draws that are traced during the block."""
    step, numbers = tf.compat.v1.get_default_graph(), itertools.count()
    seeded = step.seed is not None
    if seeded:  # For the ops that keep their state.
        position.traces += 1
        step.seed = derive(step.seed, position.traces) % 2**31
    keys: dict[tuple[Any, int], Tensor] = {}

    def replace(kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> Any:
        # `tf.vectorized_map` gives each row its own numbers only from a stateful op.
        if graph is None or kind not in _STATELESS or "loop_body" in outputs[0].op.name:
            return outputs
        # One count serves each run of a graph, so ops with equal seeds draw equal numbers, as they do in TensorFlow.
        op, place = outputs[0].op, (graph, threading.get_ident())
        if place not in keys:
            keys[place] = tf.cast(position.variable.assign_add([0, 1]), tf.int32)
        has_seed = bool(op.get_attr("seed") or op.get_attr("seed2"))
        own = derive(op.get_attr("seed2") if has_seed else f"op {next(numbers)}") % 2**31
        key = keys[place] * [0, 1] if has_seed and not seeded else keys[place]
        drawn = tf.nest.flatten(_STATELESS[kind](op, tf.bitwise.bitwise_xor(key, [own, 0])))
        for new, old in zip(drawn, outputs, strict=True):
            new.set_shape(old.shape)
        private.flag_op(op, _REPLACED)
        return drawn

    with listening(replace):
        yield


def stateful_draws(graph: Any) -> set[str]:
    """The types of the ops that still draw from a state of their own, with those inside loops and branches."""
    inner = private.inner_nodes(graph)
    outer = [op.node_def for op in graph.get_operations() if op.type in _STATELESS or "Sampler" in op.type]
    return {n.op for n in (*inner, *outer) if (n.op in _STATELESS or "Sampler" in n.op) and _REPLACED not in n.attr}
