"""Every private name of torch that a step uses. A new release of torch may move any of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fe.backend._framework import Tensor

Convolution, Normalization, Operator = _ConvNd, _NormBase, torch._ops.OpOverload

foreach_norm, foreach_mul = torch._foreach_norm, torch._foreach_mul
foreach_clamp_min, foreach_clamp_max = torch._foreach_clamp_min, torch._foreach_clamp_max
fused_adam, fused_adamw = torch._fused_adam_, torch._fused_adamw_

cross_entropy, MEAN = torch._C._nn.cross_entropy_loss, 1
"""What `functional.cross_entropy` calls, and its number for that reduction."""

run_backward = torch.autograd.graph._engine_run_backward
"""What `torch.autograd.grad` calls after checks that cost a small model a tenth of its step."""

run_backward_here = torch.autograd.Variable._execution_engine.run_backward
"""What that calls in turn, once it has handed the caller's context on to the threads of devices."""


class GradMode:
    """`torch.set_grad_enabled` for a `with`, at a third of its cost. A step has three."""

    __slots__ = ("_before", "_enabled")

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled()
        torch._C._set_grad_enabled(self._enabled)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self._before)


def version(tensor: Tensor) -> int:
    """It goes up with each change in place."""
    return tensor._version


def buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The dict of a module's own buffers, which also holds those that are None."""
    return module._buffers


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether a hook waits for its gradient to be accumulated."""
    return bool(weight._post_accumulate_grad_hooks)


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """The dicts of the hooks that are called around its step. A wrapper of another optimizer may have none."""
    held = vars(optimizer)
    own = held.get("_optimizer_step_pre_hooks", {}), held.get("_optimizer_step_post_hooks", {})
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def function_of(node: Any) -> type:
    """The autograd Function whose backward pass `node` is."""
    return node._forward_cls


def node_number(node: Any) -> int:
    """Autograd numbers its nodes as they are made."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node() -> Any:
    """The node whose backward pass is running, or None."""
    return torch._C._current_autograd_node()


@contextmanager
def compiler_settings() -> Iterator[None]:
    """The settings under which fe calls a compiled model."""
    # A donated buffer would forbid a second gradient through the same graph, as in a GAN.
    # Each model, mode and shape has an entry in the one cache, and by default torch gives up at the ninth.
    # By default it would also miss a hook that is added later.
    dynamo = torch._dynamo.config.patch(recompile_limit=128, skip_nnmodule_hook_guards=False)
    with torch._functorch.config.patch(donated_buffer=False), dynamo:
        yield
