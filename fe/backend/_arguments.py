"""Check the arguments that tensor functions and ops share."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.errors import check_count, check_number


def parse_axes(axis: Any, rank: int, argument: str = "axis") -> tuple[int, ...]:
    """One axis or several, counted from the front."""
    axes = [operator.index(item) for item in ([axis] if np.ndim(axis) == 0 else axis)]
    if not all(-rank <= item < rank for item in axes) or len({item % rank for item in axes}) < len(axes):
        raise ValueError(
            f"{argument} is {axis}, but a tensor of rank {rank} has the axes {-rank} to {rank - 1}, once each."
        )
    return tuple(item % rank for item in axes)


def parse_weights(weights: Mapping[int, float] | None, argument: str = "class_weights") -> dict[int, float] | None:
    """`weights` as a plain dict from index to weight."""
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        raise TypeError(f"{argument} takes a dict from index to weight, such as {{1: 5.0}}, but got {weights!r}.")
    return {
        check_count(f"A key of {argument}", key, minimum=0): check_number(f"A weight in {argument}", weight, at_least=0)
        for key, weight in weights.items()
    }


def weight_table(weights: Mapping[int, float], size: int | None, argument: str = "class_weights") -> list[float]:
    """The weight of each of `size` indices, where those not listed weigh 1."""
    if size is None:
        raise ValueError(
            f"{argument} needs a prediction whose number of classes is known. Give that axis a fixed size."
        )
    if max(weights) >= size:
        raise ValueError(f"{argument} has a weight for index {max(weights)}, but the indices are 0 to {size - 1}.")
    return [weights.get(index, 1.0) for index in range(size)]
