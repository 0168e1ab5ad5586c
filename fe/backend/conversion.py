"""Move values between libraries and dtypes, and describe them. Lists, tuples, sets and dicts keep their nesting.

A dtype is a name, such as "float32", "bfloat16", "int64" or "bool", or a dtype of NumPy, torch or TensorFlow.
"""

from typing import Any

import numpy as np

from fe._core.errors import check_choice
from fe._core.nest import map_leaves
from fe.backend._dispatch import framework_name, to_number
from fe.backend._math import Tensor, dtype_name, get_math, math_of


def _is_numeric(value: Any) -> bool:
    return framework_name(value) is not None or np.asarray(value).dtype.kind in "biufc"


def to_tensor(data: Any, target_type: str, shared_memory: bool = False) -> Any:
    """`data` with each array, tensor and number converted. None and text stay as they are.

    Arrays and tensors keep their dtype. Gradients do not flow from one library to another.

    Args:
        data: A value, or nested values.
        target_type: "torch", "tf" or "np".
        shared_memory: Put torch tensors in memory that other processes can map.
    """
    target = None if check_choice("target_type", target_type, ("torch", "tf", "np")) == "np" else target_type
    math = get_math(target)

    def convert(value: Any) -> Any:
        if not _is_numeric(value):
            return value
        tensor = math.convert(value if framework_name(value) in (None, target) else to_number(value))
        return math.shared(tensor) if shared_memory else tensor

    return map_leaves(convert, data)


def cast(data: Any, dtype: Any) -> Any:
    """`data` with each array, tensor and number in `dtype`, which may also be a tensor whose dtype to take."""
    name = to_type(dtype) if hasattr(dtype, "shape") and not isinstance(dtype, type | np.dtype) else dtype_name(dtype)
    return map_leaves(lambda value: math_of(value).convert(value, name) if _is_numeric(value) else value, data)


def convert_tensor_precision(tensor: Tensor) -> Tensor:
    """`tensor` in the float type of the torch autocast block or global Keras policy in force, and else in float32."""
    math = math_of(tensor)
    x = math.convert(tensor)
    return math.convert(x, math.compute_dtype(x))


def to_type(data: Any) -> Any:
    """The name of each value's dtype, such as "float32"."""

    def name(value: Any) -> str:
        math = math_of(value)
        return math.dtype(math.convert(value))

    return map_leaves(name, data)


def to_shape(data: Any, add_batch: bool = False, exact_shape: bool = True) -> Any:
    """The shape of each value, as a tuple.

    Args:
        data: A value, or nested values.
        add_batch: Put None in front, for a batch axis.
        exact_shape: False gives None for every size, so that only the rank is told.
    """

    def shape(value: Any) -> tuple[int | None, ...]:
        sizes = tuple(getattr(value, "shape", ()))
        return (None,) * add_batch + (sizes if exact_shape else (None,) * len(sizes))

    return map_leaves(shape, data)
