"""Every private name of TensorFlow and Keras that a step uses. A new release of either may move any of them.

None is needed at import. One that is gone raises where it is used, and `check_logits` tries the one that could not.
"""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe._core.seeds import host_rng_kept
from fe.backend._framework import Tensor

LOGITS = "_keras_logits"
"""The attribute in which Keras keeps the logits of a sigmoid's or softmax's output."""

SETTINGS = {"_trainable", "_learning_rate", "_regularizer", "_constraint", "_dtype_policy"}
"""What Keras keeps behind properties."""


def _function(module: str, name: str) -> Callable[..., Any]:
    """A private function or class. If it is gone, one that says so."""

    def gone(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            f"fe needs {module}.{name}, which TensorFlow {tf.__version__} with Keras {keras.__version__} does not "
            "have. Upgrade fe, or install an earlier release of those."
        )

    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return gone


global_seed_generator = _function("keras.src.random.seed_generator", "global_seed_generator")
_get_global = _function("keras.src.backend.common.global_state", "get_global_attribute")
_set_global = _function("keras.src.backend.common.global_state", "set_global_attribute")
_context = _function("tensorflow.python.eager.context", "context")
global_seed = _function("tensorflow.python.eager.context", "global_seed")
add_op_callback = _function("tensorflow.python.framework.op_callbacks", "add_op_callback")
remove_op_callback = _function("tensorflow.python.framework.op_callbacks", "remove_op_callback")
_EagerTensor = _function("tensorflow.python.framework.ops", "EagerTensor")
_Explained = _function("tensorflow.python.eager.polymorphic_function.atomic_function", "InterpolateRuntimeError")
_GENERATOR = "global_seed_generator"


class _UnmadeGenerator:
    """Holds the place of Keras's global generator until that is used. Its variable would start TensorFlow's devices."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __getattr__(self, name: str) -> Any:
        if _get_global(_GENERATOR) is self:
            with tf.init_scope():
                _set_global(_GENERATOR, keras.random.SeedGenerator(self._seed))
        return getattr(global_seed_generator(), name)


def seed_global_generator(seed: int, at_once: bool) -> None:
    """Seed what `keras.random` draws from by default. Unless `at_once`, no variable is made for that yet."""
    if isinstance(_get_global(_GENERATOR), _UnmadeGenerator | None):
        _set_global(_GENERATOR, _UnmadeGenerator(seed))
        if not at_once:
            return
    with host_rng_kept():
        global_seed_generator().state.assign([seed, 0])


def make_global_generator() -> None:
    """Make the generator whose seed is waiting, if any."""
    if isinstance(waiting := _get_global(_GENERATOR), _UnmadeGenerator):
        waiting.get_config()


@functools.cache
def seed_state_name() -> str:
    """The name of the variable in which a layer's generator keeps its seed and count."""
    with tf.init_scope():
        return keras.random.SeedGenerator(0, name="sample").state.name


@functools.cache
def check_logits() -> None:
    """Raise if Keras no longer keeps the logits where fe looks for them."""
    with tf.init_scope():
        kept = hasattr(keras.activations.sigmoid(tf.zeros(1)), LOGITS)
    if not kept:
        raise RuntimeError(
            f"fe cannot find the logits behind a sigmoid or softmax of Keras {keras.__version__}, so a very confident "
            "mistake would give no gradient. End the model without that activation, and pass from_logits=True to the "
            "loss; or install an earlier Keras or a later fe."
        )


def flat_call(function: Any) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """What calls a graph on tensors that are known to fit. For a small step, checking that costs more than the graph.

    It goes straight to the runtime, unless TensorFlow has to pack results, evaluate captures or add to another graph.
    """
    outputs, captures, atomic = function.structured_outputs, function.captured_inputs, function._inference_function
    plain = all(isinstance(each, tf.Tensor) for each in outputs) and not any(map(callable, function._captured_inputs))
    runtime, name, explained = atomic._bound_context, atomic.name, _Explained(atomic)

    def call(tensors: list[Tensor]) -> Sequence[Tensor]:
        if not (plain and runtime.executing_eagerly()):
            return function._call_flat(tensors, function.captured_inputs)
        with explained:
            return runtime.call_function(name, tensors + captures, len(outputs)) or ()

    return call


def host_tensor(array: np.ndarray) -> Tensor:
    """`tf.constant`, less the op that it runs to place an eager tensor, which takes most of its time."""
    runtime = _context()
    if not runtime.executing_eagerly():
        return tf.constant(array)
    runtime.ensure_initialized()
    return _EagerTensor(array.copy(), None)


def is_traced_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def inner_nodes(graph: tf.Graph) -> list[Any]:
    """The NodeDefs of the bodies of a graph's loops, branches and calls."""
    return [node for function in graph._functions.values() for node in function.cached_definition.node_def]


def flag_op(op: tf.Operation, name: str) -> None:
    """Give an op of a graph an attribute that is true."""
    op._set_attr(name, tf.compat.v1.AttrValue(b=True))


def eager_generator() -> Any:
    """The `random.Random` that seeds each eager op. `tf.random.set_seed` makes a new one."""
    return getattr(_context(), "_rng", None) if global_seed() is None else _context()._rng


def is_recording(tape: tf.GradientTape) -> bool:
    return tape._recording


@contextmanager
def recording_unannounced(tape: tf.GradientTape) -> Iterator[None]:
    """The tape goes on recording, but does not warn of that when it is asked for a gradient."""
    recording, tape._recording = tape._recording, False
    try:
        yield
    finally:
        tape._recording = recording


def all_layers(layer: keras.Layer, include_self: bool = True, recursive: bool = True) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=include_self, recursive=recursive)


def own_parts(layer: keras.Layer) -> tuple[Any, ...]:
    """The layers and variables that it holds itself."""
    return *layer._layers, *layer._trainable_variables, *layer._non_trainable_variables


def losses_of(layer: keras.Layer) -> list[Tensor]:
    """The list to which its `add_loss` adds."""
    return layer._losses


def replace_losses(layer: keras.Layer, make: Callable[[list[Tensor]], list[Tensor]]) -> None:
    vars(layer)["_losses"] = make(layer._losses)


def regularization_losses(model: keras.Layer) -> list[Tensor]:
    return model._get_regularization_losses()


def adam_moments(optimizer: Any, weight: keras.Variable) -> tuple[keras.Variable, keras.Variable]:
    index = optimizer._get_variable_index(weight)
    return optimizer._momentums[index], optimizer._velocities[index]


def optimizer_state(optimizer: Any, weight: keras.Variable) -> list[keras.Variable]:
    """The optimizer's variables for `weight`. Keras keeps them in lists that have an entry for each weight."""
    index, count = optimizer._get_variable_index(weight), len(optimizer._trainable_variables)
    others = ("_variables", "_trainable_variables")
    lists = [value for name, value in vars(optimizer).items() if isinstance(value, list) and name not in others]
    return [each[index] for each in lists if len(each) == count and isinstance(each[index], keras.Variable)]


def moving_averages(optimizer: Any) -> list[keras.Variable]:
    """The list of the averages that `use_ema` keeps, by weight."""
    return optimizer._model_variables_moving_average


@contextmanager
def mirrored(strategy: Any, variables: Sequence[keras.Variable], optimizers: Sequence[Any]) -> Iterator[None]:
    """During the block, mirrored variables stand behind Keras's, and the optimizers belong to `strategy`."""
    originals = [variable._value for variable in variables]
    outside = [optimizer._distribution_strategy for optimizer in optimizers]
    try:
        with strategy.scope():
            for variable, original in zip(variables, originals, strict=True):
                variable._value = tf.Variable(
                    original.read_value(), trainable=original.trainable, aggregation=original.aggregation
                )
                variable._value.values[0]._unique_id = original._unique_id  # Optimizers know it by this.
        for optimizer in optimizers:
            optimizer._distribution_strategy = strategy
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            original.assign(variable._value.read_value())
            variable._value = original
        for optimizer, before in zip(optimizers, outside, strict=True):
            optimizer._distribution_strategy = before
