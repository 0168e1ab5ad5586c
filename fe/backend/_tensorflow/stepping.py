"""Keras's side of an update: stepping some of the weights inside a graph, and trying a step."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from fe.backend._framework import Tensor
from fe.backend._handle import ModelHandle
from fe.backend._stepping import Stepping
from fe.backend._tensorflow import private


class KerasStepping(Stepping):
    def apply(
        self,
        handle: ModelHandle,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        condition: Any,
        reached: Sequence[Any],
    ) -> None:
        if not any(map(tf.is_symbolic_tensor, reached)):
            return super().apply(handle, weights, gradients, condition, reached)
        # A graph cannot choose which weights to give the optimizer, so it steps all, and takes back what was not due.
        doubtful = [
            (flag, variable, variable.value.read_value())
            for weight, flag in zip(weights, reached, strict=True)
            if flag is not True
            for variable in (weight, *private.optimizer_state(handle.optimizer, weight))
        ]
        handle.apply(weights, gradients, condition)
        for flag, variable, before in doubtful:
            variable.assign(tf.where(flag, variable.value.read_value(), before))

    def try_step(self, handle: ModelHandle, step: Callable[[], Any]) -> None:
        handle.prepare_optimizer()
        variables = handle.optimizer.variables
        if any(hasattr(variable.value, "values") for variable in variables):
            return  # Mirrored variables step only inside their strategy, where tracing the step tries them.
        before = handle.read(variables)
        try:
            step()
        finally:
            handle.assign(variables, before)


STEPPING = KerasStepping
