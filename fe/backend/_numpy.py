"""The math primitives on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fe.backend._math import Generator, Math, Tensor


class HostGenerator:
    """Draws on the CPU, and hands each array to `wrap`."""

    def __init__(self, seed: int, wrap: Callable[[np.ndarray], Tensor]) -> None:
        self._wrap = wrap
        self.seek(seed, 0)

    def position(self) -> tuple[int, int]:
        return self._seed, self._draws

    def seek(self, seed: int, draws: int) -> None:
        self._seed, self._draws = seed, draws

    def uniform(self, shape: Sequence[Any]) -> Tensor:
        return self._wrap(np.asarray(self._next().random(tuple(shape), np.float32)))

    def beta(self, shape: Sequence[Any], alpha: float) -> Tensor:
        return self._wrap(np.asarray(self._next().beta(alpha, alpha, tuple(shape)), np.float32))

    def _next(self) -> np.random.Generator:
        self._draws += 1
        return np.random.default_rng((self._draws, self._seed))


class NumpyMath(Math):
    """NumPy arrays. Images have their channels last."""

    channel_axis = -1

    abs = staticmethod(np.abs)
    exp = staticmethod(np.exp)
    floor = staticmethod(np.floor)
    isfinite = staticmethod(np.isfinite)
    log = staticmethod(np.log)
    round = staticmethod(np.round)
    sign = staticmethod(np.sign)
    sqrt = staticmethod(np.sqrt)
    stop_gradient = staticmethod(np.asarray)
    zeros_like = staticmethod(np.zeros_like)
    ones_like = staticmethod(np.ones_like)
    matmul = staticmethod(np.matmul)
    maximum = staticmethod(np.maximum)
    minimum = staticmethod(np.minimum)
    where = staticmethod(np.where)
    reshape = staticmethod(lambda x, shape: np.reshape(x, shape))
    permute = staticmethod(np.transpose)
    expand_dims = staticmethod(np.expand_dims)
    squeeze = staticmethod(np.squeeze)
    flip = staticmethod(np.flip)
    roll = staticmethod(np.roll)
    concat = staticmethod(np.concatenate)
    argmax = staticmethod(lambda x, axis: np.argmax(x, axis))
    sort = staticmethod(np.sort)

    def sigmoid(self, x: Tensor) -> Tensor:
        return np.exp(-np.logaddexp(0, -x))

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def convert(self, value: Any, dtype: str | None = None, like: Tensor = None) -> Tensor:
        if dtype == "bfloat16":
            raise TypeError("NumPy has no bfloat16. Use 'float32' or 'float16', or convert to a tensor first.")
        return np.asarray(value) if dtype is None else np.asarray(value).astype(dtype, copy=False)

    def dtype(self, x: Tensor) -> str:
        return x.dtype.name

    def arange(self, size: Any, like: Tensor) -> Tensor:
        return np.arange(size, dtype=np.int64)

    def reduce(self, kind: str, x: Tensor, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        return getattr(np, kind)(x, axis=axis, keepdims=keepdims)

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        return np.take(x, indices, axis)

    def take_from_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[np.arange(len(x)).reshape(-1, *[1] * (indices.ndim - 1)), indices]

    def random_like(self, kind: str, x: Tensor, dtype: str) -> Tensor:
        return self.convert(getattr(np.random, kind)(size=x.shape), dtype)

    def generator(self, seed: int) -> Generator:
        return HostGenerator(seed, np.asarray)

    def sparse_entropy(self, y_pred: Tensor, indices: Tensor, axis: int, from_logits: bool) -> Tensor:
        log_probabilities = self.log_probabilities(y_pred, axis, from_logits)
        return -np.take_along_axis(log_probabilities, np.expand_dims(indices, axis), axis).squeeze(axis)

    def sigmoid_entropy(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return y_true * np.logaddexp(0, -logits) + (1 - y_true) * np.logaddexp(0, logits)


MATH = NumpyMath()
