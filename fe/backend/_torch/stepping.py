"""torch's side of an update: a backward pass with all its hooks, closures, and trying a step."""

import inspect
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from fe._core.seeds import host_rng_kept
from fe.backend._dispatch import is_distributed
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._stepping import Evaluate, Evaluation, Stepping
from fe.backend._torch import private
from fe.backend._torch.backward import python_functions, refuse_recomputing, whole_backward
from fe.backend._torch.optimizer import weights_of
from fe.backend._torch.tracing import NOW

_NEEDS_CLOSURE: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


class _Abandoned(Exception):
    """Raised by a closure, to end the optimizer's step."""


class TorchStepping(Stepping):
    """Takes the quicker `torch.autograd.grad` wherever it does all that `backward()` would."""

    def __init__(self) -> None:
        self._last_node, self._growth, self._whole = 0, 0, False

    def gradients(
        self,
        handle: ModelHandle,
        target: Tensor,
        weights: Sequence[Tensor],
        tape: Any,
        retain: bool,
        models: Sequence[Any],
    ) -> list[Tensor | None]:
        if NOW.recorder:
            return super().gradients(handle, target, weights, tape, retain, models)
        if (last := target.grad_fn) is not None:
            # Nodes are numbered as they are made. The graph is searched only if this step made more or fewer.
            node = private.node_number(last)
            if node - self._last_node != self._growth:
                self._whole = bool(python_functions(target))
            self._last_node, self._growth = node, node - self._last_node
        if target.requires_grad and (self._whole or any(map(private.has_gradient_hooks, weights))):
            return whole_backward(target, weights, retain, [w for model in models for w in model.parameters()])
        return handle.framework.pure_gradients(target, weights, retain)  # type: ignore[attr-defined]

    def apply(
        self,
        handle: ModelHandle,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        condition: Any,
        reached: Sequence[Any],
    ) -> None:
        if not NOW.recorder:
            return super().apply(handle, weights, gradients, condition, reached)
        conditions = [condition if flag is True else flag & condition for flag in reached]
        NOW.recorder.step(handle, weights, gradients, conditions)  # type: ignore[arg-type]

    def refuse_recomputing(self, handle: ModelHandle) -> Callable[[], None]:
        return refuse_recomputing(handle.model, handle.name)

    def needs_closure(self, handle: ModelHandle) -> bool:
        optimizer = handle.optimizer
        if optimizer not in _NEEDS_CLOSURE:
            step = type(optimizer).step
            closure = inspect.signature(step).parameters.get("closure")
            if closure is None or closure.default is closure.empty or step.__module__.startswith("torch.optim."):
                return closure is not None and closure.default is closure.empty
            if not handle.built:
                return False
            _NEEDS_CLOSURE[optimizer] = not _can_step(handle, False) and _can_step(handle, True)
        return _NEEDS_CLOSURE[optimizer]

    def step_with_closure(self, handle: ModelHandle, first: Evaluation, fresh: bool, evaluate: Evaluate) -> bool:
        if NOW.recorder:
            NOW.recorder.refuse(f"steps {type(handle.optimizer).__name__}, which needs a closure")
        weights = weights_of(handle.optimizer)
        before = handle.read(weights)

        def give(loss: Tensor, reached: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
            for weight in weights:
                weight.grad = None
            for weight, gradient in zip(reached, gradients, strict=True):  # Optimizers write into them, and view them.
                weight.grad = gradient.clone() if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)
            return loss.detach()

        def closure() -> Tensor:
            nonlocal fresh
            known, fresh = fresh and all(map(torch.equal, weights, before)), False
            with torch.enable_grad():
                found = first if known else evaluate()
            if found is None:
                raise _Abandoned
            return give(*found)

        try:
            give(*first)  # SAM and its like start from the gradients that they find.
            with suppress(_Abandoned):
                handle.optimizer.step(closure=closure)
                if handle.framework.all_finite(weights):
                    return True
            handle.assign(weights, before)
            return False
        finally:
            for weight in (*weights, *handle.trainable()):
                weight.grad = None

    def try_step(self, handle: ModelHandle, step: Callable[[], Any]) -> None:
        # One that has stepped needs no trial, and a copy of its state may not fit into memory.
        if not (int(handle.record.updates.get()) and any(handle.optimizer.state.values())):
            with _on_trial(handle.optimizer):
                step()


def _can_step(handle: ModelHandle, with_closure: bool) -> bool:
    """Whether the optimizer steps on made-up gradients. A signature does not tell if SAM's closure is optional."""
    optimizer, framework, calls = handle.optimizer, handle.framework, 0
    weights = [weight for weight in weights_of(optimizer) if weight.requires_grad]
    before, generators = handle.read(weights), framework.rng_state()

    def closure() -> Tensor:
        nonlocal calls
        if (calls := calls + 1) > 3:
            raise _Abandoned
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return torch.tensor(1 / calls)

    try:
        with _on_trial(optimizer), host_rng_kept(), suppress(_Abandoned):
            closure()
            optimizer.step(**({"closure": closure} if with_closure else {}))
    except Exception:
        return False
    finally:
        handle.assign(weights, before)
        framework.set_rng_state(generators)
    return True


@contextmanager
def _on_trial(optimizer: Any) -> Iterator[None]:
    """The optimizer is ready to train and its hooks are silent. Afterwards it is as it was, `.grad` included."""
    undo: list[Callable[[], Any]] = []
    _remember(optimizer, undo, set())
    gradients = [(weight, weight.grad) for weight in weights_of(optimizer)]
    hooks = [(each, dict(each)) for each in private.step_hooks(optimizer)]
    try:
        for each, _ in hooks:
            each.clear()
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()
        yield
    finally:
        for action in undo:
            action()
        for each, held in hooks:
            each.update(held)
        for weight, gradient in gradients:
            weight.grad = gradient


def _remember(value: Any, undo: list[Callable[[], Any]], seen: set[int]) -> None:
    """Add to `undo` what puts `value` back in place, since a wrapping optimizer shares it with the one inside."""
    if id(value) in seen or isinstance(value, torch.nn.Parameter):
        return
    seen.add(id(value))
    parts: Sequence[Any] = ()
    if isinstance(value, torch.optim.Optimizer):
        parts = [vars(value)]
    elif isinstance(value, torch.Tensor):
        copy = value.detach().clone()
        # A DTensor's values do not lie in its `data`.
        undo.append(lambda: value.detach().copy_(copy) if is_distributed(value) else setattr(value, "data", copy))
    elif isinstance(value, dict | UserDict):  # The second is the first worker's view of a sharded state.
        items, parts = dict(value), list(value.values())
        undo += [value.clear, lambda: value.update(items)]
    elif isinstance(value, list):
        parts = list(value)
        undo += [value.clear, lambda: value.extend(parts)]
    elif isinstance(value, tuple):
        parts = value
    for part in parts:
        _remember(part, undo, seen)


STEPPING = TorchStepping
