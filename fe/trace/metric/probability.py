"""Metrics of the predicted probabilities themselves. They rank an epoch's samples, and so keep them all."""

import math

import numpy as np

from fe._core.data import Data
from fe._core.errors import check_choice, check_count
from fe._core.keys import Keys
from fe.backend._labels import IGNORED
from fe.backend._math import get_math
from fe.op._calibration import are_probabilities, equal_mass_edges
from fe.summary.summary import ValWithError
from fe.trace.metric._pairs import LabelReader, Rows
from fe.trace.metric.metric import RowMetric, State

_BINS = 15
_RESAMPLES = 100


class AUC(RowMetric):
    """The area under the ROC curve: exact, with each class against the rest if there are more than two.

    Args:
        true_key: The key of the truth: class indices, one-hot, or several labels per sample.
        pred_key: The key of the prediction: a score for each class, or one for the positive class.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        per_ds: Whether to also log a result for each named data set.
        average: "macro", "weighted" (by each class's samples), "micro" (all pairs of a sample and a class together),
            or None for an array. A class with no positive or no negative sample is NaN, and left out of averages.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
        from_logits: Whether to rank the softmax of the scores. None does if each of the epoch's samples has one class,
            and any score lies outside [0, 1]. Samples with several labels get no softmax.
    """

    higher_is_better = True

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "auc",
        per_ds: bool = True,
        average: str | None = "macro",
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self._average = check_choice("average", average, ("macro", "weighted", "micro", None))
        self._reader = LabelReader(ignore_index, class_axis)
        self._from_logits = from_logits

    def measure(self, data: Data) -> State:
        rows = Rows(self, data, self._reader)
        scores = rows.scores
        if rows.truths.shape[1] == 1 and scores.shape[1] == 2:
            scores = np.diff(scores.astype(np.float64))  # This ranks logits as it does their softmax.
        return {"hits": [rows.hits(scores.shape[1], gaps=True)], "scores": [scores.copy()]}

    def result(self, state: State) -> float | np.ndarray:
        hits, scores = np.concatenate(state["hits"]), np.concatenate(state["scores"])
        logits = not are_probabilities(scores) if self._from_logits is None else self._from_logits
        if logits and scores.shape[1] > 1 and (hits >= 0).all() and (hits.sum(1) == 1).all():
            scores = get_math(None).log_softmax(scores.astype(np.float64), 1)
        if self._average == "micro":
            hits, scores = hits.reshape(-1, 1), scores.reshape(-1, 1)
        positives = (hits == 1).sum(0)
        defined = (positives > 0) & (hits == 0).any(0)
        areas = np.array([_area(hits[:, k], scores[:, k]) if ok else math.nan for k, ok in enumerate(defined)])
        if self._average is None and len(areas) > 1:
            return areas
        if not defined.any():
            return math.nan
        return np.average(areas[defined], weights=positives[defined] if self._average == "weighted" else None)


class CalibrationError(RowMetric):
    """How far the probabilities are from the frequencies that they claim: 0 is perfect.

    This is the debiased root-mean-square error of Kumar, Liang and Ma (2019), over 15 bins of equal size. Predictions
    that take only a few values, as PBMCalibrator's do, get a bin for each value.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the probabilities: one for each class, or one for the positive class.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The key to log.
        method: "marginal" scores every class's probability; "top-label", only that of the predicted class.
        confidence_interval: A percentage, such as 95, to log a ValWithError whose bounds come from 100 resamples.
        per_ds: Whether to also log a result for each named data set.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
    """

    higher_is_better = False

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: str = "calibration_error",
        method: str = "marginal",
        confidence_interval: int | None = None,
        per_ds: bool = True,
        *,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        self._method = check_choice("method", method, ("marginal", "top-label"))
        if confidence_interval is not None and check_count("confidence_interval", confidence_interval) > 99:
            raise ValueError(f"confidence_interval is a percentage from 1 to 99, but got {confidence_interval}.")
        self._confidence = confidence_interval
        self._reader = LabelReader(ignore_index, class_axis)

    def measure(self, data: Data) -> State:
        hits, probabilities = Rows(self, data, self._reader).probabilities()
        if self._method == "top-label":
            if hits.shape[1] == 1:
                hits, probabilities = np.hstack([~hits, hits]), np.hstack([1 - probabilities, probabilities])
            top = probabilities.argmax(1)[:, None]
            hits, probabilities = np.take_along_axis(hits, top, 1), np.take_along_axis(probabilities, top, 1)
        return {"hits": [hits], "probabilities": [probabilities]}

    def result(self, state: State) -> float | ValWithError:
        hits, probabilities = np.concatenate(state["hits"]), np.concatenate(state["probabilities"])
        if not len(hits):
            return math.nan
        bins = np.stack([_bins(column) for column in probabilities.T], axis=1)
        error = _binned_error(bins, hits, probabilities)
        if self._confidence is None:
            return error

        # Resampling sorted rows with a fixed seed makes the interval independent of the order of the batches.
        order, rng = np.lexsort([*hits.T, *probabilities.T]), np.random.default_rng(0)
        draws = (rng.choice(order, len(order)) for _ in range(_RESAMPLES))
        errors = [_binned_error(bins[rows], hits[rows], probabilities[rows]) for rows in draws]
        # Repeated rows push every resample's error up, so only their spread is used.
        low, middle, high = np.percentile(errors, [50 - self._confidence / 2, 50, 50 + self._confidence / 2])
        return ValWithError(max(float(error + low - middle), 0.0), error, float(error + high - middle))


def _area(hit: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive sample outranks a negative one, where a tie counts half."""
    if np.isnan(scores[hit >= 0]).any():
        return math.nan
    negatives, positives = np.sort(scores[hit == 0]), np.sort(scores[hit == 1])
    beaten = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(positives) * len(negatives))


def _bins(probabilities: np.ndarray) -> np.ndarray:
    values, places = np.unique(probabilities, return_inverse=True)
    if 4 * len(values) < len(probabilities):
        return places
    return np.searchsorted(equal_mass_edges(probabilities, _BINS), probabilities)


def _binned_error(bins: np.ndarray, hits: np.ndarray, probabilities: np.ndarray) -> float:
    total = 0.0
    for place, hit, claimed in zip(bins.T, hits.T, probabilities.T, strict=True):
        sizes = np.bincount(place)
        size = sizes[sizes > 1]  # One sample says nothing about a bin's own noise.
        frequency, confidence = (np.bincount(place, values)[sizes > 1] / size for values in (hit, claimed))
        total += (size * ((confidence - frequency) ** 2 - frequency * (1 - frequency) / (size - 1))).sum()
    return math.sqrt(max(total / hits.size, 0))
