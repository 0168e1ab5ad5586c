"""Nests of tensors as the flat lists that enter and leave a graph."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fe.backend._capture import Uncapturable
from fe.backend._framework import Tensor

Builder = Callable[[Sequence[Tensor]], Any]
"""Makes a nest of a known structure from its tensors."""

_USUAL = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = (type(None), bool, int, float, str, np.number, np.bool_)


def split(nest: Any) -> tuple[Hashable, list[Tensor]]:
    """All that a graph takes for granted about `nest`, and its tensors."""
    tensors: list[Tensor] = []
    return _kind(nest, tensors), tensors


def _kind(value: Any, tensors: list[Tensor]) -> Hashable:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        if type(value) not in _USUAL or value.layout is not torch.strided or value.is_nested:
            return "an unusual tensor"
        return value.shape, value.stride(), value.dtype, value.is_cpu, value.requires_grad
    if type(value) is dict:
        return "dict", *[(key, _kind(item, tensors)) for key, item in value.items()]
    if _is_sequence(value):
        return type(value).__name__, *[_kind(item, tensors) for item in value]
    return repr(value) if isinstance(value, _CONSTANTS) else type(value).__name__


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def builder_of(nest: Any, tensors: list[Tensor]) -> Builder:
    """What makes `nest` anew from a list like `tensors`, to which its tensors are added."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return operator.itemgetter(len(tensors) - 1)
    if isinstance(nest, _CONSTANTS):
        return lambda _: nest
    if not (type(nest) is dict or _is_sequence(nest)):
        raise Uncapturable(f"it takes or gives a {type(nest).__name__}, and a graph passes only tensors")
    items, start = list(nest.values() if type(nest) is dict else nest), len(tensors)
    parts, stop = [builder_of(item, tensors) for item in items], len(tensors)
    make = _maker(nest)
    if all(isinstance(item, torch.Tensor) for item in items):
        return lambda found: make(found[start:stop])
    return lambda found: make([part(found) for part in parts])


def _maker(nest: Any) -> Callable[[Iterable[Any]], Any]:
    """What makes a container like `nest` of other items."""
    if type(nest) is dict:
        keys = list(nest)
        return lambda items: dict(zip(keys, items))  # noqa: B905 - A keyword doubles the time, in each step.
    return functools.partial(tuple.__new__, type(nest)) if isinstance(nest, tuple) else list
