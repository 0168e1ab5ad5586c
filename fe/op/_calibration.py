"""Platt-binner marginal calibration (Kumar, Liang and Ma, "Verified Uncertainty Calibration", 2019), and its file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fe._core.errors import DataError
from fe._core.files import Location, PathLike, as_path, atomic_path
from fe._core.formats import check_format

_KIND = "platt-binner-marginal"
_FORMAT = 1
_TINY = 1e-12


@dataclass(frozen=True)
class _Curve:
    """One class's map: a sigmoid of the log-odds, then the value of the bin that this falls in."""

    slope: float
    intercept: float
    edges: np.ndarray
    values: np.ndarray

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.edges, _scaled(probabilities, self.slope, self.intercept))]


class Calibrator:
    """Maps (..., K) probabilities to calibrated ones, each class on its own, so a row need not add up to 1."""

    def __init__(self, curves: Sequence[_Curve]) -> None:
        self._curves = list(curves)

    def __call__(self, probabilities: ArrayLike) -> np.ndarray:
        given = np.asarray(probabilities)
        classes = len(self._curves)
        if given.shape[-1:] != (classes,) and (classes > 1 or given.ndim > 1):
            raise DataError(f"The calibrator takes {classes} probabilities per sample, but got shape {given.shape}.")
        if not are_probabilities(given):
            raise DataError(
                f"The calibrator takes probabilities, but got values from {given.min()} to {given.max()}. "
                "Apply a softmax or a sigmoid to logits first."
            )
        columns = given.reshape(-1, classes).T
        calibrated = np.stack([curve(column) for curve, column in zip(self._curves, columns, strict=True)], axis=-1)
        return calibrated.reshape(given.shape).astype(np.float32)

    def save(self, path: PathLike | Location) -> None:
        """Write the JSON file that `load_calibrator` reads."""
        classes = [{name: np.asarray(value).tolist() for name, value in vars(c).items()} for c in self._curves]
        with atomic_path(path) as temporary:
            temporary.write_text(json.dumps({"kind": _KIND, "format": _FORMAT, "classes": classes}), encoding="utf-8")


def fit_calibrator(hits: np.ndarray, probabilities: np.ndarray, num_bins: int) -> Calibrator:
    """Fit to (N, K) `probabilities`, where `hits`, of the same shape, marks each sample's true class."""
    return Calibrator([_fit(hit, column, num_bins) for hit, column in zip(hits.T, probabilities.T, strict=True)])


def load_calibrator(path: PathLike | Location) -> Calibrator:
    """Read a file that PBMCalibrator saved. The result is a function from (N, K) probabilities to calibrated ones."""
    path = as_path(path)
    content = path.read_bytes()
    try:
        saved = json.loads(content)
        kind, version = saved["kind"], saved["format"]
    except (ValueError, KeyError, TypeError):
        kind = version = None
    if kind != _KIND:
        raise DataError(
            f"{path} is not a calibrator. Make one with PBMCalibrator(save_path=...), which writes JSON; "
            "pickles are not read."
        )
    check_format(str(path), "calibrator", version, _FORMAT)
    try:
        curves = [_read_curve(entry) for entry in saved["classes"]]
        if not curves:
            raise ValueError("it has no classes")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"The calibrator {path} is damaged ({error!r}). Run PBMCalibrator again.") from None
    return Calibrator(curves)


def are_probabilities(values: np.ndarray) -> bool:
    """Whether all of `values` lie in [0, 1], give or take rounding. NaN does not."""
    return not values.size or bool(values.min() >= -1e-5 and values.max() <= 1 + 1e-5)


def equal_mass_edges(values: np.ndarray, num_bins: int) -> np.ndarray:
    """Edges for `np.searchsorted` that split `values` into bins of about equal size. Ties share a bin."""
    ordered = np.sort(values).astype(np.float64)
    tops = np.unique([part[-1] for part in np.array_split(ordered, min(num_bins, len(ordered)))])[:-1]
    following = ordered[np.searchsorted(ordered, tops, side="right")]
    middle = (tops + following) / 2
    return np.where(middle < following, middle, tops)  # Between neighbouring floats, the middle may round up.


def _logistic_fit(x: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of least cross entropy. A slight penalty settles the slope if `x` does not vary."""
    from scipy.optimize import minimize
    from scipy.special import expit

    rows, penalty = np.column_stack([x, np.ones(len(x))]), np.diag([1e-6, 0])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = rows @ line
        value = (np.logaddexp(0, logits) - target * logits).sum() + line @ penalty @ line / 2
        return value / len(x), (rows.T @ (expit(logits) - target) + penalty @ line) / len(x)

    def curvature(line: np.ndarray) -> np.ndarray:
        fitted = expit(rows @ line)
        return ((rows.T * (fitted * (1 - fitted))) @ rows + penalty) / len(x)

    slope, intercept = minimize(loss, np.zeros(2), jac=True, hess=curvature, method="trust-exact", tol=1e-10).x
    return float(slope), float(intercept)


def _fit(hit: np.ndarray, probabilities: np.ndarray, num_bins: int) -> _Curve:
    # Platt's softened targets keep the fit finite when the class is absent or perfectly separated.
    positives = np.count_nonzero(hit)
    target = np.where(hit, (positives + 1) / (positives + 2), 1 / (len(hit) - positives + 2))
    slope, intercept = _logistic_fit(_log_odds(probabilities), target)
    scaled = _scaled(probabilities, slope, intercept)
    edges = equal_mass_edges(scaled, num_bins)
    bins = np.searchsorted(edges, scaled)
    return _Curve(slope, intercept, edges, np.bincount(bins, scaled) / np.bincount(bins))


def _read_curve(entry: Any) -> _Curve:
    slope, intercept = float(entry["slope"]), float(entry["intercept"])
    edges, values = np.array(entry["edges"], float), np.array(entry["values"], float)
    if edges.ndim != 1 or values.shape != (len(edges) + 1,) or (np.diff(edges) < 0).any():
        raise ValueError("a class needs rising edges, and one more value than edges")
    if not np.isfinite([slope, intercept, *edges]).all() or not are_probabilities(values):
        raise ValueError("a class needs finite numbers, and values from 0 to 1")
    return _Curve(slope, intercept, edges, values)


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities.astype(np.float64), _TINY, 1 - _TINY)
    return np.log(clipped) - np.log1p(-clipped)


def _scaled(probabilities: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -(slope * _log_odds(probabilities) + intercept)))
