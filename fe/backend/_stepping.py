"""The protocol for the parts of an update in which the frameworks differ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from fe.backend._dispatch import backend_module
from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle

Evaluation = tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]
"""A loss, the weights that it reaches, and their gradients."""

Evaluate = Callable[[], Evaluation | None]
"""Takes the loss and its gradients anew, at the present weights. It gives None if they are not finite."""


class Stepping(ABC):
    """Differentiates a loss and steps an optimizer, for one UpdateOp."""

    def gradients(
        self,
        handle: ModelHandle,
        target: Tensor,
        weights: Sequence[Tensor],
        tape: Any,
        retain: bool,
        models: Sequence[Any],
    ) -> list[Tensor | None]:
        """The gradients that a plain loop would find for `weights`. Those of `models` are left as they were."""
        return handle.framework.gradients(target, weights, tape, retain)

    def apply(
        self,
        handle: ModelHandle,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        condition: Any,
        reached: Sequence[Any],
    ) -> None:
        """Step if `condition` holds, leaving alone each weight, and its state, for which `reached` does not."""
        kept = [at for at, flag in enumerate(reached) if flag]
        if kept:
            handle.apply([weights[at] for at in kept], [gradients[at] for at in kept], condition)

    def refuse_recomputing(self, handle: ModelHandle) -> Callable[[], None]:
        """Make a backward pass raise if it runs again what the model has computed so far. Returns what ends that."""
        return lambda: None

    def needs_closure(self, handle: ModelHandle) -> bool:
        """Whether the current optimizer must be able to take the loss again during its step."""
        return False

    def step_with_closure(self, handle: ModelHandle, first: Evaluation, fresh: bool, evaluate: Evaluate) -> bool:
        """Step an optimizer that `needs_closure`. Returns whether all was finite; if not, the weights are as before.

        `first` is the batch's own evaluation. It is `fresh` if no weight has changed since.
        """
        raise NotImplementedError

    @abstractmethod
    def try_step(self, handle: ModelHandle, step: Callable[[], Any]) -> None:
        """Call `step`, and then put the current optimizer back. The caller puts back the weights."""


def make_stepping(framework: str) -> Stepping:
    """A new one for "torch" or "tf"."""
    return backend_module(framework, "stepping").STEPPING()
