"""What the metrics that count decisions tell a test report, and the exact interval of a proportion."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError
from fe._plan.spec import InStep, Steps, TraceSpec
from fe.trace.metric._pairs import LabelReader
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
    pair = {key: steps.values.get(key, np.empty(0)) for key in metric.inputs}
    if not all(2 <= rows.ndim <= 3 and rows.shape[1] == steps.samples for rows in pair.values()):
        return None
    try:
        part = metric.measure(Data({key: rows.reshape(-1, *rows.shape[2:]) for key, rows in pair.items()}))
    except DataError:  # Told of each step, it raises at the right one.
        return None
    return lambda: add_part(metric, current_ds_id(metric), part)


def exact_interval(
    successes: int | np.ndarray, trials: int | np.ndarray, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided Clopper-Pearson bounds at `confidence` percent. They are NaN where there is no trial."""
    from scipy.special import betaincinv

    hits, misses, tail = np.asarray(successes, float), np.asarray(trials - successes, float), (100 - confidence) / 200
    low = np.where(hits > 0, betaincinv(np.maximum(hits, 1), misses + 1, tail), 0.0)
    high = np.where(misses > 0, betaincinv(hits + 1, np.maximum(misses, 1), 1 - tail), 1.0)
    return np.where(hits + misses > 0, low, np.nan), np.where(hits + misses > 0, high, np.nan)
