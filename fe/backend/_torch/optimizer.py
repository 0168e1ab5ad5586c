"""Making and stepping torch optimizers."""

import functools
import itertools
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from fe.backend._dispatch import is_distributed
from fe.backend._framework import Tensor
from fe.backend._torch import private
from fe.backend._torch.dtensors import as_if_whole

_BY_NAME = {
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamax": torch.optim.Adamax,
    "rmsprop": torch.optim.RMSprop,
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
}

_ADAM_OPTIONS = {
    *("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize"),
    *("amsgrad", "foreach", "capturable", "differentiable", "fused"),
}
"""Those that a direct call of the kernel takes account of. An Adam with any other takes its own step."""
FUSING = {"cpu", "cuda"}
"""The kinds of device whose fused kernels are used without being asked for."""
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_WEIGHTS = operator.itemgetter("params")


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

    SGD's fused kernel has faults in a first step and in half precision, so `Stepper` decides at each step. Adagrad's
    is missing on CUDA in some releases.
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
    return plain and weight.device.type in FUSING and weight.is_contiguous()


class Stepper:
    """Steps one optimizer. With `direct`, a fused Adam's kernel is called without the Python around it."""

    def __init__(self, optimizer: Any, direct: bool) -> None:
        self.optimizer, self._may_fuse = optimizer, direct
        plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults.keys() == _ADAM_OPTIONS
        self._direct = direct and plain and all(map(_steps_directly, optimizer.param_groups))
        self._hooks = private.step_hooks(optimizer)
        self._held: list[Any] = []
        """The weights, and all that the optimizer held, when `_groups` were looked up."""
        self._groups: list[tuple[dict[str, Any], list[int], list[list[Tensor]]]] = []
        """Each group that has some of those weights, with their places among them, and them with their moments."""
        self._counts: list[Any] = []

    def __call__(self, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any) -> None:
        """Step with `gradients` if `condition` holds. It is read on the host unless a fused kernel can read it."""
        if not isinstance(condition, bool):
            if self._can_skip(variables, gradients):
                return _step(self.optimizer, variables, gradients, ~condition)
            condition = bool(condition)  # As torch's GradScaler does. To undo a step would take a copy of all state.
        if not condition:
            return
        if not (self._direct and self._knows(variables)):
            return _step(self.optimizer, variables, gradients)
        for count in self._counts:  # Several times quicker than adding to the tensors that they are views of.
            count[0] += 1
        for group, places, (weights, *moments) in self._groups:
            _call_adam(group, weights, [gradients[at] for at in places], *moments)

    def _can_skip(self, variables: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
        """Whether the device can leave out this step by itself. A hook must see only the steps that are taken."""
        optimizer, kind = self.optimizer, type(self.optimizer)
        if any(self._hooks) or not variables or any(g.is_sparse or is_distributed(g) for g in gradients):
            return False
        if kind is torch.optim.SGD:
            stepped = set(map(id, variables))
            able = all(self._sgd_can_skip(group, stepped) for group in optimizer.param_groups)
        else:
            able = kind in (torch.optim.Adam, torch.optim.AdamW) and all(g["fused"] for g in optimizer.param_groups)
        return able and _kernel_skips(kind, variables[0].device)  # type: ignore[arg-type]

    def _sgd_can_skip(self, group: dict[str, Any], stepped: set[int]) -> bool:
        """Not before there is momentum: a fused first step that is left out leaves that uninitialized."""
        free = self._may_fuse and group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        return bool(free or group["fused"]) and all(
            _can_fuse(weight) and (not group["momentum"] or _has_momentum(self.optimizer.state.get(weight, {})))
            for weight in group["params"]
            if id(weight) in stepped
        )

    def _knows(self, variables: Sequence[Tensor]) -> bool:
        """Whether the optimizer has made the state of these weights, and nobody wants to see its `step` called."""
        optimizer = self.optimizer
        if any(self._hooks) or "step" in vars(optimizer):
            return False
        if not all(map(torch.Tensor.is_contiguous, variables)):  # `weight.data = ...` may change that at any time.
            return False
        state, groups = optimizer.state, optimizer.param_groups
        try:  # This runs at each step, so C does the loops.
            held = [*variables, *state, *itertools.chain.from_iterable(map(dict.values, state.values()))]
            held += [*groups, *itertools.chain.from_iterable(map(_WEIGHTS, groups))]
            if len(held) == len(self._held) and all(map(operator.is_, held, self._held)):
                return True
            moments = [[state.get(each)[name] for each in variables] for name in _MOMENTS]
        except (TypeError, KeyError):
            return False
        if not all(map(_can_fuse, variables)) or len({variable.dtype for variable in variables}) > 1:
            return False
        if not (all(tensor.is_contiguous() for tensors in moments for tensor in tensors) and _kernel_agrees()):
            return False
        if not all(map(_steps_directly, groups)):
            return False
        self._held, self._groups = held, []
        for group in groups:
            members = set(map(id, group["params"]))
            if places := [at for at, variable in enumerate(variables) if id(variable) in members]:
                self._groups.append((group, places, [[each[at] for at in places] for each in (variables, *moments)]))
        self._counts = [memoryview(step.numpy().reshape(1)) for _, _, (_, steps, *_) in self._groups for step in steps]
        return True


def _steps_directly(group: dict[str, Any]) -> bool:
    return bool(group["fused"]) and not group["amsgrad"] and all(weight.is_cpu for weight in group["params"])


def _has_momentum(state: dict[str, Any]) -> bool:
    momentum = state.get("momentum_buffer")
    return momentum is not None and not momentum.is_sparse and momentum.is_contiguous()


def _call_adam(
    group: dict[str, Any], variables: Sequence[Tensor], gradients: Sequence[Tensor], *moments: list[Tensor]
) -> None:
    kernel = private.fused_adamw if group["decoupled_weight_decay"] else private.fused_adam
    steps, means, squares = moments
    with torch.set_grad_enabled(False):
        kernel(
            variables, list(map(torch.Tensor.contiguous, gradients)), means, squares, [], steps,
            lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
            weight_decay=group["weight_decay"], amsgrad=False, maximize=group["maximize"],
        )  # fmt: skip


def _after_one_step(kind: type, device: Any, **options: Any) -> tuple[Any, Tensor]:
    """A fused optimizer of one small weight, and that weight. With these, private behaviour of torch is tried out."""
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float32, device=device))
    optimizer = kind([weight], lr=0.1, weight_decay=0.5, fused=True, **options)
    _step(optimizer, [weight], [torch.ones_like(weight)])
    return optimizer, weight


@functools.cache
def _kernel_agrees() -> bool:
    """Whether a direct call of the kernel does just what Adam's and AdamW's own steps do."""
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        (own, expected), (direct, weight) = _after_one_step(kind, "cpu"), _after_one_step(kind, "cpu")
        _step(own, [expected], [-torch.ones_like(weight)])
        state = direct.state[weight]
        try:
            state["step"] += 1
            _call_adam(direct.param_groups[0], [weight], [-torch.ones_like(weight)], *([state[n]] for n in _MOMENTS))
        except (KeyError, TypeError, RuntimeError):
            return False
        if not all(map(torch.equal, (weight, *state.values()), (expected, *own.state[expected].values()))):
            return False
    return True


@functools.cache
def _kernel_skips(kind: type, device: Any) -> bool:
    """Whether the fused kernel of this optimizer changes neither weight nor state when it is told to skip."""
    try:
        optimizer, weight = _after_one_step(kind, device, **({"momentum": 0.9} if kind is torch.optim.SGD else {}))
        before = [tensor.clone() for tensor in (weight, *optimizer.state[weight].values())]
        _step(optimizer, [weight], [torch.full_like(weight, torch.nan)], torch.ones((), device=device))
    except RuntimeError:  # This device's kernel takes no such flag.
        return False
    return all(map(torch.equal, before, (weight, *optimizer.state[weight].values())))


def _step(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], skip: Tensor = None) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):  # Merging and clipping by value make gradients dense.
        gradients = [gradient if gradient.is_sparse else gradient.to_sparse(1) for gradient in gradients]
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
        with as_if_whole() if any(map(is_distributed, variables)) else nullcontext():
            optimizer.step() if skip is None else _step_fused(optimizer, skip)
    finally:
        for variable in variables:
            variable.grad = None


def _step_fused(optimizer: Any, skip: Tensor) -> None:
    """Fused kernels skip by themselves, through the attributes that torch's GradScaler uses."""
    chosen = [group["fused"] for group in optimizer.param_groups]
    optimizer.grad_scale, optimizer.found_inf = None, skip.float()
    try:
        for group in optimizer.param_groups:
            group["fused"] = True
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf
        for group, fused in zip(optimizer.param_groups, chosen, strict=True):
            group["fused"] = fused


def match_layout(optimizer: Any) -> None:
    """Lay out the moments like their weights, which fused kernels assume without checking."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
