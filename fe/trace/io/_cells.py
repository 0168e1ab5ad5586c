"""A batch's values, one for each sample."""

from typing import Any

from fe.backend._dispatch import to_number


def per_sample(value: Any) -> list[Any]:
    """The items along the first axis of a tensor, an array or a list, which may be ragged. A scalar is one item."""
    if isinstance(value, list | tuple):
        return list(value)
    array = to_number(value)
    return list(array) if array.ndim else [array[()]]


def as_text(item: Any) -> str:
    """One sample's label or id. TensorFlow holds text as bytes."""
    array = to_number(item)
    return " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat)
