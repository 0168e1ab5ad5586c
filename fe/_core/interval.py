"""A logged value with its bounds."""

from typing import NamedTuple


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


ValWithError.__module__ = "fe.summary"
