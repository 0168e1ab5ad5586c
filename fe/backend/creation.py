"""Make a tensor with the shape, library and device of another.

Random values come from the library's global generator: torch's, Keras's or `np.random`. `fe.enable_deterministic`
seeds each of them.
"""

from typing import Any

from fe._core.errors import check_choice
from fe.backend._math import FLOATS, Tensor, dtype_name, math_of


def zeros_like(tensor: Tensor, dtype: Any = None) -> Tensor:
    """Zeros, in `dtype` or else in the dtype of `tensor`."""
    math = math_of(tensor)
    return math.convert(math.zeros_like(math.convert(tensor)), None if dtype is None else dtype_name(dtype))


def ones_like(tensor: Tensor, dtype: Any = None) -> Tensor:
    """Ones, in `dtype` or else in the dtype of `tensor`."""
    math = math_of(tensor)
    return math.convert(math.ones_like(math.convert(tensor)), None if dtype is None else dtype_name(dtype))


def random_normal_like(tensor: Tensor, mean: float = 0.0, std: float = 1.0, dtype: Any = "float32") -> Tensor:
    """Normally distributed values, in the float type `dtype`. None takes the dtype of `tensor`."""
    return _random_like("normal", tensor, mean, std, dtype)


def random_uniform_like(tensor: Tensor, minval: float = 0.0, maxval: float = 1.0, dtype: Any = "float32") -> Tensor:
    """Values spread evenly from `minval` to `maxval`, in the float type `dtype`. None takes the dtype of `tensor`."""
    return _random_like("uniform", tensor, minval, maxval - minval, dtype)


def _random_like(kind: str, tensor: Tensor, offset: float, scale: float, dtype: Any) -> Tensor:
    math = math_of(tensor)
    x = math.convert(tensor)
    name = check_choice("The dtype of random values", math.dtype(x) if dtype is None else dtype_name(dtype), FLOATS)
    values = math.random_like(kind, x, name)
    return values * math.constant(scale, values) + math.constant(offset, values)
