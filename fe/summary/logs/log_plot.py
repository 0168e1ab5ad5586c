"""Plot and compare the histories of runs."""

import math
import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import did_you_mean, warn
from fe._core.files import Location, PathLike
from fe._core.keys import Keys, base_key, parse_keys
from fe.summary._figures import add_legend, colors, draw_cells, label, literal, panels, present, tidy
from fe.summary.summary import Summary, ValWithError, check_summaries, plain

_MODE_STYLES: dict[str, dict[str, Any]] = {
    "train": {"linestyle": "-", "linewidth": 1.3},
    "eval": {"linestyle": "--", "linewidth": 1.3, "marker": "o", "markersize": 4},
    "test": {"linestyle": "none", "marker": "D", "markersize": 7, "markeredgecolor": "white", "zorder": 3},
}
_OTHER_STYLE: dict[str, Any] = {"linestyle": ":", "marker": "."}


class _Series(NamedTuple):
    """The values of one key in one mode of one run. Series of the same `group` share a colour."""

    group: str
    mode: str
    values: Mapping[int, tuple[float, ...]]


def plot_logs(
    experiments: Summary | Iterable[Summary],
    smooth_factor: float = 0,
    ignore_metrics: Keys = None,
    pretty_names: bool = False,
    include_metrics: Keys = None,
) -> Any:
    """Draw each key of one or more runs in a panel of its own, and return the matplotlib Figure.

    Numbers are drawn against the step, with a band for a ValWithError and a cross at the top for NaN or infinity.
    Of text, vectors and matrices, the latest value is shown.

    Args:
        experiments: The runs.
        smooth_factor: The standard deviation, in logged points, of a Gaussian that smooths each curve. The values
            themselves stay faintly visible.
        ignore_metrics: Keys to leave out. "ce" stands for each "ce|ds_id" too.
        pretty_names: Whether to write "epoch_time" and "epochTime" as "Epoch Time".
        include_metrics: The only keys to draw. By default all, except "epoch".
    """
    summaries = check_summaries(experiments, "experiments")
    if not (isinstance(smooth_factor, numbers.Real) and 0 <= float(smooth_factor) < math.inf):
        raise ValueError(f"smooth_factor must be a number, 0 or more, but got {smooth_factor!r}.")
    keys = _chosen_keys(summaries, include_metrics, ignore_metrics)
    curves, arrays, texts = _sort_into_panels(summaries, keys, pretty_names)
    if not (count := len(curves) + len(arrays) + len(texts)):
        raise ValueError("There is nothing to plot: no key that is left holds numbers or text.")
    figure, axes = panels(count, summaries[0].name if len(summaries) == 1 else None)
    for panel, title in zip(axes, [*curves, *arrays, *texts], strict=True):
        panel.set_title(label(title), fontsize=11, **literal())

    drawn = [series for group in curves.values() for series in group]
    groups = list(dict.fromkeys(series.group for series in drawn))
    palette, free = dict(zip(groups, colors(len(groups)), strict=True)), iter(axes)
    for group, panel in zip(curves.values(), free, strict=False):
        _draw_curves(panel, group, palette, float(smooth_factor))
    for array, panel in zip(arrays.values(), free, strict=False):
        _draw_array(panel, array)
    for lines, panel in zip(texts.values(), free, strict=False):
        panel.set_axis_off()
        panel.text(0.5, 0.95, "\n".join(map(label, lines)), ha="center", va="top", **literal())
    if drawn:
        add_legend(figure, _legend(drawn, palette, len(summaries) > 1))
    return figure


def visualize_logs(
    experiments: Summary | Iterable[Summary],
    save_path: PathLike | Location | None = None,
    smooth_factor: float = 0,
    pretty_names: bool = False,
    ignore_metrics: Keys = None,
    include_metrics: Keys = None,
    verbose: bool = True,
) -> None:
    """Show the figure of `plot_logs`, or save it to `save_path`, in the format that its suffix names.

    With `verbose`, the path is printed. The other arguments are those of `plot_logs`.
    """
    figure = plot_logs(experiments, smooth_factor, ignore_metrics, pretty_names, include_metrics)
    present(figure, "Logs", save_path, verbose)


def _chosen_keys(summaries: Sequence[Summary], include: Keys, ignore: Keys) -> set[str]:
    logged = {key for summary in summaries for keys in summary.history.values() for key in keys if keys[key]}
    names = logged | set(map(base_key, logged))
    included, ignored = set(parse_keys(include, "include_metrics")), set(parse_keys(ignore, "ignore_metrics"))
    for key in sorted(included - names):
        message = f"No run has the key {key!r}. They have {sorted(logged)}.{did_you_mean(key, names)}"
        if not included & names:
            raise ValueError(message)
        warn(message)
    wanted = {key for key in logged if {key, base_key(key)} & included} if included else logged - {"epoch"}
    return {key for key in wanted if not {key, base_key(key)} & ignored}


def _sort_into_panels(
    summaries: Sequence[Summary], keys: set[str], pretty: bool
) -> tuple[dict[str, list[_Series]], dict[str, np.ndarray], dict[str, list[str]]]:
    """The curves, the arrays and the lines of text, by their panel's title."""
    curves, arrays, texts = defaultdict(list), {}, defaultdict(list)
    several, titles = len(summaries) > 1, _titles(keys, pretty)
    for name, summary in zip(_names(summaries), summaries, strict=True):
        for mode, history in summary.history.items():
            for key in sorted(keys & {key for key in history if history[key]}):
                steps = {step: plain(value) for step, value in sorted(history[key].items())}
                points = {step: point for step, value in steps.items() if (point := _point(value))}
                step, latest = steps.popitem()
                source, ds_id = f"{name}, {mode}" if several else mode, key.partition("|")[2]
                if points and several:
                    curves[titles[key]].append(_Series(name, mode, points))
                elif points:  # One run's data sets are compared in one panel.
                    group = f"{mode}, {ds_id}" if ds_id else mode
                    curves[titles[base_key(key)]].append(_Series(group, mode, points))
                elif isinstance(latest, str):
                    texts[titles[key]].append(f"{source}: {latest}")
                elif _is_table(latest):
                    arrays[f"{titles[key]} ({source}, step {step})"] = np.asarray(latest, float)
    return dict(sorted(curves.items(), key=lambda item: item[0].casefold())), arrays, texts


def _names(summaries: Sequence[Summary]) -> list[str]:
    names = [str(summary.name or f"run {number}") for number, summary in enumerate(summaries, 1)]
    return [f"{name} (#{number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _titles(keys: set[str], pretty: bool) -> dict[str, str]:
    titles = {key: _pretty(key) if pretty else key for key in keys | set(map(base_key, keys))}
    uses = Counter(titles.values())
    return {key: title if uses[title] == 1 else key for key, title in titles.items()}


def _pretty(key: str) -> str:
    name, bar, ds_id = key.partition("|")
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_", " ", name).split()
    return " ".join(word.capitalize() if word.islower() else word for word in words) + bar + ds_id


def _point(value: Any) -> tuple[float, ...] | None:
    """The lower bound, the value and the upper bound of anything that is one number."""
    if isinstance(value, ValWithError):
        return tuple(map(float, value))
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return (float(value),) * 3 if isinstance(value, numbers.Real | np.bool_) else None


def _is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, numbers.Real) for item in value)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim <= 2 and value.size > 0


def _draw_curves(axes: Any, group: Sequence[_Series], palette: Mapping[str, Any], sigma: float) -> None:
    for series in group:
        steps, (low, values, high) = np.array(list(series.values)), np.array(list(series.values.values())).T
        color, style = palette[series.group], dict(_MODE_STYLES.get(series.mode, _OTHER_STYLE))
        finite = np.isfinite(values)
        if len(steps) > 40 and series.mode != "test":
            style.pop("marker", None)
        if finite.sum() == 1:
            style.setdefault("marker", "s")
        if sigma and finite.sum() > 2:
            axes.plot(steps, values, color=color, alpha=0.2, linewidth=0.8)
            low, values, high = (_smooth(line, sigma) for line in (low, values, high))
        axes.plot(steps, values, color=color, **style)
        if (banded := low < high).any():
            if banded.sum() == 1 or series.mode == "test":
                axes.vlines(steps, low, high, color=color)
            else:
                axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=0)
        if not finite.all():
            top = axes.get_xaxis_transform()
            axes.plot(steps[~finite], np.full((~finite).sum(), 0.98), "x", color=color, transform=top)
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
    tidy(axes)


def _smooth(values: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian mean of the finite neighbours, so that a NaN stays one gap rather than spreading."""
    from scipy.ndimage import gaussian_filter1d

    finite, radius = np.isfinite(values), min(math.ceil(4 * sigma), len(values))
    total, weight = (
        gaussian_filter1d(line, sigma, mode="constant", radius=radius)
        for line in (np.where(finite, values, 0), finite.astype(float))
    )
    return np.divide(total, weight, out=values.copy(), where=finite)


def _draw_array(axes: Any, array: np.ndarray) -> None:
    if array.ndim == 2:
        draw_cells(axes, array)
        axes.locator_params(axis="y", integer=True, min_n_ticks=1)
    else:
        axes.bar(range(len(array)), np.where(np.isfinite(array), array, np.nan), color="slategray")
        axes.set_xlabel("index")
        tidy(axes)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)


def _legend(drawn: Sequence[_Series], palette: Mapping[str, Any], several: bool) -> dict[str, Any]:
    from matplotlib.lines import Line2D

    def sample(mode: str, color: Any) -> Any:
        return Line2D([], [], color=color, **_MODE_STYLES.get(mode, _OTHER_STYLE))

    if not several:
        return {series.group: sample(series.mode, palette[series.group]) for series in drawn}
    runs = {name: Line2D([], [], color=color, linewidth=5) for name, color in palette.items()}
    return runs | {f"({series.mode})": sample(series.mode, "dimgray") for series in drawn}
