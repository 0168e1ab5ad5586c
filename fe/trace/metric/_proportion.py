"""What the metrics that count decisions tell a test report, and the exact interval of a proportion."""

import numpy as np

from fe.trace.metric._pairs import LabelReader
from fe.trace.metric.metric import Metric, State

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


def exact_interval(
    successes: int | np.ndarray, trials: int | np.ndarray, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """The two-sided Clopper-Pearson bounds at `confidence` percent. They are NaN where there is no trial."""
    from scipy.special import betaincinv

    hits, misses, tail = np.asarray(successes, float), np.asarray(trials - successes, float), (100 - confidence) / 200
    low = np.where(hits > 0, betaincinv(np.maximum(hits, 1), misses + 1, tail), 0.0)
    high = np.where(misses > 0, betaincinv(hits + 1, np.maximum(misses, 1), 1 - tail), 1.0)
    return np.where(hits + misses > 0, low, np.nan), np.where(hits + misses > 0, high, np.nan)
