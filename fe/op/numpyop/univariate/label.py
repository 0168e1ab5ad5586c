"""Ops on class labels and class probabilities."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, check_count, check_number
from fe._core.files import as_path, as_text, version_of
from fe._core.keys import Keys
from fe._core.seeds import SampleRandom
from fe.layers._hadamard import hadamard_codes
from fe.op._calibration import load_calibrator
from fe.op.numpyop.numpyop import NumpyOp
from fe.op.numpyop.univariate._base import (
    ColumnOp,
    check_paired,
)
from fe.op.op import Op


def _class_indices(op: Op, batch: np.ndarray, count: int) -> np.ndarray:
    """A batch of labels as checked integers, where a sample of shape (1,) counts as one label."""
    name = type(op).__name__
    if batch.dtype.kind not in "buif":
        raise DataError(f"{name} takes class numbers, but got {batch.dtype} values. Map each name to a number first.")
    whole = batch.dtype.kind != "f" or (batch == np.floor(batch)).all()
    if batch.size and not (whole and batch.min() >= 0 and batch.max() < count):
        wrong = batch[(batch < 0) | (batch >= count) | (batch != np.floor(batch))][0]
        raise DataError(
            f"{name} has {count} classes, so labels must be whole numbers from 0 to {count - 1}, but got {wrong}. "
            "Number the classes from 0, and check their count."
        )
    return (batch[:, 0] if batch.shape[1:] == (1,) else batch).astype(np.intp, copy=False)


class Onehot(ColumnOp):
    """Turn class numbers into float32 one-hot vectors.

    A number, or an array of shape (1,), gives shape (num_classes,). Any other array gains a last axis of that length.

    Args:
        label_smoothing: The share of the weight that is spread evenly over all classes.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        num_classes: int,
        label_smoothing: float = 0.0,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._count = check_count("num_classes", num_classes)
        self._off = check_number("label_smoothing", label_smoothing, at_least=0, at_most=1) / self._count
        self._on = 1 - label_smoothing + self._off

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        labels = _class_indices(self, batch, self._count)
        encoded = np.full((labels.size, self._count), self._off, np.float32)
        encoded[np.arange(labels.size), labels.ravel()] = self._on
        return encoded.reshape(*labels.shape, self._count)


class Hadamard(ColumnOp):
    """Turn class numbers into float32 error-correcting codes of +1 and -1, which `UnHadamard` decodes.

    Args:
        code_length: A power of 2 that is at least `n_classes`. None takes the smallest.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        n_classes: int,
        code_length: int | None = None,
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self._codes = hadamard_codes(n_classes, code_length)

    def _transform(self, batch: np.ndarray, rng: SampleRandom) -> np.ndarray:
        return self._codes[_class_indices(self, batch, len(self._codes))]


class Calibrate(NumpyOp):
    """Recalibrate class probabilities, usually in a Network's `pops`.

    Args:
        calibration_fn: A function from (N, K) probabilities to new ones, or the path that a `PBMCalibrator` trace
            saves to. That file need not exist until after warm-up, and is read again whenever it changes.
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        calibration_fn: str | os.PathLike[str] | Callable[[np.ndarray], Any],
        mode: Keys = ("test", "infer"),
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.in_list = self.out_list = True
        check_paired(self)
        if not callable(calibration_fn) and not isinstance(calibration_fn, str | os.PathLike):
            raise TypeError(f"calibration_fn must be a function or a path, but got {calibration_fn!r}.")
        self._source = calibration_fn if callable(calibration_fn) else as_text(as_path(calibration_fn).absolute())
        self._loaded: tuple[str, Callable[[np.ndarray], Any]] | None = None

    def forward(self, data: Any, state: Mapping[str, Any]) -> Any:
        return [self._calibrate(np.asarray(value)[None], state)[0] for value in data]

    def forward_batch(self, data: Any, state: Mapping[str, Any]) -> Any:
        if type(self).forward is not Calibrate.forward:
            return super().forward_batch(data, state)
        return [self._calibrate(np.asarray(value), state) for value in data]

    def _calibrate(self, batch: np.ndarray, state: Mapping[str, Any]) -> np.ndarray:
        if callable(self._source):
            function = self._source
        elif state.get("warmup"):
            return batch
        else:
            function = self._load(self._source)
        calibrated = np.asarray(function(batch.copy()))
        if calibrated.shape[:1] != batch.shape[:1]:
            raise DataError(
                f"calibration_fn must give one row for each sample, but turned {batch.shape} into {calibrated.shape}."
            )
        return calibrated.astype(batch.dtype, copy=False) if batch.dtype.kind == "f" else calibrated

    def _load(self, path: str) -> Callable[[np.ndarray], Any]:
        if not (file := as_path(path)).exists():
            raise FileNotFoundError(
                f"Calibrate found no calibrator at {file}. Save one there first, with PBMCalibrator(save_path=...)."
            )
        version = version_of(file)
        if self._loaded is None or self._loaded[0] != version:
            self._loaded = version, load_calibrator(path)
        return self._loaded[1]


def calibrator_file(op: Calibrate) -> str | None:
    """The file that `op` reads, once it is known to hold a calibrator. None if `op` was given a function."""
    if callable(op._source):
        return None
    op._load(op._source)
    return op._source
