"""A whole `backward()`, for the graphs in which `torch.autograd.grad` would leave something undone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fe.backend._framework import Tensor

_PURE = ("fe.", "torch._functorch.", "torch._dynamo.", "torch._library.")
"""The modules whose autograd Functions are known to do nothing but return gradients."""


def _nodes(target: Tensor) -> Iterator[Any]:
    seen, left = {None, target.grad_fn}, [target.grad_fn] if target.grad_fn else []
    while left:
        node = left.pop()
        yield node
        for before, _ in node.next_functions:
            if before not in seen:
                seen.add(before)
                left.append(before)


def python_functions(target: Tensor) -> list[type]:
    """The autograd Functions behind `target` that may call hooks, or a backward pass of their own."""
    classes = [node._forward_cls for node in _nodes(target) if isinstance(node, BackwardCFunction)]  # type: ignore[attr-defined]
    return [cls for cls in classes if not cls.__module__.startswith(_PURE)]


def whole_backward(
    target: Tensor, weights: Sequence[Tensor], retain: bool, bystanders: Iterable[Tensor] = ()
) -> list[Tensor | None]:
    """What `backward()` leaves in the `.grad` of `weights`. Every `.grad` is then as it was.

    `bystanders` are other weights that it may reach unseen, inside a checkpoint.
    """
    found = (node.variable for node in _nodes(target) if hasattr(node, "variable") and not hasattr(node, "apply"))
    before = {id(leaf): (leaf, leaf.grad) for leaf in (*weights, *found, *bystanders)}
    for leaf, _ in before.values():
        leaf.grad = None
    try:
        target.backward(torch.ones_like(target), retain_graph=retain)
        return [weight.grad for weight in weights]
    finally:
        for leaf, gradient in before.values():
            leaf.grad = gradient
