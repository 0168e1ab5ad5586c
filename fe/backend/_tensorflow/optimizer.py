"""Stepping Keras optimizers."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from fe.backend._framework import Tensor
from fe.backend._tensorflow import control, private

_EXTRAS = (
    *("amsgrad", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue"),
    *("use_ema", "gradient_accumulation_steps", "loss_scale_factor"),
)
_PLAIN = ("learning_rate", "beta_1", "beta_2", "epsilon", "ema_momentum", "ema_overwrite_frequency", "name")
"""Adam's other arguments. If it has one that is in neither list, it takes its own step."""
_LARGE = 1 << 14
"""The fused kernel hands its work to the thread pool, which pays only for weights of this many elements."""


def step(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Any, fuse: bool) -> None:
    """Step if `condition` holds. With `fuse`, a plain Adam runs one kernel for each large weight."""
    if factor := optimizer.loss_scale_factor:  # The optimizer divides by it, as Keras's `fit` multiplies the loss.
        gradients = [tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient) for gradient in gradients]
    if tf.distribute.in_cross_replica_context():
        on_each = tf.distribute.get_strategy().extended.call_for_each_replica
        control.when(condition, lambda: on_each(lambda: _on_replica(optimizer, variables, gradients)))
    elif fuse and can_fuse(optimizer, variables) and all(isinstance(gradient, tf.Tensor) for gradient in gradients):
        _fused_adam(optimizer, variables, gradients, tf.convert_to_tensor(condition))
    else:
        control.when(condition, lambda: optimizer.apply(list(gradients), list(variables)))


def can_fuse(optimizer: Any, variables: Sequence[Tensor]) -> bool:
    """Whether the fused kernel computes all that the optimizer would."""
    if type(optimizer) is not keras.optimizers.Adam or any(getattr(optimizer, name, None) for name in _EXTRAS):
        return False
    if not _knows_arguments(type(optimizer)):  # type: ignore[arg-type]
        return False
    return optimizer.epsilon > 0 and all(
        v.dtype == "float32" and v.constraint is None and not v.overwrite_with_gradient for v in variables
    )


@functools.cache
def _knows_arguments(kind: type) -> bool:
    names = {name for base in kind.mro()[:-1] for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    return names <= {*_EXTRAS, *_PLAIN, "self", "args", "kwargs"}


def _on_replica(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    # Keras adds up the replicas' gradients, and these are the sum already.
    first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
    optimizer.apply([tf.where(first, gradient, tf.zeros_like(gradient)) for gradient in gradients], list(variables))


def _fused_adam(optimizer: Any, variables: Sequence[Tensor], gradients: Sequence[Tensor], condition: Tensor) -> None:
    """Without `condition`, the rate is 0 and the betas are 1, so nothing moves. A branch would cost more."""
    count = tf.cast(optimizer.iterations.value + 1, tf.float32)
    betas, epsilon = (float(optimizer.beta_1), float(optimizer.beta_2)), float(optimizer.epsilon)
    power1, power2 = (tf.pow(beta, count) for beta in betas)
    rate = tf.where(condition, tf.cast(optimizer.learning_rate, tf.float32), 0.0)
    kept1, kept2 = (tf.where(condition, beta, 1.0) for beta in betas)
    taken1, taken2 = (tf.where(condition, 1 - beta, 0.0) for beta in betas)
    times, taken = tf.math.multiply_no_nan, tf.cast(condition, tf.float32)  # Even NaN times 0 is 0.
    length = rate * tf.sqrt(1 - power2) / (1 - power1)
    in_turn = private.is_traced_for_xla() and not tf.config.get_visible_devices("GPU")
    for variable, gradient in zip(variables, gradients, strict=True):
        weight, m, v = (part.value for part in (variable, *private.adam_moments(optimizer, variable)))
        if weight.shape.num_elements() >= _LARGE:
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=m.handle, v=v.handle, grad=times(gradient, taken), lr=rate,
                epsilon=epsilon, beta1=kept1, beta2=kept2, beta1_power=power1, beta2_power=power2,
            )  # fmt: skip
        else:
            mean, square = m.read_value(), v.read_value()
            mean, square = mean + times(gradient - mean, taken1), square + times(tf.square(gradient) - square, taken2)
            m.assign(mean, read_value=False)
            v.assign(square, read_value=False)
            weight.assign_sub(mean * length / (tf.sqrt(square) + epsilon), read_value=False)
            if in_turn and weight.shape.num_elements():
                taken1, taken2 = (_after(square, share) for share in (taken1, taken2))
    optimizer.iterations.value.assign_add(tf.cast(condition, optimizer.iterations.dtype), read_value=False)


def _after(square: Tensor, value: Tensor) -> Tensor:
    """`value`, made to depend on `square`, which is never negative. XLA would ignore a control dependency.

    On a CPU it hands kernels to other threads once many are ready together, which doubles the work of a small step.
    """
    return tf.where(tf.reshape(square, [-1])[0] != -1, value, 0.0)


def settings_of(optimizer: Any) -> dict[str, Any]:
    """The optimizer's arguments as they are now. One that is no number, such as a schedule, is given as text."""
    config = {key: value for key, value in optimizer.get_config().items() if key != "name"}
    if isinstance(config.get("learning_rate"), float):
        config["learning_rate"] = float(f"{config['learning_rate']:.7g}")  # It is kept as float32.
    return {key: value if isinstance(value, int | float | None) else _outline(value) for key, value in config.items()}


def _outline(config: Any) -> str:
    if not (isinstance(config, dict) and isinstance(config.get("config"), dict)):
        return type(config).__name__ if isinstance(config, dict) else str(config)
    fields = (f"{key}={_outline(value)}" for key, value in config["config"].items() if key != "name")
    return f"{config.get('class_name')}({', '.join(fields)})"
