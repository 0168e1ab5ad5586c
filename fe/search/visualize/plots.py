"""Three views of a search, for one parameter, for two, and for any number."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fe._core.files import PathLike
from fe._core.keys import Keys, parse_keys, to_list
from fe.search.search import Search
from fe.search.visualize._columns import Column, Columns
from fe.summary._figures import add_legend, colors, draw_cells, label, literal, panels, present, tidy

_BEST = "crimson"


def plot_cartesian(
    search: Search | PathLike, title: str | None = None, ignore_keys: Keys = None, groups: Iterable[Keys] | None = None
) -> Any:
    """Draw each result against the one parameter that varies, and return the matplotlib Figure.

    Args:
        search: The search, its file, or a folder that holds only that JSON file.
        title: By default the search's name.
        ignore_keys: Parameters and results to leave out.
        groups: Lists of results that share a panel. Each other result has its own.
    """
    table = Columns(search, ignore_keys)
    (x,) = _parameters(table, 1, "A Cartesian plot")
    listed = [parse_keys(group, "groups") for group in to_list(groups)]
    shared = [[table.find(name, "groups", table.results) for name in group] for group in listed if group]
    shared += [[column] for column in table.results if not any(column in group for group in shared)]
    figure, axes = panels(len(shared), title or table.name)
    palette, best = dict(zip(table.results, colors(len(table.results)), strict=True)), table.best()
    rows = np.array([row for row in np.argsort(x.values, kind="stable") if not table.pruned[row]], int)
    joined = x.numeric and len(x.levels) == len(x.values)
    legend: dict[str, Any] = {}
    for panel, group in zip(axes, shared, strict=True):
        for y in group:
            (line,) = panel.plot(x.values[rows], y.values[rows], "o-" if joined else "o", color=palette[y])
            legend |= {y.name: line} if len(group) > 1 else {}
            if table.pruned.any():
                (legend["(pruned)"],) = panel.plot(x.values[table.pruned], y.values[table.pruned], "x", color="gray")
            if best is not None and y is table.target:
                (legend["(best)"],) = panel.plot(x.values[best], y.values[best], "o", ms=13, mfc="none", color=_BEST)
        if x.logarithmic:
            panel.set_xscale("log")
        elif not x.numeric:
            _mark_levels(panel.xaxis, x)
        panel.set_xlabel(label(x.name), **literal())
        panel.set_title(label(", ".join(y.name for y in group)), fontsize=11, **literal())
        tidy(panel)
    if legend:
        add_legend(figure, legend)
    return figure


def plot_heatmap(search: Search | PathLike, title: str | None = None, ignore_keys: Keys = None) -> Any:
    """Draw each result over the two parameters that vary, and return the matplotlib Figure.

    A cell holds the mean of its finished trials, and is blank if it has none. Arguments are as for `plot_cartesian`.
    """
    from matplotlib.patches import Rectangle

    table = Columns(search, ignore_keys)
    x, y = _parameters(table, 2, "A heatmap")
    figure, axes = panels(len(table.results), title or table.name, (5.4, 4.2))
    for panel, result in zip(axes, table.results, strict=True):
        total, count = np.zeros((2, len(y.levels), len(x.levels)))
        rows = np.isfinite(result.values) & ~table.pruned
        np.add.at(total, (y.index[rows], x.index[rows]), result.values[rows])
        np.add.at(count, (y.index[rows], x.index[rows]), 1)
        draw_cells(panel, np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0))
        panel.invert_yaxis()
        for axis, column in ((panel.xaxis, x), (panel.yaxis, y)):
            _mark_levels(axis, column)
            axis.set_label_text(label(column.name), **literal())
        panel.set_title(label(result.name + " (mean)" * int(count.max() > 1)), fontsize=11, **literal())
        if (best := table.best()) is not None:
            corner = (x.index[best] - 0.5, y.index[best] - 0.5)
            panel.add_patch(Rectangle(corner, 1, 1, fill=False, color=_BEST, linewidth=2.5, clip_on=False, zorder=3))
    return figure


def plot_parallel_coordinates(
    search: Search | PathLike, color_by: str | None = None, title: str | None = None, ignore_keys: Keys = None
) -> Any:
    """Draw each trial as a line across an axis for each parameter and result, and return the matplotlib Figure.

    `color_by` is the result or parameter that colours the lines: by default the one that is optimized. The best trial's
    line is thick, and those of pruned ones are dotted. Other arguments are as for `plot_cartesian`.
    """
    from matplotlib import colormaps, patheffects
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    table = Columns(search, ignore_keys)
    columns, best = [*table.params, *table.results], table.best()
    shading = table.target if color_by is None else table.find(color_by, "color_by", columns)
    figure, (panel,) = panels(1, title or table.name, (1.7 * len(columns) + 1.5, 4.8))
    shades = colormaps["viridis"].with_extremes(bad="gray")
    heights = np.array([column.heights(column.values) for column in columns]).T
    for row, color in enumerate(shades(np.ma.masked_invalid(shading.heights(shading.values)))):
        width, layer, alpha = (4, 2.5, 1.0) if row == best else (1.3, 2, 0.75)
        style = ":" if table.pruned[row] else "-"
        panel.plot(heights[row], style, color=color, linewidth=width, zorder=layer, alpha=alpha, marker=".")
    halo = [patheffects.withStroke(linewidth=3, foreground="white")]
    for place, column in enumerate(columns):
        panel.vlines(place, 0, 1, color="black", linewidth=1)
        for value, text in column.ticks():
            height = column.heights(np.array(float(value)))
            panel.text(place - 0.04, height, label(text, 20), ha="right", va="center", size=8, **literal())
            panel.texts[-1].set_path_effects(halo)
    panel.set_xticks(range(len(columns)), [label(column.name, 18) for column in columns], **literal())
    panel.set(xlim=(-0.75, len(columns) - 0.8), ylim=(-0.05, 1.05), yticks=[], frame_on=False)
    panel.tick_params(length=0)
    bar = figure.colorbar(ScalarMappable(Normalize(0, 1), shades), ax=panel)
    values, texts = zip(*shading.ticks(), strict=True)
    bar.set_ticks(shading.heights(np.array(values, float)), labels=[label(text, 20) for text in texts], **literal())
    bar.set_label(label(shading.name), **literal())
    return figure


def visualize_cartesian(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Keys = None,
    groups: Iterable[Keys] | None = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Show the figure of `plot_cartesian`, or save it to `save_path`, which `verbose` prints."""
    present(plot_cartesian(search, title, ignore_keys, groups), "Search", save_path, verbose)


def visualize_heatmap(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Keys = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Show the figure of `plot_heatmap`, or save it to `save_path`, which `verbose` prints."""
    present(plot_heatmap(search, title, ignore_keys), "Search", save_path, verbose)


def visualize_parallel_coordinates(
    search: Search | PathLike,
    color_by: str | None = None,
    title: str | None = None,
    ignore_keys: Keys = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
) -> None:
    """Show the figure of `plot_parallel_coordinates`, or save it to `save_path`, which `verbose` prints."""
    present(plot_parallel_coordinates(search, color_by, title, ignore_keys), "Search", save_path, verbose)


def visualize_search(
    search: Search | PathLike,
    title: str | None = None,
    ignore_keys: Keys = None,
    save_path: PathLike | None = None,
    verbose: bool = True,
    **kwargs: Any,
) -> None:
    """Show or save the plot that suits the search.

    That is a Cartesian plot for one parameter, a heatmap for a grid of two, and otherwise parallel coordinates.
    `groups=...` asks for the first, and `color_by=...` for the last. Other arguments are as for those.
    """
    if len(kwargs) > 1 or set(kwargs) - {"groups", "color_by"}:
        raise TypeError(f"visualize_search also takes either groups or color_by, but got {', '.join(kwargs)}.")
    kwargs = {name: value for name, value in kwargs.items() if value is not None}
    params = Columns(search, ignore_keys).params
    is_grid = len(params) == 2 and math.prod(len(column.levels) for column in params) <= 2 * len(params[0].values)
    plot: Any = plot_heatmap if is_grid and not kwargs else plot_parallel_coordinates
    if "groups" in kwargs or (len(params) == 1 and not kwargs):
        plot = plot_cartesian
    present(plot(search, title=title, ignore_keys=ignore_keys, **kwargs), "Search", save_path, verbose)


def _parameters(table: Columns, count: int, plot: str) -> Sequence[Column]:
    if len(table.params) != count:
        fix = "Leave some out with ignore_keys, or draw" if len(table.params) > count else "Draw"
        raise ValueError(
            f"{plot} needs {count} parameter{'s' * (count > 1)} to vary, but {table.name!r} has "
            f"{[column.name for column in table.params]}. {fix} parallel coordinates."
        )
    return table.params


def _mark_levels(axis: Any, column: Column) -> None:
    places = range(0, len(column.levels), math.ceil(len(column.levels) / 16))
    texts = [label(column.levels[place], 22) for place in places]
    crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts)) > 36
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(places, texts, **slant, **literal())
