"""The primitives that tensor math is written on. NumPy, torch and TensorFlow each implement them once."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from fe._core.errors import check_choice
from fe.backend._dispatch import backend_module, framework_name

Tensor = Any
"""A torch tensor, a TensorFlow tensor or a NumPy array."""

FLOATS = ("float32", "float64", "float16", "bfloat16")
DTYPES = (
    *FLOATS,
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool", "complex64", "complex128"),
)


class Generator(Protocol):
    """Random numbers that depend only on a seed and on the count of earlier draws. Values are float32."""

    def position(self) -> tuple[int, int]:
        """The seed, and the count of draws so far."""

    def seek(self, seed: int, draws: int) -> None:
        """Go to what `position` returned."""

    def uniform(self, shape: Sequence[Any]) -> Tensor:
        """Values in [0, 1)."""

    def beta(self, shape: Sequence[Any], alpha: float) -> Tensor:
        """Values from Beta(alpha, alpha)."""


class Math(ABC):
    """One library's tensors. Arithmetic, comparisons, slices and `.shape` are the tensors' own.

    Arguments are tensors of this library, except where a method says otherwise. Dtypes are names from `DTYPES`.
    A size in `.shape` is None where TensorFlow does not know it while tracing.
    """

    channel_axis: int

    abs: Callable[[Tensor], Tensor]
    exp: Callable[[Tensor], Tensor]
    floor: Callable[[Tensor], Tensor]
    isfinite: Callable[[Tensor], Tensor]
    log: Callable[[Tensor], Tensor]
    round: Callable[[Tensor], Tensor]
    sigmoid: Callable[[Tensor], Tensor]
    sign: Callable[[Tensor], Tensor]
    sqrt: Callable[[Tensor], Tensor]
    stop_gradient: Callable[[Tensor], Tensor]
    zeros_like: Callable[[Tensor], Tensor]
    ones_like: Callable[[Tensor], Tensor]
    matmul: Callable[[Tensor, Tensor], Tensor]
    maximum: Callable[[Tensor, Tensor], Tensor]
    minimum: Callable[[Tensor, Tensor], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]
    reshape: Callable[[Tensor, Sequence[Any]], Tensor]
    permute: Callable[[Tensor, Sequence[int]], Tensor]
    expand_dims: Callable[[Tensor, int], Tensor]
    squeeze: Callable[[Tensor, tuple[int, ...]], Tensor]
    flip: Callable[[Tensor, tuple[int, ...]], Tensor]
    roll: Callable[[Tensor, Any, Any], Tensor]
    concat: Callable[[Sequence[Tensor], int], Tensor]
    argmax: Callable[[Tensor, int], Tensor]
    log_softmax: Callable[[Tensor, int], Tensor]
    sort: Callable[[Tensor], Tensor]
    """Along the last axis."""

    @abstractmethod
    def convert(self, value: Any, dtype: str | None = None, like: Tensor = None) -> Tensor:
        """A tensor, array, list or number as a tensor.

        What is not yet a tensor goes to the device of `like`, if that is one.
        """

    @abstractmethod
    def dtype(self, x: Tensor) -> str:
        """The name of the dtype of `x`."""

    def shape(self, x: Tensor) -> tuple[Any, ...]:
        """The sizes of `x`: ints, and scalar tensors for those that are not known while tracing."""
        return tuple(x.shape)

    def to_device(self, x: Tensor, like: Tensor) -> Tensor:
        """`x` on the device of `like`."""
        return x

    def at_hand(self, x: Tensor) -> bool:
        """Whether the values of `x` can be read without waiting for a device."""
        return True

    def symbolic(self, x: Tensor) -> bool:
        """Whether `x` is being traced, and so has no values yet."""
        return False

    def assert_in_graph(self, condition: Tensor, message: str) -> None:
        """Make the graph that is being traced fail with `message` unless the `symbolic` scalar `condition` holds."""
        raise NotImplementedError

    def bounds(self, x: Tensor) -> tuple[float, float]:
        """The least and the greatest value of `x`, which is `at_hand` and not empty."""
        values = np.asarray(x)
        return values.min(), values.max()

    def shared(self, x: Tensor) -> Tensor:
        """`x` in memory that other processes can map."""
        raise ValueError("Only torch tensors can be put in shared memory. Leave shared_memory at False.")

    def canvas(self, shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
        """Zeros on the device of `like`, for `add_into`. `convert` makes a plain tensor of them."""
        return self.convert(np.zeros(shape, dtype), dtype, like)

    def add_into(self, canvas: Tensor, region: tuple[slice, ...], values: Tensor) -> None:
        """Add `values` to a region of a `canvas`, in place."""
        canvas[region] += values

    def compute_dtype(self, x: Tensor) -> str:
        """The float type that the library's mixed-precision setting would have a layer compute `x` in."""
        return "float32"

    @abstractmethod
    def arange(self, size: Any, like: Tensor) -> Tensor:
        """0, 1, ..., size - 1 as int64, on the device of `like`."""

    def bincount(self, x: Tensor, size: int) -> Tensor:
        """How often each number below `size` occurs in the int64 vector `x`, which holds no other."""
        return np.bincount(x, minlength=size)

    @abstractmethod
    def reduce(self, kind: str, x: Tensor, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        """The "sum", "mean", "min", "max" or "all" over `axis`, where None is every axis and () is none."""

    @abstractmethod
    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """The slices of `x` at int64 `indices`, which are not negative. Their shape replaces `axis`."""

    @abstractmethod
    def take_from_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """`x[i][indices[i]]` for each row i, stacked."""

    @abstractmethod
    def random_like(self, kind: str, x: Tensor, dtype: str) -> Tensor:
        """Standard "uniform" or "normal" values with the shape of `x`, from the library's global generator."""

    @abstractmethod
    def generator(self, seed: int) -> Generator:
        """A generator that shares nothing with the global one."""

    @abstractmethod
    def sparse_entropy(self, y_pred: Tensor, indices: Tensor, axis: int, from_logits: bool) -> Tensor:
        """Cross entropy against int64 class indices, which lack the class axis."""

    def mean_sparse_entropy(self, y_pred: Tensor, indices: Tensor, from_logits: bool) -> Tensor:
        """The mean of `sparse_entropy` for a prediction of shape (N, K)."""
        return self.reduce("mean", self.sparse_entropy(y_pred, indices, 1, from_logits))

    def dense_entropy(self, y_pred: Tensor, y_true: Tensor, axis: int, from_logits: bool) -> Tensor:
        """Cross entropy against a distribution along `axis`."""
        return -self.reduce("sum", y_true * self.log_probabilities(y_pred, axis, from_logits), (axis,))

    @abstractmethod
    def sigmoid_entropy(self, logits: Tensor, y_true: Tensor) -> Tensor:
        """Binary cross entropy of logits, for each element."""

    def binary_entropy(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """Binary cross entropy of probabilities, for each element."""
        return -(y_true * self.safe_log(y_pred) + (1 - y_true) * self.safe_log(1 - y_pred))

    def log_probabilities(self, y_pred: Tensor, axis: int, from_logits: bool) -> Tensor:
        """The logarithm of each class's probability."""
        return self.log_softmax(y_pred, axis) if from_logits else self.safe_log(y_pred)

    def safe_log(self, x: Tensor) -> Tensor:
        """The logarithm of float32 or float64 values, which stays finite at zero."""
        return self.log(self.maximum(x, self.constant(float(np.finfo(self.dtype(x)).tiny), x)))

    def logits_behind(self, y_pred: Tensor, activation: str) -> Tensor | None:
        """What a "sigmoid", or a "softmax" over the last axis, turned into `y_pred`, if the library has kept it."""
        return None

    def activation_behind(self, y_pred: Tensor) -> str | None:
        """Which of "sigmoid" and "softmax" made `y_pred`, if the library has a record of it."""
        return None

    def constant(self, value: Any, like: Tensor) -> Tensor:
        """`value` with the dtype of `like`, on its device."""
        return self.convert(value, self.dtype(like), like)

    def floating(self, value: Any) -> Tensor:
        """`value` as a tensor of floats: float32, unless it holds floats already."""
        x = self.convert(value)
        return x if self.dtype(x) in FLOATS else self.convert(x, "float32")

    def common(self, *values: Any) -> list[Tensor]:
        """`values` as tensors of one dtype. The tensors among them decide it, unless it cannot hold the others."""
        native = [framework_name(value) is not None for value in values]
        if not any(native):
            native = [isinstance(value, np.ndarray | np.generic) for value in values]
        tensors = [self.convert(value) for value, own in zip(values, native, strict=True) if own]
        others = [np.asarray(value) for value, own in zip(values, native, strict=True) if not own]
        dtype = _promote({self.dtype(x) for x in tensors}, others)
        return [self.convert(value, dtype, tensors[0] if tensors else None) for value in values]

    def precise(self, value: Any) -> Tensor:
        """`value` as float32, unless it is float64."""
        x = self.convert(value)
        return x if self.dtype(x) in ("float32", "float64") else self.convert(x, "float32")


def _promote(dtypes: set[str], others: Sequence[np.ndarray]) -> str:
    if not dtypes:
        return np.result_type(*others).name
    if floats := dtypes.intersection(FLOATS):
        return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"
    if any(other.dtype.kind == "f" for other in others):
        return "float32"
    dtype = np.result_type(*dtypes)
    return dtype.name if all((other.astype(dtype) == other).all() for other in others) else "int64"


@functools.cache
def get_math(name: str | None) -> Math:
    """The primitives of "torch" or "tf". None gives NumPy's."""
    if name is None:
        from fe.backend._numpy import MATH

        return MATH
    return backend_module(name, "math").MATH


def math_of(*values: Any) -> Math:
    """The primitives for the first tensor among `values`, or NumPy's if there is none."""
    return get_math(framework_name(*values))


def dtype_name(dtype: Any) -> str:
    """The name of a dtype that is given by name, or as a dtype of NumPy, torch or TensorFlow."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    return check_choice("dtype", name, DTYPES)
