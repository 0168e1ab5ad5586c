"""A whole `backward()`, for the graphs in which `torch.autograd.grad` would leave something undone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from fe._core.errors import GraphError
from fe.backend._framework import Tensor
from fe.backend._torch import private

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
    classes = [private.function_of(node) for node in _nodes(target) if isinstance(node, BackwardCFunction)]
    return [cls for cls in classes if not cls.__module__.startswith(_PURE)]


def has_inner_backward(target: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether some of `weights` may get their gradients from a backward pass within that of `target`."""
    functions = python_functions(target)
    seen = {id(node.variable) for node in _nodes(target) if hasattr(node, "variable")}
    return CheckpointFunction in functions or bool(functions and not seen.issuperset(map(id, weights)))


@contextmanager
def without_nan(target: Tensor | None) -> Iterator[None]:
    """During the block, a backward pass from `target` takes NaN for 0. It is for a mean over nothing."""

    def mend(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(found if found is None else found.nan_to_num(0.0, 0.0, 0.0) for found in gradients)

    with ExitStack() as hooks:
        for node in () if target is None else _nodes(target):
            if node.next_functions:
                hooks.enter_context(node.register_hook(mend))
        yield


def whole_backward(
    target: Tensor, weights: Sequence[Tensor], retain: bool, bystanders: Iterable[Tensor] = (), alone: bool = False
) -> list[Tensor | None]:
    """What `backward()` leaves in the `.grad` of `weights`. Every `.grad` is then as it was.

    `bystanders` are other weights that it may reach unseen, inside a checkpoint. With `alone`, it reaches no others.
    """
    nodes = () if alone else _nodes(target)
    found = (node.variable for node in nodes if hasattr(node, "variable") and not hasattr(node, "apply"))
    before = {id(leaf): (leaf, leaf.grad) for leaf in (*weights, *found, *bystanders)}
    for leaf, _ in before.values():
        leaf.grad = None
    try:
        target.backward(torch.ones_like(target), retain_graph=retain, inputs=weights if alone else None)
        return [weight.grad for weight in weights]
    finally:
        for leaf, gradient in before.values():
            leaf.grad = gradient


def refuse_recomputing(model: torch.nn.Module, name: str) -> Callable[[], None]:
    """Make a checkpoint raise if it runs a layer of `model` again for an earlier call. Returns what ends that."""
    now = private.next_node_number()

    def refuse(layer: torch.nn.Module, inputs: Any) -> None:
        node = None if torch.compiler.is_compiling() else private.running_node()
        if node is not None and private.node_number(node) < now:
            raise GraphError(
                f"This gradient passes through checkpointed layers of model {name!r}, which would be run again after "
                "an UpdateOp has changed their weights. Give that UpdateOp defer=True, or move it after this op."
            )

    layers = [layer for layer in model.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    trained = [layer for layer in layers if any(weight.requires_grad for weight in layer.parameters())]
    hooks = ExitStack()
    for layer in trained:
        hooks.enter_context(layer.register_forward_pre_hook(refuse))
    return hooks.close
