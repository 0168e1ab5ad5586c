"""Draw on matplotlib axes."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import did_you_mean
from fe._display._values import Marked, to_unit

LITERAL = {"parse_math": False, "usetex": False}
"""Keeps a dollar sign or a backslash in a user's text from being read as markup."""

_OPACITY = 0.5


def find_color_map(name: Any) -> Any:
    """The matplotlib colour map with this name, in any case."""
    import matplotlib

    known = {option.lower(): option for option in matplotlib.colormaps}
    if str(name).lower() not in known:
        raise ValueError(f"color_map takes matplotlib's names, but got {name!r}.{did_you_mean(name, known.values())}")
    return matplotlib.colormaps[known[name.lower()]]


def wrapped(text: str, width: int, lines: int) -> str:
    """`text` in at most `lines` lines of `width` characters."""
    found = [part for line in text.splitlines() for part in textwrap.wrap(line, max(width, 1)) or [""]]
    return "\n".join(found[:lines]) + "…" * (len(found) > lines)


def draw_text(axes: Any, text: str, pixels: float) -> None:
    """Text in the middle of a cell that is `pixels` wide, as large as fits."""
    width = min(max(14, math.isqrt(3 * len(text))), 44)
    size = 0.72 * pixels / width / 0.68  # A pixel is 0.72 points, and a wide letter about 0.68 of the font's size.
    text = wrapped(text, width, width // 2)
    axes.text(0.5, 0.5, text, ha="center", va="center", size=min(size, 16), transform=axes.transAxes, **LITERAL)


def draw_image(axes: Any, image: np.ndarray, color_map: Any) -> None:
    unit = to_unit(image)
    _layer(axes, color_map(unit[..., 0]) if image.shape[-1] == 1 else unit, image.shape)


def draw_masks(
    axes: Any, masks: Sequence[Marked], size: tuple[int, ...], threshold: float | None, color_map: Any
) -> None:
    """Masks over an image of `size`. One mask of fractions is a heat map, and one of integers has a colour for each."""
    for index, (mask, label) in enumerate(masks):
        if threshold is not None:
            mask = mask >= threshold
        whole = bool(np.all(mask == np.round(mask.astype(float))))
        color = _color(index)
        layer = np.empty((*mask.shape, 4))
        layer[..., 3] = _OPACITY * (mask > 0 if whole else to_unit(mask))
        if len(masks) > 1 or (whole and mask.max() <= 1):
            layer[..., :3] = color
        elif whole:
            layer[..., :3] = _color(np.clip(mask, 1, 2**31).astype(np.int64) - 1)
        else:
            layer = color_map(to_unit(mask), alpha=_OPACITY)
        _layer(axes, layer, size)
        if label:
            _tag(axes, label, color, (0, 0), (2, 2 + 12 * index), "axes fraction")


def draw_heat(axes: Any, heat: np.ndarray, size: tuple[int, ...], color_map: Any) -> None:
    """Values from 0 to 1, smoothly stretched over an image of `size`."""
    axes.imshow(heat, color_map, vmin=0, vmax=1, alpha=_OPACITY, extent=_extent(size), interpolation="bilinear")


def draw_boxes(axes: Any, boxes: Sequence[Marked]) -> None:
    """Boxes with one label share a colour. Those without an area are padding."""
    from matplotlib.patches import Rectangle

    for (values, label), color in zip(boxes, _colors(boxes), strict=True):
        x, y, width, height = values
        if np.isfinite(values).all() and width > 0 and height > 0:
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), width, height, fill=False, edgecolor=color, linewidth=1.5))
            if label:
                _tag(axes, label, color, (max(x, 0) - 0.5, max(y, 0) - 0.5), (2, -9))


def draw_points(axes: Any, points: Sequence[Marked]) -> None:
    colors = _colors(points)
    axes.scatter(*np.transpose([point.values for point in points]), s=24, color=colors, edgecolors="white")
    for (values, label), color in zip(points, colors, strict=True):
        if label and np.isfinite(values).all():
            _tag(axes, label, color, tuple(values), (5, 3))


def frame(axes: Any, size: tuple[int, ...]) -> None:
    """Show just the image of `size`, whatever was drawn beyond it."""
    left, right, bottom, top = _extent(size)
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")


def _extent(size: tuple[int, ...]) -> tuple[float, float, float, float]:
    return -0.5, size[1] - 0.5, size[0] - 0.5, -0.5


def _layer(axes: Any, colors: np.ndarray, size: tuple[int, ...]) -> None:
    sharp = max(colors.shape) <= 256  # Larger ones are shrunk, which needs smoothing.
    axes.imshow(colors, extent=_extent(size), interpolation="nearest" if sharp else "antialiased")


def _color(index: Any) -> np.ndarray:
    return np.array(find_color_map("tab10").colors)[index % 10]


def _colors(marks: Sequence[Marked]) -> np.ndarray:
    """A colour for each mark. That of a class index is the same in every picture."""
    names = sorted({mark.label for mark in marks})
    indices = [int(label[-9:]) if label.isdecimal() else names.index(label) for _, label in marks]
    return _color(np.array(indices, int))


def _tag(axes: Any, text: str, color: Any, at: Any, offset: tuple[int, int], coordinates: str = "data") -> None:
    box = {"facecolor": color, "edgecolor": "none", "pad": 1}
    axes.annotate(text, at, offset, coordinates, "offset points", color="white", size=8, bbox=box, **LITERAL)
