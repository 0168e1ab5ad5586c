"""Fit a map from a model's probabilities to ones that can be taken at face value."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, check_count
from fe._core.files import PathLike, as_path
from fe._core.keys import Keys, to_list
from fe._core.modes import selects
from fe._core.previous import Previous
from fe._plan.spec import TraceSpec
from fe.backend._labels import IGNORED
from fe.op._calibration import Calibrator, fit_calibrator
from fe.trace.adapt._claim import forget_ending, keep_from_ending, undo_ending
from fe.trace.metric._pairs import LabelReader, Rows
from fe.trace.metric.metric import RowMetric, State, whole_state


class PBMCalibrator(RowMetric):
    """Fit a Platt-binner marginal calibrator to each epoch's predictions, for the Calibrate op to apply.

    Each class gets a logistic curve, whose outputs are then averaged within bins of equal size. At the end of the
    epoch, later traces get its calibrated (samples, classes) probabilities, which are not logged.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the probabilities: one for each class, or one for the positive class.
        output_name: The key of the calibrated probabilities. None means `<pred_key>_calibrated`.
        save_path: The file or URI to save the calibrator in, as JSON. None saves nothing. An earlier run's goes to
            `previous/<number>` beside it.
        save_if_key: Save only when this key is 0. BestModelSaver's `since_best_<metric>` keeps the calibrator that
            belongs to the best model.
        mode: The modes to fit in.
        ds_id: The data sets to fit to. None means all.
        num_bins: The number of values that a class's probability may take. None means 10 for each class, as far as
            that leaves 10 samples in a bin.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        output_name: str | None = None,
        save_path: PathLike | None = None,
        save_if_key: str | None = None,
        mode: Keys = "eval",
        ds_id: Keys = None,
        *,
        num_bins: int | None = None,
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
    ) -> None:
        inputs = [true_key, pred_key, *to_list(save_if_key)]
        super().__init__(inputs, output_name or f"{pred_key}_calibrated", mode, ds_id, per_ds=False)
        self.save_path = None if save_path is None else as_path(save_path, "save_path").absolute()
        if self.save_path is None and save_if_key is not None:
            raise ValueError("save_if_key says when to save, so it needs a save_path.")
        if self.save_path is not None and self.save_path.is_dir():
            raise ValueError(f"save_path is a folder. Name a file, such as {self.save_path / 'calibrator.json'}.")
        self._save_if_key = save_if_key
        self._is_own = False
        """The file is that of the `fit` under way, so it may be replaced."""
        self._reader = LabelReader(ignore_index, class_axis)
        self._num_bins = None if num_bins is None else check_count("num_bins", num_bins)
        # The traces that pick the best epoch, and so write save_if_key, run only in `fit`.
        self._fit_only = save_if_key is not None and not selects(self.mode, "test")

    def measure(self, data: Data) -> State:
        hits, probabilities = Rows(self, data, self._reader).probabilities()
        return {"hits": [hits], "probabilities": [probabilities]}

    def result(self, state: State) -> Calibrator:
        hits, probabilities = np.concatenate(state["hits"]), np.concatenate(state["probabilities"])
        samples, classes = hits.shape
        if not samples:
            raise DataError(
                f"PBMCalibrator has nothing to fit: every label of {self.inputs[0]!r} is ignored or masked."
            )
        num_bins = self._num_bins or min(10 * max(classes, 2), max(samples // 10, 2))
        return fit_calibrator(hits, probabilities, num_bins)

    def on_epoch_end(self, data: Data) -> None:
        if not self.__fe_states__:
            return
        state = whole_state(self)
        calibrator = self.result(state)
        data.write_without_log(self.outputs[0], calibrator(np.concatenate(state["probabilities"])))
        if self.save_path is not None and (self._save_if_key is None or data[self._save_if_key] == 0):
            keep_from_ending(self, [self.save_path] if self._is_own and self._save_if_key else [])
            with nullcontext() if self._is_own else Previous().keeping(self.save_path):
                calibrator.save(self.save_path)

    def _start(self, previous: Previous) -> None:
        self._is_own = selects(self.mode, "train") or selects(self.mode, "eval")
        paths = [self.save_path] if self.save_path else []
        if previous.taken_over:
            previous.move(paths)
        elif previous.new_run:  # Beside a BestModelSaver that an earlier `fit` has used, it may never save again.
            (previous.copy if self._save_if_key else previous.move)(paths)
        if previous.taken_over or not (self._is_own and self.system.engine.resumed):
            forget_ending(paths)
        elif not self.system.engine.progress.ending:
            undo_ending(paths)

    def on_close(self, error: BaseException | None) -> None:
        self._is_own = False

    def __fe_spec__(self) -> TraceSpec:
        paths = [self.save_path] if self.save_path else []
        return replace(
            super().__fe_spec__(),
            fit_only=self._fit_only,
            folders=tuple(path.parent for path in paths),
            files=lambda: paths,
            on_start=self._start,
            knows_files=False,
        )
