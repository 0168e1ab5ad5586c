"""A metric's state for each sample, from which its result follows for any subgroup or resample."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.nest import map_leaves
from fe._state.describe import describe_error
from fe.backend._dispatch import mask_of, set_mask, to_number
from fe.op.tensorop._tallies import EACH, Tallies
from fe.summary.summary import ValWithError
from fe.trace.metric._proportion import Counts, LabelMetric
from fe.trace.metric.classification import _ClassCounts
from fe.trace.metric.metric import Metric, RowMetric, State, results_of

Scorer = Callable[[np.ndarray], dict[str, Any]]
"""The results for some units of samples, given how many times each unit is drawn."""

_ADDING = (Metric.merge, RowMetric.merge, _ClassCounts.merge)
"""Under these, lists join, and numbers and arrays add up once they are padded to one shape."""
_MOST_BLOCKS = 100
MOST_VALUES = 10_000
"""The resamples of a result with more values than this are not kept."""


class SampleMean(Metric):
    """The mean over the samples of a key that comes with each batch. That of a loss is one number.

    A sample weighs as much as it has counted, such as its tokens, if the data holds that under `COUNTS`.
    """

    COUNTS = "counts of the samples"

    def __init__(self, key: str, is_loss: bool) -> None:
        super().__init__(key, key)
        self._is_loss = is_loss

    def measure(self, data: Data) -> State:
        values = to_number(data[self.inputs[0]]).astype(np.float64)
        if self.COUNTS in data and (self._is_loss or values.ndim == 1):
            counts = data[self.COUNTS].astype(np.float64)
            return {"sum": (np.where(counts != 0, values, 0) * counts).sum(), "count": counts.sum()}
        return {"sum": values.mean() * len(values) if self._is_loss else values.sum(0), "count": len(values)}

    def result(self, state: State) -> Any:
        return state["sum"] / state["count"] if state["count"] else math.nan


class _Sparse:
    """An array by its entries that are not zero, which in one sample's confusion matrix is one."""

    __slots__ = ("places", "shape", "values")

    def __init__(self, value: Any) -> None:
        array = np.asarray(value)
        self.shape, self.places = array.shape, np.flatnonzero(array)
        self.values = array.ravel()[self.places]


class Ledger:
    """Measures each sample on its own.

    Attributes:
        rows: The place in the test of each sample that was measured.
        obstacle: Why the samples could not be told apart, if so.
        single: No sample has had several pixels or tokens, so that each is one trial of a proportion.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.rows: list[int] = []
        self.obstacle: str | None = None
        self.single = True
        self._states: list[State] = []
        self._adds = type(metric).merge in _ADDING

    def add(self, data: Data, first: int, size: int, tallies: Tallies) -> None:
        """Take in a batch of `size` samples, which starts at the place `first`, with the tallies of its step."""
        batch = {key: data[key] for key in self.metric.inputs if key in data}
        if not batch:
            self.obstacle = f"{type(self.metric).__name__} reads no key of the batch"
        for key in (key for key, value in batch.items() if not _has_rows(value, size)):
            loss = " (a loss has, with average_loss=False)" * isinstance(self.metric, SampleMean)
            self.obstacle = f"{key!r} has no value for each sample{loss}"
        if self.obstacle:
            return
        if isinstance(self.metric, SampleMean) and EACH in (tally := tallies.get(self.metric.inputs[0], {})):
            batch[SampleMean.COUNTS] = to_number(tally[EACH])
        with _no_warnings():
            for row in range(size):
                try:
                    state = self.metric.measure(Data({key: _row(value, row) for key, value in batch.items()}))
                except Exception as error:  # It has measured the whole batch, so the test itself can go on.
                    self.obstacle = f"{type(self.metric).__name__} fails on a batch of one with {describe_error(error)}"
                    return
                if self._adds:
                    state = {name: part if isinstance(part, list) else _Sparse(part) for name, part in state.items()}
                self._states.append(state)
        self.single &= isinstance(self.metric, LabelMetric) and self.metric.reader.per_sample == 1
        self.rows += range(first, first + size)

    def counts(self, chosen: np.ndarray) -> Counts | None:
        """The successes and trials of the samples at `chosen`, if the metric is a proportion."""
        if not (isinstance(self.metric, LabelMetric) and self._adds and len(chosen)):
            return None
        states, once = [self._states[index] for index in chosen], np.ones(len(chosen), int)
        return self.metric.counts({name: _summed([state[name] for state in states])(once) for name in states[0]})

    def score(
        self, chosen: np.ndarray, units: np.ndarray, resamples: int, rng: np.random.Generator
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The results of the samples at `chosen`, an index into `rows`, and those of each resample of them.

        Samples with the same value in `units` are drawn together. There are no resamples of only one unit, nor for a
        metric that brings its own bounds or is very large.
        """
        distinct, owner = np.unique(units, return_inverse=True)
        states, count = [self._states[index] for index in chosen], len(distinct)
        if self._adds:
            scorer = self._adding(states, owner)
        else:
            # Merging every sample again for each resample takes too long. Random blocks of them vary as much.
            owner, count = rng.permutation(count)[owner] % _MOST_BLOCKS, min(count, _MOST_BLOCKS)
            scorer = self._merging([[states[i] for i in np.flatnonzero(owner == block)] for block in range(count)])
        with _no_warnings():
            whole = scorer(np.ones(count, int))
            if count < 2 or all(isinstance(x, ValWithError) or np.size(x) > MOST_VALUES for x in whole.values()):
                return whole, []
            draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(resamples))
            return whole, [_resampled(scorer, times) for times in draws]

    def _adding(self, states: Sequence[State], owner: np.ndarray) -> Scorer:
        totals = {
            name: (self._joined if isinstance(part, list) else _summed)([state[name] for state in states])
            for name, part in states[0].items()
        }

        def scorer(times: np.ndarray) -> dict[str, Any]:
            return results_of(self.metric, {name: total(times[owner]) for name, total in totals.items()})

        return scorer

    def _joined(self, parts: Sequence[list[Any]]) -> Callable[[np.ndarray], list[Any]]:
        if not isinstance(self.metric, RowMetric):
            return lambda times: [item for part, n in zip(parts, times.tolist(), strict=True) for item in part * n]
        rows = np.concatenate([chunk for part in parts for chunk in part])
        lengths = [sum(map(len, part)) for part in parts]
        owner = np.repeat(np.arange(len(parts)), lengths)
        return lambda times: [np.repeat(rows, times[owner], axis=0)]

    def _merging(self, blocks: Sequence[Sequence[State]]) -> Scorer:
        def merged(states: Sequence[State]) -> State:
            return functools.reduce(self.metric.merge, (map_leaves(copy.copy, state) for state in states))

        totals = list(map(merged, blocks))
        return lambda times: results_of(self.metric, merged([totals[i] for i in np.repeat(range(len(totals)), times)]))


def _resampled(scorer: Scorer, times: np.ndarray) -> dict[str, Any]:
    try:
        return {key: value for key, value in scorer(times).items() if np.size(value) <= MOST_VALUES}
    except (ValueError, ArithmeticError):  # A resample may lack a class, for example.
        return {}


def _summed(parts: Sequence[_Sparse]) -> Callable[[np.ndarray], Any]:
    shape = tuple(map(max, zip(*(part.shape for part in parts), strict=True)))
    places = np.concatenate(
        [
            part.places
            if part.shape == shape
            else np.ravel_multi_index(np.unravel_index(part.places, part.shape), shape)
            for part in parts
        ]
    )
    values = np.concatenate([part.values for part in parts])
    owner = np.repeat(np.arange(len(parts)), [len(part.places) for part in parts])
    dtype = np.float64 if values.dtype.kind == "f" else np.int64

    def total(times: np.ndarray) -> Any:
        drawn = times[owner]
        weighted = np.where(drawn > 0, values, 0) * drawn  # A NaN that was not drawn stays out.
        array = np.bincount(places, weighted, int(np.prod(shape))).astype(dtype).reshape(shape)
        return array if shape else array.item()

    return total


def _has_rows(value: Any, size: int) -> bool:
    if isinstance(value, Mapping):
        return all(_has_rows(item, size) for item in value.values())
    return len(value) == size if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ())[:1]) == (size,)


def _row(value: Any, row: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _row(item, row) for key, item in value.items()}
    part, mask = value[row : row + 1], mask_of(value)
    return part if mask is None else set_mask(part, mask[row : row + 1])


@contextmanager
def _no_warnings() -> Iterator[None]:
    """The metric has given its warnings for the whole data. Those for a sample or a resample would be noise."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield
