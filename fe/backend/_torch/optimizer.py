"""Making and stepping torch optimizers."""

from collections.abc import Sequence
from typing import Any

import torch

from fe.backend._framework import Tensor

_BY_NAME = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "rmsprop": torch.optim.RMSprop,
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
}


def make(optimizer_fn: Any, parameters: Sequence[Tensor]) -> Any:
    """The optimizer that a name or a function of the parameters stands for."""
    example = "For a torch model, optimizer_fn looks like: lambda params: torch.optim.Adam(params, lr=1e-3)"
    try:
        optimizer = (_BY_NAME[optimizer_fn] if isinstance(optimizer_fn, str) else optimizer_fn)(list(parameters))
    except TypeError as error:
        error.add_note(example)
        raise
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer_fn returned {optimizer!r}, which is not a torch optimizer. {example}")
    return optimizer


def step(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any) -> None:
    """Step with `gradients` if `condition` holds. A condition that is a tensor is never read on the host."""
    if condition is False:
        return
    fused = optimizer.defaults.get("fused")
    for variable, gradient in zip(variables, gradients, strict=True):
        # Fused kernels walk raw memory, and a broadcast gradient cannot be written to.
        if not gradient.is_sparse and gradient.stride() != variable.stride():
            gradient = torch.empty_like(variable).copy_(gradient)
        variable.grad = gradient
    try:
        if condition is True:
            optimizer.step()
        elif fused and not isinstance(optimizer, torch.optim.SGD):
            _step_fused(optimizer, condition)
        else:
            _step_and_undo(optimizer, variables, condition)
    finally:
        for variable in variables:
            variable.grad = None


def _step_fused(optimizer: Any, condition: Tensor) -> None:
    """Fused kernels skip by themselves, through the attributes that torch's GradScaler uses."""
    optimizer.grad_scale, optimizer.found_inf = None, (~condition).float()
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf


def _step_and_undo(optimizer: Any, variables: Sequence[Tensor], condition: Tensor) -> None:
    """Step, then keep the old weights and state unless `condition` holds. Step counts on the host still go up."""
    tensors = list(variables)
    for variable in variables:
        state = optimizer.state.get(variable, {}).values()
        tensors += [value for value in state if isinstance(value, torch.Tensor) and value.device == variable.device]
        if not variable.grad.is_sparse:  # State that this step creates must not start from NaN.
            variable.grad = torch.where(condition, variable.grad, 0)
    before = [tensor.detach().clone() for tensor in tensors]
    optimizer.step()
    for tensor, old in zip(tensors, before, strict=True):
        tensor.data.copy_(torch.where(condition, tensor.data, old))


def match_layout(optimizer: Any) -> None:
    """Lay out restored moments like their weights, which fused kernels assume without checking."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
