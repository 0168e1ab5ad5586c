"""Narrow in on the best value of one parameter."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from fe._core.errors import check_count
from fe.search.search import Search

_SHORT_PART = (3 - math.sqrt(5)) / 2


class GoldenSection(Search):
    """Finds the best `x` for a result that has one peak, or one valley. Each trial cuts the range to 62%.

    Args:
        eval_fn: As for `Search`. The parameter is called `x`.
        x_min: The lowest value.
        x_max: The highest value.
        max_iter: The most trials after the first two.
        best_mode: "min" or "max".
        optimize_field: The result to optimize. None means the only one.
        integer: Whether `x` is a whole number. Then both ends can be tried, and the search stops once it has the best.
        name: The name of the search, and of its file.
    """

    def __init__(
        self,
        eval_fn: Callable[..., Any],
        x_min: float,
        x_max: float,
        max_iter: int,
        best_mode: str,
        optimize_field: str | None = None,
        integer: bool = True,
        name: str = "golden_section_search",
    ) -> None:
        super().__init__(eval_fn, name)
        if not (all(isinstance(x, numbers.Real) and math.isfinite(x) for x in (x_min, x_max)) and x_min < x_max):
            raise ValueError(f"x_min must be a finite number below x_max, but they are {x_min!r} and {x_max!r}.")
        if integer and math.floor(x_max) <= math.ceil(x_min):
            raise ValueError(f"There are not two whole numbers from {x_min} to {x_max}. Pass integer=False.")
        self.x_min, self.x_max, self.integer = x_min, x_max, integer
        self.max_iter = check_count("max_iter", max_iter, minimum=0)
        self._aim(best_mode, optimize_field)
        self._check_names(["x"])

    def _fit(self) -> None:
        # The best value lies strictly between `low` and `high`.
        low, high = (
            (math.ceil(self.x_min) - 1, math.floor(self.x_max) + 1) if self.integer else (self.x_min, self.x_max)
        )
        best = self._towards(low, high)
        best_cost = self._cost(best)
        for _ in range(self.max_iter + 1):
            x = self._towards(best, high if high - best >= best - low else low)
            if not low < x < high or x == best:
                break
            if (cost := self._cost(x)) < best_cost:
                best, best_cost, x = x, cost, best
            low, high = (x, high) if x < best else (low, x)
        self._say_best()

    def _towards(self, start: float, end: float) -> float:
        step = (end - start) * _SHORT_PART
        return start + round(step) if self.integer else float(start + step)

    def _cost(self, x: float) -> float:
        score = self._score(self.evaluate(x=x))
        return math.inf if math.isnan(score) else -score if self.best_mode == "max" else score
