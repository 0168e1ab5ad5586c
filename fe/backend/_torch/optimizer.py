"""Making and stepping torch optimizers."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fe.backend._framework import Tensor
from fe.backend._torch import private

_BY_NAME = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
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


def weights_of(optimizer: Any) -> list[Tensor]:
    """The weights of all its groups."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def fuse(optimizer: Any) -> None:
    """Have Adam or AdamW use its fused kernel, unless the user chose an implementation or a weight rules it out.

    SGD's fused kernel has known faults, and Adagrad's is missing on CUDA in some releases.
    """
    groups = optimizer.param_groups
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or any(optimizer.state.values()):
        return
    chosen = any(g["fused"] is not None or g["foreach"] is not None or g["differentiable"] for g in groups)
    if not chosen and all(map(_can_fuse, weights_of(optimizer))):
        for group in groups:
            group["fused"] = True


def _can_fuse(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.dtype in (torch.float32, torch.float64)
    return plain and weight.device.type in ("cpu", "cuda") and weight.is_contiguous()


class Stepper:
    """Steps one optimizer. With `direct`, a fused Adam's kernel is called without the Python around it."""

    def __init__(self, optimizer: Any, direct: bool) -> None:
        self.optimizer = optimizer
        groups = optimizer.param_groups
        plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and len(groups) == 1
        on_host = all(weight.is_cpu for weight in groups[0]["params"])
        self._direct = direct and plain and on_host and bool(groups[0]["fused"]) and not groups[0]["amsgrad"]
        self._held: list[Any] = []
        """The weights, and all that the optimizer held, when `_moments` were looked up."""
        self._moments: list[list[Tensor]] = []
        self._counts: list[Any] = []

    def __call__(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any) -> None:
        """Step with `gradients` if `condition` holds. Unless they are sparse, it is never read on the host."""
        if not (condition is True and self._direct and self._knows(variables)):
            return _step(self.optimizer, variables, gradients, condition)
        group, (steps, means, squares) = self.optimizer.param_groups[0], self._moments
        kernel = private.fused_adamw if group["decoupled_weight_decay"] else private.fused_adam
        gradients = list(map(torch.Tensor.contiguous, gradients))
        for count in self._counts:  # Several times quicker than adding to the tensors that they are views of.
            count[0] += 1
        with private.GradMode(False):
            kernel(
                variables, gradients, means, squares, [], steps,
                lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
                weight_decay=group["weight_decay"], amsgrad=False, maximize=group["maximize"],
            )  # fmt: skip

    def _knows(self, variables: Sequence[Tensor]) -> bool:
        """Whether the optimizer has made the state of these weights, and nobody wants to see its `step` called."""
        optimizer = self.optimizer
        if any(private.step_hooks(optimizer)) or "step" in vars(optimizer) or len(optimizer.param_groups) > 1:
            return False
        if not all(map(torch.Tensor.is_contiguous, variables)):  # `weight.data = ...` may change that at any time.
            return False
        state = optimizer.state
        try:  # This runs at each step, so C does the loops.
            held = [*variables, *state, *itertools.chain.from_iterable(map(dict.values, state.values()))]
            if len(held) == len(self._held) and all(map(operator.is_, held, self._held)):
                return True
            moments = [[state.get(each)[name] for each in variables] for name in ("step", "exp_avg", "exp_avg_sq")]
        except (TypeError, KeyError):
            return False
        if not all(map(_can_fuse, variables)) or len({variable.dtype for variable in variables}) > 1:
            return False
        if not all(tensor.is_contiguous() for tensors in moments for tensor in tensors):
            return False
        self._held, self._moments = held, moments
        self._counts = [memoryview(step.numpy().reshape(1)) for step in moments[0]]
        return True


def _step(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):  # Merging and clipping by value make gradients dense.
        gradients = [gradient if gradient.is_sparse else gradient.to_sparse(1) for gradient in gradients]
    if condition is not True and any(gradient.is_sparse for gradient in gradients):
        condition = bool(condition)  # A sparse step cannot be undone, and waits for the device anyway.
    if condition is False:
        return
    fused = all(group.get("fused") for group in optimizer.param_groups)
    for weight in weights_of(optimizer):  # What some earlier `backward()` left must not pass for a gradient.
        if weight.grad is not None:
            weight.grad = None
    for variable, gradient in zip(variables, gradients, strict=True):
        # Fused kernels walk raw memory, and a broadcast gradient cannot be written to.
        if not gradient.is_sparse and gradient.stride() != variable.stride():
            gradient = torch.empty_like(variable).copy_(gradient)
        variable.grad = gradient
        if fused and optimizer.state.get(variable, {}).get("exp_avg", variable).stride() != variable.stride():
            match_layout(optimizer)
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
        variable.grad = torch.where(condition, variable.grad, 0)  # State that this step makes must not start from NaN.
    before = [tensor.detach().clone() for tensor in tensors]
    optimizer.step()
    for tensor, old in zip(tensors, before, strict=True):
        tensor.data.copy_(torch.where(condition, tensor.data, old))


def match_layout(optimizer: Any) -> None:
    """Lay out the moments like their weights, which fused kernels assume without checking."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
