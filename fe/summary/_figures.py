"""What the plots of runs and of searches share: panels, legends, and text that is drawn as it is."""

import functools
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from fe._core.files import Location, PathLike
from fe._display._output import save, view
from fe._report.document import printable

_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS")


@functools.cache
def literal() -> dict[str, Any]:
    """The text properties under which `$a_b$` is not mathematics, with a font for CJK if one is installed."""
    from matplotlib.font_manager import fontManager

    installed = set(fontManager.get_font_names())
    families = ["sans-serif", *(name for name in _WIDE_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def label(text: Any, width: int = 44) -> str:
    """`text` on at most three lines of `width` letters."""
    return textwrap.fill(printable(str(text)), width, max_lines=3, placeholder="...")


def panels(count: int, title: str | None = None, size: tuple[float, float] = (4.6, 3.3)) -> tuple[Any, list[Any]]:
    """A figure, which pyplot does not know of, and its `count` axes."""
    from matplotlib.figure import Figure

    columns = count if count < 4 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    figure = Figure((max(size[0] * columns, 6), max(size[1] * rows, 4)), dpi=110, layout="constrained")
    if title:
        figure.suptitle(label(title, int(figure.get_figwidth() * 9)), fontweight="bold", **literal())
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def tidy(axes: Any) -> None:
    """Give a panel of curves a light grid and no box."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def colors(count: int) -> list[Any]:
    """`count` different colours."""
    from matplotlib import colormaps

    return list(colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count)))


def add_legend(figure: Any, entries: Mapping[str, Any]) -> None:
    """Put a legend of names and their artists under the panels, and make the figure taller for it."""
    names = [label(name) for name in entries]
    longest = max(len(line) for name in names for line in name.split("\n"))
    columns = min(len(names), max(int(figure.get_figwidth() / (0.085 * longest + 0.7)), 1))
    # The names are set afterwards, since some versions of matplotlib drop those that start with an underscore.
    legend = figure.legend(entries.values(), "x" * len(names), loc="outside lower center", ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **literal())
    figure.set_figheight(figure.get_figheight() + 0.22 * sum(name.count("\n") + 1 for name in names) / columns)


def draw_cells(axes: Any, values: np.ndarray) -> None:
    """Draw a matrix as coloured cells, which hold their numbers if there is room."""
    image = axes.imshow(np.ma.masked_invalid(values), cmap="viridis", aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image, ax=axes)
    if max(values.shape) <= 12:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                text = f"{value:.0f}" if value == round(value) and abs(value) < 1e6 else f"{value:.3g}"
                color, size = "black" if image.norm(value) > 0.55 else "white", min(54 / values.shape[1], 9)
                axes.text(column, row, text, ha="center", va="center", color=color, fontsize=size)


def present(figure: Any, name: str, save_path: PathLike | Location | None, verbose: bool) -> None:
    """Save the figure, or without a path show it."""
    if save_path is None:
        view(figure, name)
        return
    path = save(figure, save_path)
    if verbose:
        print(f"Saved the plot to {path}")


def need_screen(option: str) -> None:
    """For a command that was given no file to write: refuse if there is no window to draw in either."""
    from matplotlib import pyplot

    window = pyplot.figure()
    pyplot.close(window)
    if window.canvas.required_interactive_framework is None and "module://" not in pyplot.get_backend():
        raise ValueError(f"There is no screen to show the plot on. Save it instead: {option} plot.png")
