"""The history of a run."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fe.backend._dispatch import framework_name, to_number


class ValWithError(NamedTuple):
    """A value with its lower and upper bound."""

    y_min: float
    y: float
    y_max: float

    def as_tuple(self) -> tuple[float, float, float]:
        """The lower bound, the value and the upper bound."""
        return self.y_min, self.y, self.y_max

    def __str__(self) -> str:
        return f"({self.y_min}, {self.y}, {self.y_max})"


class Summary:
    """What a run logged.

    Args:
        name: The experiment's name.
        system_config: Anything that describes the run, kept as it is.

    Attributes:
        history: Plain Python or NumPy values, as `history[mode][key][global_step]`.
    """

    def __init__(self, name: str | None, system_config: Any = None) -> None:
        self.name = name
        self.system_config = system_config
        self.history: dict[str, dict[str, dict[int, Any]]] = defaultdict(functools.partial(defaultdict, dict))

    def merge(self, other: "Summary") -> None:
        """Add the history of `other` to this one. Where both have a step, that of `other` wins."""
        for mode, keys in other.history.items():
            for key, steps in keys.items():
                self.history[mode][key].update(steps)

    def __repr__(self) -> str:
        return f"Summary({self.name!r}, { ({mode: sorted(keys) for mode, keys in self.history.items()}) })"


def plain(value: Any) -> Any:
    """A logged value with no tensor in it, and nothing that a later step could overwrite."""
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) or (hasattr(value, "shape") and framework_name(value)):
        return np.array(to_number(value))[()]
    return value
