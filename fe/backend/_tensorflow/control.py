"""Loops and branches inside a TensorFlow graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fe._core.errors import GraphError
from fe.backend._framework import Values


class _ShapesChanged(Exception):
    """A pass changed a shape, so the loop must be traced again with these looser ones."""

    def __init__(self, shapes: Any) -> None:
        self.shapes = shapes


def _tensors(values: Values) -> Values:
    return tf.nest.map_structure(tf.convert_to_tensor, values)


def _like(key: str, old: Any, new: Any) -> Any:
    """`new` as a tensor that can take the place of `old` in a loop."""
    new = tf.convert_to_tensor(new, dtype_hint=old.dtype)
    if new.dtype != old.dtype:
        raise GraphError(
            f"{key!r} enters a pass of the loop as {old.dtype.name} and leaves it as {new.dtype.name}, which a "
            f"TensorFlow graph cannot do. Cast it to {new.dtype.name} before the loop."
        )
    return new


def while_loop(
    condition: Callable[[Values], Any], body: Callable[[Values], Values], values: Values, limit: int | None
) -> Values:
    """`tf.while_loop`, which keeps every dimension static that the body does not change."""
    start = _tensors(values)
    shapes = tf.nest.map_structure(lambda tensor: tensor.shape, start)

    def ask(passes: Any, current: Values) -> Any:
        holds = tf.cast(tf.reshape(condition(current), []), tf.bool)
        return holds if limit is None else holds & (passes < limit)

    def run(passes: Any, current: Values) -> tuple[Any, Values]:
        result = body(current)
        result = {
            key: tf.nest.map_structure(lambda old, new, key=key: _like(key, old, new), current[key], result[key])
            for key in current
        }
        looser = tf.nest.map_structure(
            lambda shape, new: shape.most_specific_compatible_shape(new.shape), shapes, result
        )
        if str(looser) != str(shapes):  # Unknown dimensions do not compare equal.
            raise _ShapesChanged(looser)
        return passes + 1, result

    while True:
        try:
            kept = (tf.TensorShape([]), shapes)
            return tf.while_loop(ask, run, (0, start), kept, parallel_iterations=1, maximum_iterations=limit)[1]
        except _ShapesChanged as change:
            shapes = change.shapes


def switch(index: Any, branches: Sequence[Callable[[], Values]]) -> Values:
    """`tf.switch_case` over branches that may give no values at all."""
    padded = [lambda branch=branch: (tf.constant(0), _tensors(branch())) for branch in branches]
    return tf.switch_case(tf.cast(index, tf.int32), padded)[1]


def when(condition: Any, action: Callable[[], None]) -> None:
    """Run `action`, for its effect on variables, if `condition` holds."""
    if not tf.is_symbolic_tensor(condition):
        if condition:
            action()
        return

    def act() -> None:
        action()

    tf.cond(condition, act, lambda: None)
