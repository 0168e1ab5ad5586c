"""Loops and branches inside a TensorFlow graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import tensorflow as tf

from fe._core.errors import GraphError
from fe.backend._framework import Values
from fe.backend._tensorflow import masks, penalties


class _ShapesChanged(Exception):
    """A pass changed a shape, so the loop must be traced again with these looser ones."""

    def __init__(self, shapes: Any) -> None:
        self.shapes = shapes


class _MoreToHandOn(Exception):
    """A body has a mask or a loss that an earlier one had not, so all must be traced again."""


class _Beside:
    """What bodies hand on beside their values: masks, and the losses that layers add. Each must hand on the same."""

    def __init__(self) -> None:
        self._masks: Values = {}
        self._losses: Values = {}
        self.settled = False

    def of(self, values: Values, losses: Values) -> tuple[Values, Values]:
        """The masks of `values`, and `losses`. Where other bodies have more, a full mask or a zero stands in."""
        found = masks.masks_in(values)
        is_more = bool(found.keys() - self._masks.keys() or losses.keys() - self._losses.keys())
        self._masks, self._losses = {**found, **self._masks}, {**losses, **self._losses}
        if is_more and self.settled:
            self.settled = False
            raise _MoreToHandOn
        self.settled = True
        full = {key: masks.full_mask(values, key, like) for key, like in self._masks.items() if key not in found}
        zeros = {key: tf.zeros((), like.dtype) for key, like in self._losses.items() if key not in losses}
        return {**full, **found}, {**zeros, **losses}


def _taken_over(values: Values, found: Values, losses: Values) -> Values:
    """`values`, which have left a loop or a branch, with their masks. The losses join those outside it."""
    masks.attach(values, found)
    penalties.add(losses)
    return values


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
    first, beside = _tensors(values), _Beside()
    shapes: Any = None

    def ask(passes: Any, current: Values, found: Values, losses: Values) -> Any:
        masks.attach(current, found)
        with penalties.collecting():
            holds = tf.cast(tf.reshape(condition(current), []), tf.bool)
        return holds if limit is None else holds & (passes < limit)

    def run(passes: Any, current: Values, found: Values, losses: Values) -> tuple[Any, ...]:
        masks.attach(current, found)
        with penalties.collecting() as collected:
            result = body(current)
        result = {
            key: tf.nest.map_structure(lambda old, new, key=key: _like(key, old, new), current[key], result[key])
            for key in current
        }
        found, added = beside.of(result, collected.totals())
        after = (passes + 1, result, found, {key: total + added[key] for key, total in losses.items()})
        looser = tf.nest.map_structure(
            lambda shape, new: shape.most_specific_compatible_shape(new.shape), shapes, after
        )
        if str(looser) != str(shapes):  # Unknown dimensions do not compare equal.
            raise _ShapesChanged(looser)
        return after

    while True:
        start = (tf.constant(0), first, *beside.of(first, {}))
        shapes = shapes or tf.nest.map_structure(lambda tensor: tensor.shape, start)
        try:
            _, *end = tf.while_loop(ask, run, start, shapes, parallel_iterations=1, maximum_iterations=limit)
            return _taken_over(*end)
        except _ShapesChanged as change:
            shapes = change.shapes
        except _MoreToHandOn:
            shapes = None


def switch(index: Any, branches: Sequence[Callable[[], Values]]) -> Values:
    """`tf.switch_case` over branches that may give no values at all."""
    beside = _Beside()

    def run(branch: Callable[[], Values]) -> tuple[Any, ...]:
        with penalties.collecting() as collected:
            values = _tensors(branch())
        return tf.constant(0), values, *beside.of(values, collected.totals())

    while True:
        with suppress(_MoreToHandOn):
            _, *end = tf.switch_case(tf.cast(index, tf.int32), [partial(run, branch) for branch in branches])
            return _taken_over(*end)


def when(condition: Any, action: Callable[[], None]) -> None:
    """Run `action`, for its effect on variables, if `condition` holds."""
    if not tf.is_symbolic_tensor(condition):
        if condition:
            action()
        return

    def act() -> None:
        action()

    tf.cond(condition, act, lambda: None)
