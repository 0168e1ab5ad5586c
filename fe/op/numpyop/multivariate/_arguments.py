"""Checks of the arguments that several geometric ops take."""

import math
import numbers
from typing import Any

import cv2
import numpy as np

from fe._core.errors import check_choice, warn
from fe.op.numpyop.multivariate._geometry import Border, Sampling

Range = float | tuple[float, float]
Fill = float | tuple[float, ...] | list[float] | None

_INTERPOLATIONS = {
    "nearest_neighbor": cv2.INTER_NEAREST,
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
    "lanczos": cv2.INTER_LANCZOS4,
    "bilinear_exact": cv2.INTER_LINEAR_EXACT,
    "nearest_exact": cv2.INTER_NEAREST_EXACT,
}
_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "replicate": cv2.BORDER_REPLICATE,
    "symmetric": cv2.BORDER_REFLECT,
    "wrap": cv2.BORDER_WRAP,
    "reflect": cv2.BORDER_REFLECT_101,
}


def _flag(name: str, value: Any, flags: dict[str, int]) -> int:
    check_choice(name, value, [*flags, *dict.fromkeys(flags.values())])
    return flags[value] if isinstance(value, str) else int(value)


def parse_interpolation(value: int | str, name: str = "interpolation") -> int:
    """The OpenCV flag for an interpolation that is given by flag or by name."""
    return _flag(name, value, _INTERPOLATIONS)


def parse_fill(name: str, value: Any) -> np.ndarray:
    """A number, or one per channel, as an array. None is 0."""
    fill = np.asarray(0 if value is None else value)
    if fill.dtype.kind not in "biuf" or fill.ndim > 1 or not fill.size:
        raise TypeError(f"{name} must be a number, or one number for each channel, but got {value!r}.")
    return fill


def parse_border(**arguments: Any) -> Border:
    """A border from three arguments, under the op's own names: the mode, the image's fill and the masks' fill."""
    (mode_name, mode), *values = arguments.items()
    flag = _flag(mode_name, mode, _BORDERS)
    fills = {name: parse_fill(name, value) for name, value in values}
    for name, fill in fills.items():
        if fill.any() and flag != cv2.BORDER_CONSTANT:
            warn(f"{name} has no effect with {mode_name}={mode!r}. Pass {mode_name}='constant' to fill with it.")
    return Border(flag, *fills.values())


def parse_sampling(interpolation: int | str, border_mode: int | str, value: Fill, mask_value: Fill) -> Sampling:
    """The four arguments that most warps take."""
    border = parse_border(border_mode=border_mode, value=value, mask_value=mask_value)
    return Sampling(border, parse_interpolation(interpolation))


def is_number(value: Any) -> bool:
    """Whether `value` is a finite real number."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def parse_pair(name: str, value: Any) -> tuple[Any, Any]:
    """Two numbers. One number stands for both."""
    pair = tuple(value) if isinstance(value, tuple | list | np.ndarray) else (value, value)
    if len(pair) != 2 or not all(map(is_number, pair)):
        raise TypeError(f"{name} must be a number or a pair of numbers, but got {value!r}.")
    return pair[0], pair[1]


def parse_range(name: str, value: Any, above: float = -math.inf, signed: bool = False) -> tuple[float, float]:
    """The ends of a range that lies above `above`. One number n stands for (n, n), or for (-n, n) if `signed`."""
    low, high = sorted((-value, value) if signed and is_number(value) else parse_pair(name, value))
    if low <= above:
        raise ValueError(f"{name} must stay above {above}, but {value!r} reaches {low}.")
    return low, high
