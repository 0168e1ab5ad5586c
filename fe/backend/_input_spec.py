"""A description of a model's inputs, from which stand-ins can be made."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fe._core.nest import map_leaves
from fe.backend._dispatch import framework_name, get_framework, handle_of


@dataclass(frozen=True, eq=False)  # By identity, so that a set keeps two inputs that look alike.
class _Leaf:
    framework: str
    shape: tuple[int | None, ...]
    dtype: str


class FeInputSpec:
    """The nesting, shapes and dtypes of a model's input, without its values.

    A ModelOp records one as `model.fe_input_spec`, unless you have set that yourself.

    Args:
        model_input: A tensor or array, or any nesting of them in lists, tuples, sets and dicts.
        model: The model that takes it. NumPy arrays stand for tensors of this model's framework.
    """

    def __init__(self, model_input: Any, model: Any) -> None:
        default = handle_of(model).framework.name

        def describe(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return _Leaf(default, value.shape, "string" if value.dtype.kind in "OSU" else value.dtype.name)
            if (name := framework_name(value)) and get_framework(name).is_tensor(value):
                return _Leaf(name, *get_framework(name).describe(value))
            return value

        self._spec = map_leaves(describe, model_input)

    def get_dummy_input(self) -> Any:
        """Tensors of ones, with the nesting, shapes and dtypes of the input."""
        return map_leaves(_dummy, self._spec)

    def __repr__(self) -> str:
        shown = map_leaves(
            lambda leaf: f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, _Leaf) else leaf, self._spec
        )
        return f"FeInputSpec({shown})"


def _dummy(leaf: Any) -> Any:
    if not isinstance(leaf, _Leaf):
        return leaf
    return get_framework(leaf.framework).ones([1 if size is None else size for size in leaf.shape], leaf.dtype)
