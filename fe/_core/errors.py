"""The errors that fe raises, and helpers that make them say what to do."""

import difflib
import math
import numbers
import operator
import warnings
from collections.abc import Iterable
from typing import Any

from fe._core.origin import user_frame

_LIMITS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}


class GraphError(ValueError):
    """The ops and traces do not fit together: a missing key, a wrong order, a wrong number of outputs."""


class DataError(ValueError):
    """A data set, a file or a sample cannot be used as it is."""


class NonFiniteError(FloatingPointError):
    """A loss or its gradient was NaN or infinite. The update was not applied."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, or this run cannot go on from it."""


class CriteriaError(RuntimeError):
    """A TestCase failed under `Estimator.test(strict=True)`."""


for _kind in (GraphError, DataError, NonFiniteError, CheckpointError, CriteriaError):
    _kind.__module__ = "fe"  # A traceback shows the name to catch.


def did_you_mean(name: str, options: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the option nearest to `name`. Empty if none is near."""
    by_lower = {str(option).lower(): option for option in options}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or explain why the argument `name` is not a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def check_number(name: str, value: Any, **limits: float) -> float:
    """Return `value` as a float, if it is finite and within the limits `above`, `at_least`, `below` and `at_most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not (math.isfinite(value) and all(_LIMITS[kind](value, limit) for kind, limit in limits.items())):
        stated = [f"{kind.replace('_', ' ')} {limit}" for kind, limit in limits.items() if math.isfinite(limit)]
        wanted = " and ".join(["finite", *stated])
        raise ValueError(f"{name} must be {wanted}, but got {value}.")
    return float(value)


def check_choice(name: str, value: Any, options: Iterable[Any]) -> Any:
    """Return `value`, or list the options that the argument `name` takes."""
    options = list(options)
    if value not in options:
        hint = did_you_mean(value, [option for option in options if isinstance(option, str)])
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, but got {value!r}.{hint}")
    return value


def warn(message: str) -> None:
    """Issue a UserWarning that points at the user's line rather than at fe's."""
    warnings.warn(message, stacklevel=user_frame()[1])
