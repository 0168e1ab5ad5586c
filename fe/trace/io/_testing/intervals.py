"""A result's confidence interval, or why it has none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FLAT = "Every resample gives the same value, so the interval understates the uncertainty, and no verdict rests on it."
_LEAST_DEFINED = 0.9
"""The share of the resamples in which a result must be a number, for it to get an interval."""


class Interval(NamedTuple):
    """The lower and the upper bound, whether they are "exact", from the "bootstrap" or a metric's "own", and a note."""

    bounds: list[Any] | None = None
    method: str | None = None
    note: str | None = None


def absent(reason: str) -> Interval:
    return Interval(note=f"There is no interval, since {reason}.")


def of_resamples(value: Any, draws: Sequence[Any], confidence: float) -> Interval:
    """The percentiles of the resamples in which `value` is defined. Of an array, that is the entries that it has."""
    known = ~np.isnan(value)
    alike = (np.asarray(draw, float) for draw in draws if np.shape(draw) == np.shape(value))
    usable = np.array([np.where(known, draw, 0) for draw in alike if np.isfinite(draw[known]).all()])
    undefined = f"it is undefined in {len(draws) - len(usable)} of {len(draws)} resamples"
    if len(usable) < _LEAST_DEFINED * len(draws):
        return absent(undefined)
    tail = (100 - confidence) / 2
    low, high = np.where(known, np.percentile(usable, [tail, 100 - tail], axis=0), np.nan)
    slack = 1e-6 * np.abs(value) + 1e-12
    if np.any((value < low - slack) | (value > high + slack)):
        return absent("repeating samples biases this metric")
    if np.array_equal(low, high, equal_nan=True):
        return Interval([low, high], "bootstrap", FLAT)
    partial = len(usable) < len(draws)
    return Interval([low, high], "bootstrap", f"{undefined.capitalize()}, which are left out." if partial else None)
