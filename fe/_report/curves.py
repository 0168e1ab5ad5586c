"""Draw the curves of a record: a small plot for each key, with a line for each mode or run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fe._report.document import Figure
from fe._report.svg import COLORS, GREY, RULE, WIDTH, Drawing, wrap

Points = list[tuple[float, float]]

_ACROSS, _HEIGHT, _POINTS = 2, 120, 600


def draw_curves(histories: Sequence[tuple[str, Mapping[str, Sequence[Any]]]], caption: str = "") -> Figure | None:
    """Plots of named histories, each of which has pairs of a step and a value by key. None if no key has a curve."""
    plots: dict[str, list[tuple[str, str, Points]]] = {}
    for number, (name, keys) in enumerate(histories):
        for key, pairs in keys.items():
            values = [(step, value.get("value") if isinstance(value, dict) else value) for step, value in pairs]
            points = [(step, value) for step, value in values if isinstance(value, int | float) and abs(value) < 1e300]
            if points and key != "epoch":
                plots.setdefault(key, []).append((name, COLORS[number % len(COLORS)], points))
    shown = [(key, lines) for key, lines in plots.items() if any(len(points) > 1 for *_, points in lines)]
    drawing, cuts = Drawing(), [0.0]
    for start in range(0, len(shown), _ACROSS):
        row = enumerate(shown[start : start + _ACROSS])
        cuts.append(max(_plot(drawing, place * WIDTH / _ACROSS, cuts[-1], *plot) for place, plot in row))
    return drawing.figure(cuts[-1], cuts, caption) if shown else None


def _plot(drawing: Drawing, x: float, y: float, key: str, lines: list[tuple[str, str, Points]]) -> float:
    """Draw one plot with its corner at `x` and `y`, and return where it ends."""
    left, width = x + 62, WIDTH / _ACROSS - 88
    y += 4
    for text in wrap(key, width, 10.5):
        drawing.text(left, y := y + 13, text, 10.5, font_weight="bold")
    steps, values = (_ticks([point[axis] for *_, points in lines for point in points], not axis) for axis in (0, 1))
    top, bottom = y + 10, y + 10 + _HEIGHT

    def place(step: float, value: float) -> tuple[float, float]:
        across, up = (step - steps[0]) / (steps[-1] - steps[0]), (value - values[0]) / (values[-1] - values[0])
        return left + width * across, bottom - (bottom - top) * up

    for value in values:
        height = place(steps[0], value)[1]
        drawing.line([(left, height), (left + width, height)], RULE, layer=1)
        drawing.text(left - 5, height + 3, f"{value:.4g}" if abs(value) >= 1e4 else f"{value:.5g}", 8.5, GREY, "end")
    for step in steps:
        text = f"{step / 1e6:g}M" if steps[-1] >= 1e6 else f"{step / 1e3:g}k" if steps[-1] >= 1e4 else f"{step:g}"
        drawing.text(place(step, values[0])[0], bottom + 12, text, 8.5, GREY, "middle")
    y, at = bottom + 26, left
    for name, color, points in lines:
        placed = [place(*point) for point in _thinned(points)]
        drawing.line(placed, color, stroke_width=1.3, stroke_linejoin="round")
        if len(placed) <= 30:
            for point in placed:
                drawing.dot(*point, color)
        for text in wrap(name, width - 20, 8.5):
            length = 24 + 5.2 * len(text) * (1 if text.isascii() else 2)
            y, at = (y + 11, left) if at > left and at + length > left + width else (y, at)
            drawing.line([(at, y - 3), (at + 10, y - 3)], color, stroke_width=2)
            drawing.text(at + 14, y, text, 8.5, GREY)
            at += length
    return y + 10


def _ticks(values: list[float], whole: bool) -> list[float]:
    """Round numbers that span `values`."""
    low, high = min(values), max(values)
    if high - low <= max(abs(high) * 1e-3, 1e-300):
        margin = abs(high) * (1e-3 if high > low else 0.1) if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    size = max(next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5), whole)
    return [size * number for number in range(math.floor(low / size), math.ceil(high / size) + 1)]


def _thinned(points: Points) -> Points:
    """A curve with few enough points to draw, which keeps every spike."""
    if len(points) <= _POINTS:
        return points
    size = math.ceil(2 * len(points) / _POINTS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return sorted({points[0], points[-1], *(pick(some, key=lambda p: p[1]) for some in groups for pick in (min, max))})
