"""The histories of a few Summaries, as curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._display._draw import LITERAL, wrapped
from fe._display._values import read_text
from fe._display.display import Display
from fe.summary import Summary, ValWithError

_ACROSS = 3
_LEGEND_ROWS = 16
_DASHES = ("-", "--", ":", "-.")


class CurveDisplay(Display):
    """A plot for each mode and key that holds numbers, with a curve for each Summary."""

    def __init__(self, summaries: Sequence[Summary], title: str) -> None:
        self.title = title
        self._names = [wrapped(read_text(summary.name), 24, 1) for summary in summaries]
        self._plots: dict[str, dict[int, np.ndarray]] = {}
        for index, summary in enumerate(summaries):
            for mode, keys in summary.history.items():
                for key, steps in keys.items():
                    points = [(step, *band) for step in sorted(steps) if (band := _band(steps[step]))]
                    if points:
                        self._plots.setdefault(read_text(f"{key} ({mode})"), {})[index] = np.array(points, float)
        if not self._plots:
            raise DataError(f"The Summaries in {title!r} hold no numbers to plot.")

    def prepare(self) -> Any:
        from matplotlib.figure import Figure

        across, down = min(len(self._plots), _ACROSS), math.ceil(len(self._plots) / _ACROSS)
        legend_columns = math.ceil(len(self._names) / _LEGEND_ROWS)
        figure = Figure(figsize=(5 * across + 1.6 * legend_columns, 4 * down), dpi=100, layout="constrained")
        lines = {}
        for place, (title, curves) in enumerate(self._plots.items()):
            axes = figure.add_subplot(down, across, place + 1, xlabel="step")
            axes.set_title(title, **LITERAL)
            for index, points in curves.items():
                steps, low, middle, high = points.T
                color = f"C{index % 10}"
                (lines[index],) = axes.plot(steps, middle, _DASHES[index // 10 % 4], color=color, marker=".")
                if len(steps) > 1:
                    axes.fill_between(steps, low, high, color=color, alpha=0.12, linewidth=0)
                else:
                    axes.vlines(steps, low, high, color=color, alpha=0.4)
        shown = sorted(lines)
        legend = figure.legend([lines[i] for i in shown], ["x"] * len(shown), loc="outside right", ncols=legend_columns)
        for text, index in zip(legend.get_texts(), shown, strict=True):  # A legend skips names that start with "_".
            text.set(text=self._names[index], **LITERAL)
        return figure


def _band(value: Any) -> tuple[Any, Any, Any] | None:
    if isinstance(value, ValWithError):
        return value.as_tuple()
    return (value, value, value) if isinstance(value, int | float | np.number | np.bool_) else None
