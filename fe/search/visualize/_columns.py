"""The trials of a search as columns, each with a scale to draw it on."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError, did_you_mean
from fe._core.files import Location, PathLike, as_path, found_in
from fe._core.keys import Keys, parse_keys, unique
from fe.search._store import TrialCodec, read_search
from fe.search.search import Search, as_number


class Column:
    """One parameter or result of every trial.

    Attributes:
        levels: The distinct values as text: numbers in order of size, anything else as it first appears.
        index: Each trial's place in `levels`.
        values: Each trial's number, or if the column is not `numeric` its place in `levels`.
    """

    def __init__(self, name: str, values: Sequence[Any], codec: TrialCodec | None = None) -> None:
        """A parameter comes with the `codec` that names its values. A result is NaN wherever it is not a number."""
        self.name = name
        self.numeric = codec is None or all(map(_is_finite_number, values))
        if self.numeric or codec is None:
            self.values = np.array([as_number(value) for value in values], float)
            distinct, self.index = np.unique(self.values, return_inverse=True)
            self.levels = [f"{value:.6g}" for value in distinct]
        else:
            keys = [codec.key(value) for value in values]
            texts = {key: _text(value, codec) for key, value in zip(keys, values, strict=True)}
            self.levels = list(texts.values())
            self.values = self.index = np.array([list(texts).index(key) for key in keys])
        finite = self.values[np.isfinite(self.values)]
        self.low, self.high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        self.logarithmic = bool(self.numeric and self.low > 0 and self.high >= 100 * self.low)

    def heights(self, values: np.ndarray) -> np.ndarray:
        """Where `values` lie on an axis that runs from 0 at the column's lowest to 1 at its highest."""
        scale: Any = np.log if self.logarithmic else np.asarray
        span = scale(self.high) - scale(self.low)
        finite = np.where(np.isfinite(values), values, np.nan)
        return (scale(finite) - scale(self.low)) / span if span else finite * 0 + 0.5

    def ticks(self) -> list[tuple[float, str]]:
        """Values to mark on such an axis, and their text."""
        if not self.numeric:
            return list(enumerate(self.levels))
        marks = np.unique(self.values[np.isfinite(self.values)])
        if len(marks) > 8 or (np.diff(self.heights(marks)) < 0.07).any():
            marks = (np.geomspace if self.logarithmic else np.linspace)(self.low, self.high, 5)
        digits = next(n for n in range(3, 18) if n == 17 or len({f"{mark:.{n}g}" for mark in marks}) == len(marks))
        return [(mark, f"{mark:.{digits}g}") for mark in marks]


class Columns:
    """The parameters that vary and the results that hold numbers, of a search or of the file of one."""

    def __init__(self, search: Search | PathLike, ignore_keys: Keys) -> None:
        if isinstance(search, Search):
            trials, codec, self.name = search.get_search_summary(), search._codec, search.name
            self.best_mode, self.optimize_field = search.best_mode, search.optimize_field
        else:
            content, codec = read_search(_file(as_path(search))), TrialCodec()
            trials, self.name = content["trials"], str(content.get("name"))
            self.best_mode, self.optimize_field = content.get("best_mode"), content.get("optimize_field")
        if not trials:
            raise ValueError(f"{self.name!r} has no trial to plot. Call fit or load first.")
        self.pruned = np.array([bool(trial.get("pruned")) for trial in trials])

        def columns(part: str) -> dict[str, list[Any]]:
            names = unique(name for trial in trials for name in trial[part])
            return {name: [trial[part].get(name) for trial in trials] for name in names}

        params, results, ignored = columns("param"), columns("result"), parse_keys(ignore_keys, "ignore_keys")
        known = [*params, *results]
        for key in (key for key in ignored if key not in known):
            raise ValueError(f"ignore_keys holds {key!r}, but the search has {known}.{did_you_mean(key, known)}")
        order = Column("search_idx", params.pop("search_idx"), codec)
        kept = [Column(name, values, codec) for name, values in params.items() if name not in ignored]
        self.params = [column for column in kept if len(column.levels) > 1] or kept[:1] or [order]
        scores = (Column(name, values) for name, values in results.items() if name not in ignored)
        self.results = [column for column in scores if np.isfinite(column.values).any()]
        if not self.results:
            raise DataError(f"There is nothing to plot: no result of {self.name!r} that is left holds finite numbers.")

    def find(self, name: str, argument: str, among: Sequence[Column]) -> Column:
        """The column that the user named in `argument`; the result, if a parameter has the same name."""
        named = {column.name: column for column in among}
        if name not in named:
            raise ValueError(f"{argument} names {name!r}, but it takes {list(named)}.{did_you_mean(name, named)}")
        return named[name]

    @property
    def target(self) -> Column:
        """The result that the search optimizes, or else the first."""
        return next((column for column in self.results if column.name == self.optimize_field), self.results[0])

    def best(self) -> int | None:
        """The place of the best finished trial, if the search has a direction and its result is drawn."""
        optimized = self.target.name == self.optimize_field or (not self.optimize_field and len(self.results) == 1)
        scores = np.where(self.pruned, np.nan, self.target.values)
        if not (self.best_mode and optimized) or np.isnan(scores).all():
            return None
        return int((np.nanargmax if self.best_mode == "max" else np.nanargmin)(scores))


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _text(value: Any, codec: TrialCodec) -> str:
    encoded = codec.encode(value)
    return encoded["$object"] if isinstance(encoded, dict) and "$object" in encoded else str(value)


def _file(path: Location) -> Location:
    if not path.is_dir():
        return path
    files = found_in(path, "[!.]*.json")
    if len(files) != 1:
        raise ValueError(f"{path} holds the JSON files {[file.name for file in files]}. Name the file of one search.")
    return files[0]
