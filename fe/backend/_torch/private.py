"""Every private name of torch that a step uses. A new release of torch may move any of them.

None is needed at import. A shortcut that is gone gives way to its public equivalent, and any other name raises where
it is used: no look-up here has a default that would hide a change.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fe.backend._framework import Tensor


def _shortcut(path: str, otherwise: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _with_bases(*kinds: type) -> Any:
    """The union of these layers and of their base classes, which other libraries' layers extend."""
    return functools.reduce(
        operator.or_, {base for kind in kinds for base in kind.mro() if base not in nn.Module.mro()}
    )


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def call(tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        return [function(tensor, *arguments) for tensor in tensors]

    return call


Convolution = _with_bases(*(getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose") for rank in "123"))
Normalization = _with_bases(
    nn.SyncBatchNorm, *(getattr(nn, f"{kind}Norm{rank}d") for kind in ("Batch", "Instance") for rank in "123")
)
Operator = type(torch.ops.aten.add.Tensor)

foreach_norm = _shortcut("_foreach_norm", _for_each(torch.linalg.vector_norm))
foreach_mul = _shortcut("_foreach_mul", _for_each(torch.mul))
foreach_clamp_min = _shortcut("_foreach_clamp_min", _for_each(torch.clamp_min))
foreach_clamp_max = _shortcut("_foreach_clamp_max", _for_each(torch.clamp_max))
fused_adam, fused_adamw = _shortcut("_fused_adam_"), _shortcut("_fused_adamw_")


def _public_backward(
    outputs: Any, given: Any, retain: bool, create: bool, inputs: Any, allow_unused: bool, accumulate_grad: bool
) -> Any:
    return torch.autograd.grad(outputs, inputs, given, retain, create, allow_unused=allow_unused)


@functools.cache
def backward_engine(threaded: bool) -> Callable[..., Any]:
    """What `torch.autograd.grad` calls after checks that cost a small model a tenth of its step, if that still works.

    Unless `threaded`, it also leaves out handing the caller's context on to the threads of devices.
    """
    run = _shortcut(f"autograd.{'graph._engine_' if threaded else 'Variable._execution_engine.'}run_backward")
    with suppress(TypeError, RuntimeError), torch.enable_grad():
        x, unused = (torch.ones((), device="cpu", requires_grad=True) for _ in range(2))
        if run((3 * x,), (x.detach(),), False, False, (x, unused), True, accumulate_grad=False) == (3, None):
            return run
    return _public_backward


def version(tensor: Tensor) -> int:
    """It goes up with each change in place."""
    return tensor._version


def buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The dict of a module's own buffers, which also holds those that are None."""
    return module._buffers


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def parameters(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Likewise that of its own weights."""
    return module._parameters


_SHARDING_MODULES = ("torch.distributed.fsdp", "fe.backend._torch.sharded")


def hide_fsdp(module: torch.nn.Module) -> Callable[[], None]:
    """Take sharding's hooks and notes off `module`. Returns what puts them back. FSDP has no way to be undone."""
    kinds = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
    tables = [(table, dict(table)) for table in (getattr(module, f"_{kind}_hooks") for kind in kinds)]
    notes = {name: note for name, note in vars(module).items() if "fsdp" in name or name.startswith("__composable")}
    for table, before in tables:
        for key, hook in before.items():
            if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_SHARDING_MODULES):
                del table[key]
    for name in notes:
        del vars(module)[name]

    def put_back() -> None:
        vars(module).update(notes)
        for table, before in tables:
            every = before | table
            table.clear()
            table.update(every)

    return put_back


def forget_fsdp(module: torch.nn.Module) -> None:
    """After `hide_fsdp`, let FSDP be applied to `module` again."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(module, None)


def has_hooks(weight: Tensor) -> bool:
    """Whether a hook waits for its gradient, before or after that is accumulated."""
    return bool(weight._backward_hooks) or has_gradient_hooks(weight)


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether a hook waits for its gradient to be accumulated."""
    return bool(weight._post_accumulate_grad_hooks)


def replacing_hooks(model: torch.nn.Module) -> list[dict[int, Any]]:
    """The dicts that hold hooks whose result takes the place of an input, an output or a gradient."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    tables = [getattr(module, f"_{kind}_hooks") for module in model.modules() for kind in kinds]
    return list(filter(None, [*tables, *(weight._backward_hooks for weight in model.parameters())]))


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """The dicts of the hooks that are called around its step. A wrapper of another optimizer may have none."""
    registrars = [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
    found = []
    for register in (*registrars, optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        try:
            handle = register(print)
        except AttributeError:
            continue
        handle.remove()
        found.append(handle.hooks_dict_ref())
    return found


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


def set_deterministic(on: bool, fill_empty: bool) -> None:
    """Like `torch.use_deterministic_algorithms(on, warn_only=on)`, which imports Inductor and so takes seconds."""
    torch._C._set_deterministic_algorithms(on, warn_only=on)
    torch._C._set_deterministic_fill_uninitialized_memory(fill_empty)


def fills_empty() -> bool:
    return torch._C._get_deterministic_fill_uninitialized_memory()
