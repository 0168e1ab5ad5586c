"""Functions that combine elements. `axis` is one axis, a list of them, or None for all."""

from collections.abc import Sequence
from math import prod

import numpy as np

from fe._core.errors import check_number
from fe.backend._arguments import parse_axes
from fe.backend._math import Math, Tensor, math_of

__all__ = [
    "argmax",
    "iwd",
    "matmul",
    "percentile",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_std",
    "reduce_sum",
    "zscore",
]

Axes = int | Sequence[int] | None


def _scalar(result: Tensor) -> Tensor:
    """A NumPy array without axes as a scalar, which is what NumPy's own reductions give."""
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def _reduce(math: Math, kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return math.reduce(kind, x, None if axis is None else parse_axes(axis, len(x.shape)), keepdims)


def reduce_sum(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Integers and booleans give int64."""
    math = math_of(tensor)
    x = math.convert(tensor)
    whole = math.dtype(x).startswith(("int", "uint", "bool"))
    return _scalar(_reduce(math, "sum", math.convert(x, "int64") if whole else x, axis, keepdims))


def reduce_mean(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean. Integers and booleans give float32."""
    math = math_of(tensor)
    return _scalar(_reduce(math, "mean", math.floating(tensor), axis, keepdims))


def _extreme(kind: str, tensor: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    math = math_of(tensor)
    x = math.convert(tensor)
    return _scalar(math.constant(_reduce(math, kind, _ordered(math, x), axis, keepdims), x))


def _ordered(math: Math, x: Tensor) -> Tensor:
    return math.convert(x, "int32") if math.dtype(x) == "bool" else x


def reduce_max(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element."""
    return _extreme("max", tensor, axis, keepdims)


def reduce_min(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element."""
    return _extreme("min", tensor, axis, keepdims)


def reduce_std(tensor: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The population standard deviation, which divides by the count. Where it is 0, so is its gradient."""
    math = math_of(tensor)
    given = math.floating(tensor)
    x = math.precise(given)
    variance = _reduce(math, "mean", (x - _reduce(math, "mean", x, axis, True)) ** 2, axis, keepdims)
    flat = variance == 0
    root = math.sqrt(math.where(flat, math.ones_like(variance), variance))
    return _scalar(math.constant(math.where(flat, math.zeros_like(root), root), given))


def argmax(tensor: Tensor, axis: int = 0) -> Tensor:
    """The index of the largest element along `axis`, as int64."""
    math = math_of(tensor)
    x = _ordered(math, math.convert(tensor))
    return _scalar(math.argmax(x, *parse_axes(axis, len(x.shape))))


def percentile(
    tensor: Tensor, percentiles: float | Sequence[float], axis: Axes = None, keepdims: bool = True
) -> Tensor:
    """The elements at `percentiles`, from 0 to 100. Between two elements, the lower is taken.

    A list of percentiles adds a first axis, with one entry for each.
    """
    shares = np.asarray(percentiles, np.float64) / 100
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"percentiles must lie between 0 and 100, but got {percentiles}.")
    math = math_of(tensor)
    x = math.convert(tensor)
    sizes, every = math.shape(x), range(len(x.shape))
    axes = tuple(every) if axis is None else parse_axes(axis, len(sizes))
    kept = [index for index in every if index not in axes]
    count = prod(sizes[index] for index in axes)
    rows = math.sort(math.reshape(math.permute(x, [*kept, *axes]), [-1, count]))
    places = math.floor(math.convert(shares, "float64") * math.convert(count - 1, "float64"))  # On the host.
    found = math.take(math.permute(rows, (1, 0)), math.convert(places, "int64"))
    remaining = [sizes[index] if index in kept else 1 for index in (every if keepdims else kept)]
    return _scalar(math.reshape(found, [*shares.shape, *remaining]))


def zscore(data: Tensor, epsilon: float = 1e-7) -> Tensor:
    """`data` less its mean, over its standard deviation or `epsilon`, whichever is larger. It is at least float32."""
    math = math_of(data)
    x = math.precise(data)
    return (x - reduce_mean(x)) / math.maximum(reduce_std(x), math.constant(epsilon, x))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product. As in NumPy, leading axes broadcast, and either side may be a vector."""
    math = math_of(a, b)
    a, b = math.common(a, b)
    row, column = len(a.shape) == 1, len(b.shape) == 1
    product = math.matmul(a[None] if row else a, b[:, None] if column else b)
    return math.squeeze(product, (-2,) * row + (-1,) * column)


def iwd(
    tensor: Tensor,
    power: float = 1.0,
    max_prob: float = 0.95,
    pairwise_distance: float = 1.0,
    eps: Tensor = None,
) -> Tensor:
    """Turn distances to each class, along the last axis, into probabilities by inverse distance weighting.

    Args:
        tensor: The distances.
        power: A class weighs `distance ** -power`.
        max_prob: The probability of a class at distance 0, when all the others are at `pairwise_distance`.
        pairwise_distance: The distance between classes.
        eps: The smallest distance to count. It replaces the one that `max_prob` and `pairwise_distance` give.
    """
    check_number("power", power, above=0)
    check_number("max_prob", max_prob, above=0, below=1)
    math = math_of(tensor)
    x = math.precise(tensor)
    if eps is None:
        others = math.constant(math.shape(x)[-1] - 1, x)
        odds = (1 - max_prob) / (max_prob * math.maximum(others, math.ones_like(others)))
        eps = pairwise_distance * odds ** (1 / power)
    return math.exp(math.log_softmax(-power * math.log(math.maximum(x, math.constant(eps, x))), -1))
