"""Functions of each element. Where there are several arguments they broadcast, and are brought to one dtype."""

import numpy as np

from fe.backend._math import FLOATS, Tensor, math_of


def abs(tensor: Tensor) -> Tensor:
    """The absolute value."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return x if math.dtype(x).startswith(("uint", "bool")) else math.abs(x)


def sign(tensor: Tensor) -> Tensor:
    """-1, 0 or 1."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return math.constant(math.sign(math.floating(x)), x)


def exp(tensor: Tensor) -> Tensor:
    """e to the power of `tensor`. Integers give float32."""
    math = math_of(tensor)
    return math.exp(math.floating(tensor))


def tensor_sqrt(tensor: Tensor) -> Tensor:
    """The square root. Integers give float32."""
    math = math_of(tensor)
    return math.sqrt(math.floating(tensor))


def tensor_round(tensor: Tensor) -> Tensor:
    """The nearest whole number, in the same dtype. Halves go to the even one."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return math.round(x) if math.dtype(x) in FLOATS else x


def pow(tensor: Tensor, power: Tensor) -> Tensor:
    """`tensor` to a `power`, which is a number or a tensor. Integers give float32 if it is a negative number."""
    if isinstance(power, int) and power < 0:
        power = float(power)
    base, exponent = math_of(tensor, power).common(tensor, power)
    return base**exponent


def tensor_pow(tensor: Tensor, power: Tensor) -> Tensor:
    """Another name for `pow`."""
    return pow(tensor, power)


def maximum(tensor1: Tensor, tensor2: Tensor) -> Tensor:
    """The larger of each pair of elements."""
    math = math_of(tensor1, tensor2)
    return math.maximum(*math.common(tensor1, tensor2))


def clip_by_value(tensor: Tensor, min_value: Tensor = None, max_value: Tensor = None) -> Tensor:
    """`tensor` held between two bounds. Each is a number, a tensor, or None for no bound."""
    if isinstance(min_value, int | float) and isinstance(max_value, int | float) and min_value > max_value:
        raise ValueError(f"min_value ({min_value}) is above max_value ({max_value}). Swap them.")
    math = math_of(tensor, min_value, max_value)
    for bound, is_beyond in ((min_value, lambda x, edge: x < edge), (max_value, lambda x, edge: x > edge)):
        if bound is not None:
            # Unlike maximum and minimum, this gives an element on the bound its whole gradient on every framework.
            tensor, bound = math.common(tensor, bound)
            tensor = math.where(is_beyond(tensor, bound), bound, tensor)
    return math.convert(tensor)


def where(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """`yes` where `condition` holds, and `no` elsewhere. Either may be a number."""
    math = math_of(condition, yes, no)
    if math is not math_of(yes, no):
        yes = math.convert(yes, like=condition)
    yes, no = math.common(yes, no)
    return math.where(math.convert(condition, "bool", yes), yes, no)


def check_nan(val: Tensor) -> Tensor:
    """Whether any element is NaN or infinite, as a boolean scalar that an `if` can test."""
    math = math_of(val)
    return ~math.reduce("all", math.isfinite(math.floating(val)))


def lambertw(tensor: Tensor) -> Tensor:
    """The principal branch of Lambert's W: the w, at least -1, for which `w * exp(w)` is `tensor`.

    It is defined from -1/e up, and gives -1 below that. The result is float32, unless `tensor` is float64.
    """
    math = math_of(tensor)
    given = math.precise(tensor)
    x = math.stop_gradient(given)
    zero = math.zeros_like(x)
    root = math.sqrt(math.maximum(2 * (np.e * x + 1), zero))
    # Newton's method divides by zero at the branch point, where this series is exact enough without it.
    edge = root < (0.02 if math.dtype(x) == "float32" else 1e-4)
    near = math.minimum(root, zero + 1)
    series = -1 + near * (1 - near * (1 / 3 - near * 11 / 72))
    log = math.log(1 + math.maximum(x, zero - 0.25))
    w = math.where(x < -0.25, series, log * (1 - math.log(1 + log) / (2 + log)))
    w, given = math.where(edge, zero, w), math.where(edge, zero, given)
    for step in range(6):
        # Only the last two steps see the gradient: they carry the first and second derivatives.
        target = given if step >= 4 else math.stop_gradient(given)
        w = w - (w - target * math.exp(-w)) / (1 + w)
    return math.where(edge, series, w)
