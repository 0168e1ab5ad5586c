"""Which of the user's modules were written for FastEstimator, where an argument means something else there."""

from typing import Any

from fe._core.origin import user_frame

_MARK = "__fastestimator__"


def note_fastestimator_module(namespace: dict[str, Any]) -> None:
    """Mark the module with these globals as one that imports from `fastestimator`."""
    namespace[_MARK] = True


def called_as_fastestimator() -> bool:
    """Whether the line outside fe that is running now is in such a module."""
    return _MARK in user_frame()[0].f_globals
