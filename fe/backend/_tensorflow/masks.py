"""Keras's masks, which are attributes of tensors, so that any op and any edge of a graph would drop them."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from fe._core.nest import leaves, map_leaves
from fe.backend._dispatch import MASK
from fe.backend._framework import Tensor, Values
from fe.backend._tensorflow import private

_LOST = "_lost_mask"
"""Marks a tensor whose positions an op has cut or flattened, so that its input's mask does not fit. See `mask_of`."""


def masks_in(values: Any) -> dict[str, Tensor]:
    """The masks of a nest's tensors, under names that say where each belongs."""
    return {
        f"{name} {at}": mask
        for at, value in enumerate(tf.nest.flatten(values))
        for name in (MASK, _LOST)
        if (mask := _attributes(value).get(name)) is not None
    }


def attach(values: Any, masks: Mapping[str, Tensor]) -> None:
    """Put what `masks_in` returned on the tensors of a nest with the same structure."""
    flat = tf.nest.flatten(values) if masks else []
    for key, mask in masks.items():
        name, at = key.split()
        setattr(flat[int(at)], name, mask)


def full_mask(values: Any, key: str, like: Tensor) -> Tensor:
    """A mask for the place `key` of `masks_in` in which every position counts."""
    value = tf.nest.flatten(values)[int(key.split()[1])]
    return tf.ones(tf.shape(value)[: like.shape.rank], like.dtype)


def attached(values: Any, masks: Mapping[str, Tensor]) -> Any:
    """`values`, after `attach`."""
    if masks:
        attach(values, masks)
    return values


def has_mask(value: Any) -> bool:
    return MASK in _attributes(value)


def with_mask_of(source: Any, result: Tensor) -> Tensor:
    """`result`, which was made from `source` element by element, with its mask."""
    for name in (MASK, _LOST):
        if name in (attributes := _attributes(source)):
            setattr(result, name, attributes[name])
    return result


def carry(given: Any, outputs: Values) -> Values:
    """An op's outputs, each with the mask of the first of the inputs `given` whose positions it keeps."""
    inputs = list(leaves(given))
    sources = [value for value in inputs if any(_attributes(value).get(name) is not None for name in (MASK, _LOST))]
    if not sources:
        return outputs

    def follow(value: Any) -> Any:
        if not isinstance(value, tf.Tensor) or not value.shape.rank or has_mask(value):
            return value
        if any(value is known for known in inputs):
            return value
        for source in sources:
            if (mask := _attributes(source).get(MASK)) is not None and _keeps_positions(value, source, mask):
                return _marked(value, MASK, _fitted(mask, value))
        return _marked(value, _LOST, tf.constant(True)) if any(_loses(value, source) for source in sources) else value

    return {key: map_leaves(follow, value) for key, value in outputs.items()}


def _attributes(value: Any) -> Mapping[str, Any]:
    return vars(value) if isinstance(value, tf.Tensor) else {}


def _keeps_positions(value: Tensor, source: Tensor, mask: Tensor) -> bool:
    """Fewer axes may mean pooling, whatever the sizes are. So only an argmax or a squeeze may take one away."""
    rank = mask.shape.rank
    if None in (rank, source.shape.rank) or not value.shape[:rank].is_compatible_with(mask.shape):
        return False
    return value.shape.rank >= source.shape.rank or not value.dtype.is_floating or source.shape[-1] == 1


def _fitted(mask: Tensor, value: Tensor) -> Tensor:
    """`mask`, unless sizes that are known only when the graph runs turn out to differ."""
    if value.shape[: mask.shape.rank].is_fully_defined() and mask.shape.is_fully_defined():
        return mask
    sizes = tf.shape(value)[: mask.shape.rank]
    return tf.cond(tf.reduce_all(sizes == tf.shape(mask)), lambda: mask, lambda: tf.ones(sizes, mask.dtype))


def _loses(value: Tensor, source: Tensor) -> bool:
    """Whether `value` has a row for each of several positions of `source`, in an arrangement of its own."""
    mask, rank = _attributes(source).get(MASK), source.shape.rank
    if mask is None:
        return bool(value.shape == source.shape or (not value.dtype.is_floating and value.shape == source.shape[:-1]))
    if not (rank and mask.shape.is_fully_defined()):
        return False
    axes = mask.shape.rank
    if value.shape[:axes] == mask.shape and axes > 1 and mask.shape[-1] not in source.shape[axes:]:
        return True  # It has lost a later axis, since pooling over positions would give other sizes.
    flattened = value.shape[0] == mask.shape.num_elements() != mask.shape[0]
    return flattened or (value.shape.rank == rank > 1 and value.shape[1] != 1 and value.shape[-1] in source.shape[2:])


def _marked(value: Tensor, name: str, mark: Tensor) -> Tensor:
    """A copy, as an op may return a tensor that it keeps. One that knows its logits is new, and would forget them."""
    result = value if private.LOGITS in vars(value) else tf.identity(value)
    setattr(result, name, mark)
    return result
