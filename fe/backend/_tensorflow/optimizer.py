"""Stepping Keras optimizers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from fe.backend._framework import Tensor

_EXTRAS = (
    *("amsgrad", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue"),
    *("use_ema", "gradient_accumulation_steps", "loss_scale_factor"),
)


def step(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], fuse: bool) -> None:
    """Take one step. With `fuse`, a plain Adam runs one kernel for each weight, rather than fifteen."""
    if tf.distribute.in_cross_replica_context():
        tf.distribute.get_strategy().extended.call_for_each_replica(
            lambda: _on_replica(optimizer, variables, gradients)
        )
    elif fuse and can_fuse(optimizer, variables) and all(isinstance(gradient, tf.Tensor) for gradient in gradients):
        _fused_adam(optimizer, variables, gradients)
    else:
        optimizer.apply(list(gradients), list(variables))


def can_fuse(optimizer: Any, variables: Sequence[Tensor]) -> bool:
    """Whether the fused kernel computes all that the optimizer would."""
    if type(optimizer) is not keras.optimizers.Adam or any(getattr(optimizer, name, None) for name in _EXTRAS):
        return False
    return all(v.dtype == "float32" and v.constraint is None and not v.overwrite_with_gradient for v in variables)


def _on_replica(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    # Keras adds up the replicas' gradients, and these are the sum already.
    first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
    optimizer.apply([tf.where(first, gradient, tf.zeros_like(gradient)) for gradient in gradients], list(variables))


def _fused_adam(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    count = tf.cast(optimizer.iterations.value + 1, tf.float32)
    beta1, beta2, epsilon = map(tf.constant, map(float, (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)))
    rate = tf.cast(optimizer.learning_rate, tf.float32)
    shared = {"beta1_power": beta1**count, "beta2_power": beta2**count, "lr": rate, "beta1": beta1, "beta2": beta2}
    for variable, gradient in zip(variables, gradients, strict=True):
        index = optimizer._get_variable_index(variable)
        m, v = optimizer._momentums[index].value.handle, optimizer._velocities[index].value.handle
        tf.raw_ops.ResourceApplyAdam(var=variable.value.handle, m=m, v=v, epsilon=epsilon, grad=gradient, **shared)
    optimizer.iterations.value.assign_add(1, read_value=False)
