"""What the metrics that count decisions tell a test report, and the exact interval of a proportion."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._plan.spec import InStep, Steps, TraceSpec
from fe.backend._dispatch import framework_name, to_number
from fe.backend._math import get_math
from fe.trace.metric._pairs import Decided, LabelReader, decision_of
from fe.trace.metric.metric import Metric, State, add_part, current_ds_id

Counts = tuple[int | np.ndarray, int | np.ndarray]
"""The successes and the trials of a proportion, or of one for each class."""


class LabelMetric(Metric):
    """A metric that decides on classes, and compares them with the truth."""

    reader: LabelReader

    def counts(self, state: State) -> Counts | None:
        """What its first output is the quotient of, if that is a proportion."""
        return None

    def positive_class(self) -> int | None:
        """The class that it scores against the others, if it singles one out."""
        return None

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), in_step=InStep(at_once=functools.partial(_as_one_batch, self)))


def _as_one_batch(metric: LabelMetric, steps: Steps) -> Callable[[], None] | None:
    """Measure the rows of all `steps` together. Counts come out the same, where the class axis is beyond doubt."""
    shapes = [list(getattr(steps.in_place.get(key), "shape", ())) for key in metric.inputs]
    if not all(2 <= len(shape) <= 3 and shape[1] == steps.samples for shape in shapes):
        return None

    def rows(key: str) -> np.ndarray:
        return (values := steps.values[key]).reshape(-1, *values.shape[2:])

    true_key, pred_key = metric.inputs
    decided = _decided_on_device(metric, steps.in_place[pred_key])
    try:
        part = metric.measure(Data({true_key: rows(true_key), pred_key: decided or rows(pred_key)}))
    except DataError:  # Told of each step, it raises at the right one.
        return None
    return lambda: add_part(metric, current_ds_id(metric), part)


def _decided_on_device(metric: LabelMetric, scores: Any) -> Decided | None:
    """The classes with the highest scores, so that only those are fetched. None if the metric needs the scores."""
    name = framework_name(scores)
    if not name or len(scores.shape) != 3 or scores.shape[2] < 2 or metric.reader.multi_label or decision_of(metric):
        return None
    math = get_math(name)
    if math.at_hand(scores) or "float" not in math.dtype(scores) or metric.inputs[0] == metric.inputs[1]:
        return None
    best = to_number(math.where(math.reduce("all", scores == scores, (2,)), math.argmax(scores, 2), -1)).ravel()
    return None if (best < 0).any() else Decided(best, scores.shape[2])


def exact_interval(
    successes: int | np.ndarray, trials: int | np.ndarray, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided Clopper-Pearson bounds at `confidence` percent. They are NaN where there is no trial."""
    from scipy.special import betaincinv

    hits, misses, tail = np.asarray(successes, float), np.asarray(trials - successes, float), (100 - confidence) / 200
    low = np.where(hits > 0, betaincinv(np.maximum(hits, 1), misses + 1, tail), 0.0)
    high = np.where(misses > 0, betaincinv(hits + 1, np.maximum(misses, 1), 1 - tail), 1.0)
    return np.where(hits + misses > 0, low, np.nan), np.where(hits + misses > 0, high, np.nan)
