"""The math primitives on TensorFlow tensors."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fe.backend._math import Generator, Math, Tensor
from fe.backend._tensorflow import private


class CounterGenerator:
    """Stateless ops, keyed on a variable that counts the draws, so that it works in graphs and in their loops."""

    def __init__(self, seed: int) -> None:
        with tf.init_scope():
            self._key = tf.Variable([seed, 0], dtype=tf.int64, trainable=False)

    def position(self) -> tuple[int, int]:
        with tf.init_scope():
            seed, draws = self._key.numpy().tolist()
        return seed, draws

    def seek(self, seed: int, draws: int) -> None:
        with tf.init_scope():
            self._key.assign([seed, draws])

    def uniform(self, shape: Sequence[Any]) -> Tensor:
        return tf.random.stateless_uniform(_sizes(shape), self._next())

    def beta(self, shape: Sequence[Any], alpha: float) -> Tensor:
        # Gamma(a) is Gamma(a + 1) * U ** (1 / a). Its logarithm does not underflow when a is small.
        pair = _sizes([2, *shape])
        gamma = tf.random.stateless_gamma(pair, self._next(), alpha + 1.0)
        logs = tf.math.log(gamma) + tf.math.log1p(-tf.random.stateless_uniform(pair, self._next())) / alpha
        return tf.sigmoid(logs[0] - logs[1])

    def _next(self) -> Tensor:
        return tf.convert_to_tensor(self._key.assign_add([0, 1]))


def _sizes(shape: Sequence[Any]) -> Tensor:
    return tf.convert_to_tensor(list(shape), tf.int32)


def _axis_last(x: Tensor, axis: int) -> Tensor:
    order = list(range(len(x.shape)))
    return x if order[axis] == order[-1] else tf.transpose(x, [*(i for i in order if i != order[axis]), order[axis]])


class TensorFlowMath(Math):
    """TensorFlow tensors and Keras variables. Images have their channels last."""

    channel_axis = -1

    abs = staticmethod(tf.abs)
    exp = staticmethod(tf.exp)
    floor = staticmethod(tf.floor)
    isfinite = staticmethod(tf.math.is_finite)
    log = staticmethod(tf.math.log)
    round = staticmethod(tf.round)
    sigmoid = staticmethod(tf.sigmoid)
    sign = staticmethod(tf.sign)
    sqrt = staticmethod(tf.sqrt)
    stop_gradient = staticmethod(tf.stop_gradient)
    zeros_like = staticmethod(tf.zeros_like)
    ones_like = staticmethod(tf.ones_like)
    matmul = staticmethod(tf.matmul)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
    where = staticmethod(tf.where)
    reshape = staticmethod(tf.reshape)
    permute = staticmethod(tf.transpose)
    expand_dims = staticmethod(tf.expand_dims)
    flip = staticmethod(tf.reverse)
    roll = staticmethod(tf.roll)
    concat = staticmethod(tf.concat)
    argmax = staticmethod(tf.argmax)
    log_softmax = staticmethod(tf.nn.log_softmax)
    sort = staticmethod(tf.sort)

    def squeeze(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return tf.squeeze(x, axes) if axes else x

    def convert(self, value: Any, dtype: str | None = None, like: Tensor = None) -> Tensor:
        if not isinstance(value, tf.Tensor):
            if dtype and not tf.is_tensor(value) and not any(map(tf.is_tensor, tf.nest.flatten(value))):
                value = np.asarray(value)  # Python's numbers would pass through 32 bits.
            value = tf.convert_to_tensor(value)
        return value if dtype is None or value.dtype.name == dtype else tf.cast(value, dtype)

    def dtype(self, x: Tensor) -> str:
        return tf.as_dtype(x.dtype).name

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape))

    def at_hand(self, x: Tensor) -> bool:
        return not self.symbolic(x) and "CPU" in x.device

    def symbolic(self, x: Tensor) -> bool:
        return tf.is_symbolic_tensor(x) or not tf.executing_eagerly()

    def assert_in_graph(self, condition: Tensor, message: str) -> None:
        tf.debugging.Assert(condition, [message])

    def compute_dtype(self, x: Tensor) -> str:
        return keras.config.dtype_policy().compute_dtype

    def canvas(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        with tf.device(like.device):
            return tf.Variable(tf.zeros(shape, dtype), trainable=False)

    def add_into(self, canvas: Tensor, region: tuple[slice, ...], values: Tensor) -> None:
        part = canvas[region]
        part.assign(part + values)

    def arange(self, size: Any, like: Tensor) -> Tensor:
        return tf.range(tf.cast(size, tf.int64))

    def bincount(self, x: Tensor, size: int) -> Tensor:
        return tf.math.unsorted_segment_sum(tf.ones_like(x), x, size)  # A GPU's `bincount` is refused with a seed.

    def reduce(self, kind: str, x: Tensor, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        return x if axis == () else getattr(tf, f"reduce_{kind}")(x, axis, keepdims)

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return tf.gather(x, indices, axis=axis)

    def take_from_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(x, indices, axis=1, batch_dims=1)

    def random_like(self, kind: str, x: Tensor, dtype: str) -> Tensor:
        return getattr(keras.random, kind)(self.shape(x), dtype=dtype)

    def generator(self, seed: int) -> Generator:
        return CounterGenerator(seed)

    def sparse_entropy(self, y_pred: Tensor, indices: Tensor, axis: int, from_logits: bool) -> Tensor:
        logits = y_pred if from_logits else self.safe_log(y_pred)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(indices, _axis_last(logits, axis))

    def log_probabilities(self, y_pred: Tensor, axis: int, from_logits: bool) -> Tensor:
        if from_logits:
            return tf.nn.log_softmax(y_pred, axis)
        normalized = tf.math.divide_no_nan(y_pred, tf.reduce_sum(y_pred, axis, keepdims=True))
        return self.safe_log(normalized)

    def sigmoid_entropy(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return tf.nn.sigmoid_cross_entropy_with_logits(y_true, logits)

    def activation_behind(self, y_pred: Tensor) -> str | None:
        return next((name for name in ("sigmoid", "softmax") if self._kept_logits(y_pred, name) is not None), None)

    def logits_behind(self, y_pred: Tensor, activation: str) -> Tensor | None:
        private.check_logits()
        return self._kept_logits(y_pred, activation)

    def _kept_logits(self, y_pred: Tensor, activation: str) -> Tensor | None:
        # Keras keeps the logits of both activations under one name, so it takes a look to tell which one ran.
        logits = getattr(y_pred, private.LOGITS, None)
        if logits is None:
            return None
        if tf.is_symbolic_tensor(y_pred):
            return logits if y_pred.op.type.lower() == activation else None
        with tf.init_scope():
            same = tf.reduce_all(getattr(tf.nn, activation)(tf.stop_gradient(logits)) == y_pred)
            return logits if same else None


MATH = TensorFlowMath()
