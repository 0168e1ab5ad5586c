"""Check layers' arguments, and work out what follows from them, in one way for both frameworks."""

import math
from typing import Any

import numpy as np

from fe._core.errors import check_count


def parse_margins(argument: str, margins: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """((top, bottom), (left, right)), from that, from (height, width) or from one number."""

    def two(value: Any) -> list[Any]:
        items = list(value) if isinstance(value, list | tuple) else [value, value]
        if len(items) != 2:
            raise ValueError(
                f"{argument} takes a number, (height, width) or ((top, bottom), (left, right)), but got {margins!r}."
            )
        return items

    top, bottom, left, right = (check_count(argument, side, 0) for axis in two(margins) for side in two(axis))
    return (top, bottom), (left, right)


def head_widths(code_length: int, heads: int) -> list[int]:
    """How many places of a code each of a HadamardCode's inputs predicts."""
    if not 1 <= heads <= code_length:
        raise ValueError(f"HadamardCode takes from 1 to code_length ({code_length}) inputs, but got {heads}.")
    return [len(part) for part in np.array_split(range(code_length), heads)]


def distance_offset(codes: np.ndarray, max_prob: float, power: float) -> float:
    """The offset at which weights of `(distance + offset) ** -power` give a perfect code a share of `max_prob`."""
    from scipy.optimize import brentq

    if not 1 / len(codes) < max_prob < 1:
        raise ValueError(f"max_prob must lie above 1 / n_classes ({1 / len(codes):.3g}) and below 1, not {max_prob}.")
    if not 0 < power < math.inf:
        raise ValueError(f"power must be above 0, but got {power}.")
    log_distances = np.log((codes.shape[1] - codes @ codes.T)[~np.eye(len(codes), dtype=bool)], dtype=np.float64)

    def excess(log_offset: float) -> float:
        rivals = np.exp(-power * np.logaddexp(0, log_distances - log_offset)).reshape(len(codes), -1).sum(1)
        return 1 / (1 + rivals.min()) - max_prob

    if excess(-80) < 0:  # A smaller offset would be 0 in float32.
        raise ValueError(f"power={power} is too low to reach max_prob={max_prob}. Raise power, or lower max_prob.")
    return math.exp(brentq(excess, -80, 80))
