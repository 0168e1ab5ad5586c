"""What the metrics that count decisions tell a test report, and the exact interval of a proportion."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._plan.spec import InStep, Steps, TraceSpec
from fe.backend._math import math_of
from fe.trace.metric._counts import Counted, CountedOnDevice, NeedsScores
from fe.trace.metric._pairs import LabelReader, decision_of
from fe.trace.metric.metric import Metric, State, add_part, current_ds_id

Counts = tuple[int | np.ndarray, int | np.ndarray]
"""The successes and the trials of a proportion, or of one for each class."""


class LabelMetric(Metric):
    """A metric that decides on classes, and compares them with the truth."""

    reader: LabelReader

    def measure(self, data: Data) -> State:
        return self._count(Counted(self, data, self.reader))

    def _count(self, rows: Counted) -> State:
        raise NotImplementedError

    def counts(self, state: State) -> Counts | None:
        """What its first output is the quotient of, if that is a proportion."""
        return None

    def positive_class(self) -> int | None:
        """The class that it scores against the others, if it singles one out."""
        return None

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), in_step=InStep(at_once=functools.partial(_as_one_batch, self)))


def _as_one_batch(metric: LabelMetric, steps: Steps) -> Callable[[], None] | None:
    """Count the rows of all `steps` together. That comes out the same, where the class axis is beyond doubt."""
    shapes = [list(getattr(steps.in_place.get(key), "shape", ())) for key in metric.inputs]
    if not all(len(shape) >= 2 and shape[1] == steps.samples for shape in shapes):
        return None
    try:
        part = _count_on_device(metric, steps)
        if part is None and all(len(shape) <= 3 for shape in shapes):
            part = metric.measure(Data({key: _joined(steps.values[key]) for key in metric.inputs}))
    except DataError:  # Told of each step, it raises at the right one.
        return None
    return None if part is None else lambda: add_part(metric, current_ds_id(metric), part)


def _count_on_device(metric: LabelMetric, steps: Steps) -> State | None:
    """None if the scores are at hand anyway, or if more than the highest of each row matters."""
    true_key, pred_key = metric.inputs
    scores = steps.in_place[pred_key]
    math = math_of(scores)
    if math.at_hand(scores) or "float" not in math.dtype(scores):
        return None
    if metric.reader.multi_label or decision_of(metric) or true_key == pred_key:
        return None
    data = {true_key: _joined(steps.values[true_key]), pred_key: _joined(scores)}
    try:
        return metric._count(CountedOnDevice(metric, data, metric.reader))
    except NeedsScores:
        return None


def _joined(steps: Any) -> Any:
    """The batches of several steps as one."""
    return math_of(steps).reshape(steps, (steps.shape[0] * steps.shape[1], *steps.shape[2:]))


def exact_interval(
    successes: int | np.ndarray, trials: int | np.ndarray, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided Clopper-Pearson bounds at `confidence` percent. They are NaN where there is no trial."""
    from scipy.special import betaincinv

    hits, misses, tail = np.asarray(successes, float), np.asarray(trials - successes, float), (100 - confidence) / 200
    low = np.where(hits > 0, betaincinv(np.maximum(hits, 1), misses + 1, tail), 0.0)
    high = np.where(misses > 0, betaincinv(hits + 1, np.maximum(misses, 1), 1 - tail), 1.0)
    return np.where(hits + misses > 0, low, np.nan), np.where(hits + misses > 0, high, np.nan)
