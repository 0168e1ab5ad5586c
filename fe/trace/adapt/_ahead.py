"""Whether a function of the step gives the same rates if it is asked ahead of the steps."""

import types
from typing import Any

from fe.backend._dispatch import framework_name
from fe.backend._reads.code import names_in
from fe.backend._reads.search import Search
from fe.summary import System

_OF_MODELS = ("parameters", "param_groups", "variables", "assign")
"""A framework's object with one of these is a model, an optimizer or a variable."""
_ASSIGNING = ("setattr", "update", "__setitem__")
_MOVING = ("global_step", "batch_idx", "summary")


class _RateSearch(Search):
    """Follows the user's code as far as the first object of a framework."""

    _layer, _leaves = types.NoneType, ()

    def __init__(self) -> None:
        super().__init__()
        self.reasons: list[str] = []
        self.tensors: list[str] = []
        self.finds_system = False

    def _follow(self, function: types.FunctionType) -> None:
        if self._is_users(function) and names_in(function.__code__).stores:
            self.reasons.append(f"assigns to something in {function.__name__}")
        super()._follow(function)

    def _reach_object(self, value: Any, label: str) -> None:
        self.finds_system |= isinstance(value, System)
        if isinstance(value, dict | list | tuple) or not framework_name(value):
            super()._reach_object(value, label)
        elif any(hasattr(value, name) for name in _OF_MODELS) or getattr(value, "requires_grad", False):
            self.reasons.append(f"uses {label!r}, which steps may change")
        elif hasattr(value, "shape"):
            self.tensors.append(label)


def why_not_ahead(lr_fn: Any) -> str:
    """What it does that depends on when it is called. Empty if nothing."""
    search = _RateSearch()
    search.run([lr_fn])
    in_place = any(name.endswith("_") and not name.endswith("__") for name in search.attributes)
    reasons = [
        *search.reasons,
        *(f"assigns through {name}" for name in _ASSIGNING if name in search.attributes | search.variables),
        *(f"may change the tensor {label!r}" for label in search.tensors if in_place),
        *(f"reads {name}" for name in _MOVING if search.finds_system and name in search.attributes),
    ]
    return next(iter(reasons), "")
