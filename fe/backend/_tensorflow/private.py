"""Every private name of TensorFlow and Keras that fe uses. A new release of either may move any of them."""

from collections.abc import Sequence
from typing import Any

from fe.backend._framework import Tensor


def call_flat(function: Any, tensors: Sequence[Tensor]) -> Any:
    """Call a graph that `tensors` are known to fit. For a small step, checking that again costs more than the graph."""
    return function._call_flat(tensors, function.captured_inputs)


def shape_tuple(tensor: Tensor) -> tuple[int, ...]:
    """The shape of an eager tensor, without making a TensorShape."""
    return tensor._shape_tuple()
