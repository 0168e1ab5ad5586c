"""Check layers' arguments, and work out what follows from them, in one way for both frameworks."""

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
