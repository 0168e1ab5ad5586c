"""Choose the operating point of a classifier on the eval data."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, GraphError, check_number
from fe._core.keys import Keys
from fe._core.modes import Phase, parse_ds_ids, selects
from fe._core.part import made_at
from fe._plan.node import flatten
from fe._plan.spec import Decision, TraceSpec
from fe._report.models import hash_models
from fe._state.describe import live_arguments
from fe._state.settings import digest, setting_text
from fe.backend._dispatch import to_number
from fe.backend._labels import IGNORED
from fe.op._calibration import are_probabilities
from fe.summary import System
from fe.trace.adapt._run import engine_of, traces_beside
from fe.trace.metric._pairs import LabelReader, Rows, decision_of
from fe.trace.metric.metric import RowMetric, State, current_ds_id, whole_state

Point = dict[str, Any]
"""An operating point: the arguments of its `Threshold` as "op", what it has reached on how many "samples", and
whether those had a "single" score."""


class ChooseThreshold(RowMetric):
    """Chooses, on the eval data, the threshold that reaches a sensitivity with the best specificity, or the reverse.

    In `test`, the metrics that read `pred_key` decide by that threshold. `test`, `predict` and the exports give the
    decided classes as `<pred_key>_decision`. The threshold is always that of the weights in use: if those were never
    evaluated, the eval data is read first. It lies halfway between the two eval scores that it separates.

    Each evaluation logs `threshold`, and what it reaches there as `threshold_sensitivity` and `threshold_specificity`.
    A test logs `threshold`.

    Args:
        true_key: The key of the truth: class indices or one-hot.
        pred_key: The key of the scores: one for each class, or one for class 1. They may be logits.
        sensitivity: The least share of the positive samples to find.
        specificity: In its place, the least share of the others to clear.
        positive: The class to find. None means 1, if there are two classes.
        multi_label: A sample has any number of labels, and each gets a threshold of its own.
        ds_id: The eval data sets to choose on. None means all. The threshold serves for every test data set.
        output_name: The key to log.
        ignore_index: The label to leave out. None leaves out none. Any other that is no class is refused.
        class_axis: The prediction's class axis, for shapes that leave it in doubt.
    """

    def __init__(
        self,
        true_key: str,
        pred_key: str,
        sensitivity: float | None = None,
        *,
        specificity: float | None = None,
        positive: int | None = None,
        multi_label: bool = False,
        ds_id: Keys = None,
        output_name: str = "threshold",
        ignore_index: int | None = IGNORED,
        class_axis: int | None = None,
    ) -> None:
        outputs = [output_name, f"{output_name}_sensitivity", f"{output_name}_specificity", f"{pred_key}_decision"]
        super().__init__((true_key, pred_key), outputs, ("eval", "test"), per_ds=False)
        if (sensitivity is None) == (specificity is None):
            raise ValueError("ChooseThreshold needs one target: sensitivity or specificity, as in sensitivity=0.9.")
        name, share = ("sensitivity", sensitivity) if specificity is None else ("specificity", specificity)
        self._target = name, check_number(name, share, above=0, at_most=1)
        self._reader = LabelReader(ignore_index, class_axis, multi_label, positive)
        self._fit_on = parse_ds_ids(ds_id)
        self._points: dict[str, Point] = {}
        """By `_subject`, the point of each set of weights that was evaluated."""
        self._axis: int | None = -1
        self._latest: float | list[float] | None = None

    @property
    def threshold(self) -> float | list[float] | None:
        """That of the latest evaluation, test, prediction or export. None before any."""
        return self._latest

    @threshold.setter
    def threshold(self, value: float) -> None:
        raise AttributeError(
            f"ChooseThreshold chooses its own threshold. To use {value}, put a Threshold op among the Network's pops."
        )

    def measure(self, data: Data) -> State:
        if decision_of(self):  # No test sample is ever kept.
            return {}
        return self._rows(data)

    def _rows(self, data: Mapping[str, Any]) -> State:
        rows = Rows(self, data, self._reader)
        self._axis = rows.class_axis
        if self._reader.multi_label:
            hits = rows.true_labels()
        else:
            hits = (rows.true_classes(max(rows.scores.shape[1], 2)) == rows.positive(rows.scores.shape[1]))[:, None]
        return {"hits": [hits.astype(np.int8)], "scores": [rows.scores.copy()]}

    def result(self, state: State) -> dict[str, Any]:
        if decision := decision_of(self):
            return {self.outputs[0]: _logged(decision.op.threshold)}
        return self._logs(self._choose(state))

    def on_batch_end(self, data: Data) -> None:
        if decision := decision_of(self):
            data.write_per_instance_log(self.outputs[3], decision.op.of_batch(to_number(data[self.inputs[1]])))
        elif selects(self._fit_on, current_ds_id(self)) and not (engine_of(self) and self.system.mode == "test"):
            super().on_batch_end(data)

    def on_epoch_end(self, data: Data) -> None:
        if decision_of(self):
            data.update(self.result({}))
        elif self.__fe_states__:
            point = self._choose(whole_state(self))
            data.update(self._logs(point))
            self._latest, self.__fe_states__ = point["op"]["threshold"], {}
            if engine_of(self):
                self._points[self._subject(self.system)] = point

    def _logs(self, point: Point) -> dict[str, Any]:
        values = point["op"]["threshold"], point["sensitivity"], point["specificity"]
        return dict(zip(self.outputs, map(_logged, values), strict=False))

    def _choose(self, state: State) -> Point:
        hits, scores = np.concatenate(state["hits"]), np.concatenate(state["scores"]).astype(np.float64)
        op: dict[str, Any] = {"class_axis": self._axis}
        sign, width = 1, scores.shape[1]
        if self._reader.multi_label:
            op |= {"multi_label": True, "from_logits": False}
        else:
            positive = 1 if self._reader.positive is None else self._reader.positive
            op |= {"positive": positive, "from_logits": width > 1 and not are_probabilities(scores)}
            sign = -1 if width == 1 and not positive else 1
            from fe.op.numpyop.univariate.threshold import positive_scores  # Its package loads OpenCV.

            scores = positive_scores(scores, positive, op["from_logits"])[:, None]
        cuts = []
        for label, (hit, score) in enumerate(zip(hits.T, sign * scores.T, strict=True)):
            if not ((hit == 1).any() and (hit == 0).any()):
                raise DataError(
                    f"ChooseThreshold needs positive and negative samples{f' of label {label}' * (hits.shape[1] > 1)} "
                    f"in the eval data, but {self.inputs[0]!r} has {(hit == 1).sum()} and {(hit == 0).sum()}.\n"
                    f"{made_at(self)}"
                )
            cuts.append(_cut(score[hit == 1], score[hit == 0], *self._target))
        columns = (np.array(cuts) * [sign, 1, 1]).T.tolist()
        threshold, found, cleared = columns if self._reader.multi_label else (column[0] for column in columns)
        return {
            "op": {**op, "threshold": threshold},
            "sensitivity": found,
            "specificity": cleared,
            "samples": len(hits),
            "single": width == 1,
        }

    def _subject(self, system: System) -> str:
        """A hash of the weights, the eval ops' settings and the arguments, for which alone a point holds."""
        reader = self._reader
        settings = self.inputs, self._target, reader.positive, reader.multi_label, reader.ignore_index
        models = {id(model): str(number) for number, model in enumerate(system.network.runtime.models())}
        ops = [
            [type(op).__name__, *(setting_text(name, value, models) for name, value in live_arguments(op).items())]
            for op in (*system.pipeline.runtime.all_ops(), *system.network.runtime.all_ops())
            if selects(op.mode, "eval")
        ]
        return digest(json.dumps([list(hash_models(system.network).values()), ops, settings, sorted(self._fit_on)]))

    def _decide(self, system: System, data_pass: int, action: str) -> Decision | None:
        self._check_scores_alike(system, data_pass)
        if action == "test":
            self._check_data_apart(system, data_pass)
        subject = self._subject(system)
        if subject not in self._points:
            if system.engine.running:  # A trace predicts with weights that are still being trained.
                return None
            self._points[subject] = self._choose(self._read_eval_data(system, data_pass, action))
        point, (name, share) = self._points[subject], self._target
        if not np.isfinite(point["op"]["threshold"]).all():
            raise DataError(f"ChooseThreshold has no threshold, as {self.inputs[1]!r} is not finite in the eval data.")
        from fe.op.numpyop.univariate import Threshold

        op = Threshold(inputs=self.inputs[1], outputs=self.outputs[3], **point["op"])
        self._latest, op.__fe_origin__ = op.threshold, self.__fe_origin__
        basis = f"chosen on {point['samples']} eval samples for a {name} of at least {share:g}"
        return Decision(op, f"{op.rule(self.inputs[1], point['single'])}, {basis}")

    def _sources(self, system: System, data_pass: int) -> list[str]:
        return [name for name in system.pipeline.runtime.sources("eval", data_pass) if selects(self._fit_on, name)]

    def _read_eval_data(self, system: System, data_pass: int, action: str) -> State:
        pipeline, total = system.pipeline.runtime, None
        try:
            for ds_id in self._sources(system, data_pass):
                phase = Phase("eval", data_pass, ds_id)
                keys = system.network.runtime.plan(phase).batch_keys() | set(self.inputs)
                with pipeline.loader(phase, keys, *system.engine.duration.length("eval")) as loader:
                    for batch in loader:
                        part = self._rows(system.network.transform(batch, "eval", data_pass, ds_id))
                        total = self.merge(total, part) if total else part
        finally:
            pipeline.release()
        if total is None:
            raise DataError(
                f"{action} needs a threshold for these weights, but the Pipeline has no eval data to choose it on. "
                f"Give it eval_data, or a validation_split.\n{made_at(self)}"
            )
        return total

    def _check_scores_alike(self, system: System, data_pass: int) -> None:
        """Refuse scores that an op changes in some modes only, as Calibrate may: the threshold would not fit them."""
        key, ds_id = self.inputs[1], next(iter(self._sources(system, data_pass)), "")

        def writers(mode: str) -> list[str]:
            nodes, pops, _ = system.network.runtime.parts(Phase(mode, data_pass, ds_id))
            needed, found = {key}, []
            for op in reversed([node.op for node in (*flatten(nodes), *flatten(pops)) if not node.body]):
                if needed.intersection(op.outputs):
                    needed = needed.difference(op.outputs).union(op.inputs)
                    found.append(type(op).__name__)
            return found[::-1]

        for mode in ("test", "infer"):
            if writers(mode) and writers(mode) != writers("eval"):
                raise GraphError(
                    f"{key!r} comes from {writers('eval')} in eval mode, but from {writers(mode)} in {mode} mode, so a "
                    "threshold from the one does not fit the other. Run the same ops in both, or let the extra one "
                    f"write another key.\n{made_at(self)}"
                )

    def _check_data_apart(self, system: System, data_pass: int) -> None:
        evaluated, tested = (system.pipeline.runtime.sources(mode, data_pass) for mode in ("eval", "test"))
        for name in self._sources(system, data_pass):
            if any(evaluated[name].given is source.given for source in tested.values()):
                raise DataError(
                    "The eval data is also the test data, so the threshold would be chosen on the samples that judge "
                    f"it. Split them, as with `test = data.split(0.5)`.\n{made_at(self)}"
                )

    def _bind(self) -> None:
        for other in traces_beside(self):
            if isinstance(other, ChooseThreshold) and other is not self and set(other.outputs) & set(self.outputs):
                raise GraphError(
                    "Two ChooseThreshold traces write the same key. Give each its own output_name and its own "
                    f"pred_key, which may be a copy.\n{made_at(self)}\n{made_at(other)}"
                )
            if self.outputs[3] in other.inputs and selects(other.mode, "eval"):
                raise GraphError(
                    f"{self.outputs[3]!r} is there only in a test, since an evaluation chooses the threshold at its "
                    f"end. Pass mode='test', or give a metric {self.inputs[1]!r} itself.\n{made_at(other)}"
                )

    def on_begin(self, data: Data) -> None:
        if (engine := engine_of(self)) and engine.plan.fits:
            for number in engine.plan.passes[-1:]:
                self._check_scores_alike(self.system, number)
                self._check_data_apart(self.system, number)
            if not any(selects(self._fit_on, name) for name in self.system.pipeline.runtime.names("eval")):
                raise DataError(
                    "ChooseThreshold has no eval data to choose on. Give the Pipeline eval_data or a "
                    f"validation_split, and check ds_id.\n{made_at(self)}"
                )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "points": copy.deepcopy(self._points), "axis": [self._axis]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._points, (self._axis,) = copy.deepcopy(dict(state["points"])), state["axis"]

    def _higher_is_better(self, key: str) -> bool | None:
        return True if key in self.outputs[1:3] else None

    def __fe_spec__(self) -> TraceSpec:
        return replace(
            super().__fe_spec__(),
            bind=self._bind,
            higher_is_better=self._higher_is_better,
            decide=self._decide,
            outlives_fit=True,
        )


def _cut(positives: np.ndarray, negatives: np.ndarray, name: str, share: float) -> tuple[float, float, float]:
    """The threshold, its sensitivity and its specificity. Among those that reach the target, none is better in both."""
    levels = np.unique(np.concatenate([positives, negatives]))
    if not np.isfinite(levels).all():
        return np.nan, np.nan, np.nan
    # One cut below the lowest score, one in each gap, and one above the highest.
    halfway = np.maximum(levels[:-1] / 2 + levels[1:] / 2, np.nextafter(levels[:-1], np.inf))
    margin = 1e-5 * np.abs(levels[[0, -1]]) + 1e-30
    cuts = np.concatenate([levels[:1] - margin[0], halfway, levels[-1:] + margin[1]])
    found = (len(positives) - np.searchsorted(np.sort(positives), cuts)) / len(positives)
    cleared = np.searchsorted(np.sort(negatives), cuts) / len(negatives)
    asked, other = (found, cleared) if name == "sensitivity" else (cleared, found)
    enough = np.flatnonzero(asked >= share)
    best = enough[np.lexsort([asked[enough], other[enough]])[-1]]
    return cuts[best], found[best], cleared[best]


def _logged(value: float | list[float]) -> float | np.ndarray:
    return np.array(value) if isinstance(value, list) else value
