"""The ops on a model's scores in ONNX."""

import json
from collections.abc import Sequence

import numpy as np

from fe._core.files import as_path
from fe._inference.onnx.graph import Unconvertible, Value
from fe.op.numpyop.univariate import Calibrate, Threshold
from fe.op.numpyop.univariate.label import calibrator_file

_TINY = 1e-12


def calibrate(op: Calibrate, inputs: Sequence[Value]) -> list[Value]:
    """The op's outputs, with the calibrator that its file holds."""
    if (file := calibrator_file(op)) is None:
        raise Unconvertible("its calibration_fn is Python. Give it the path that PBMCalibrator saves to")
    curves = json.loads(as_path(file).read_bytes())["classes"]
    outputs = []
    for value in inputs:
        rows = value.astype(np.float64).along("Reshape", [-1, len(curves)])
        rows = rows.unless(~((rows >= -1e-5) & ~(rows > 1 + 1e-5)), "Calibrate takes probabilities")
        rows = rows.clip(_TINY, 1 - _TINY)
        log_odds, columns = rows.op("Log") - (1 - rows).op("Log"), []
        for place, curve in enumerate(curves):
            scaled = _sigmoid(log_odds.take([place], 1) * curve["slope"] + curve["intercept"])
            bins = (scaled > [*curve["edges"], np.inf]).astype(np.int64).along("ReduceSum", [1])
            columns.append(value.graph.constant(curve["values"], np.float32).take(bins, 0))
        calibrated = columns[0].op("Concat", *columns[1:], axis=1).along("Reshape", value.sizes())
        outputs.append(calibrated.astype(value.dtype if value.dtype.kind == "f" else np.float32).shaped(value.shape))
    return outputs


def decide(op: Threshold, inputs: Sequence[Value]) -> list[Value]:
    """The op's decisions, with the threshold that it has now."""
    outputs = []
    for value in inputs:
        rank = len(value.shape)
        scores, axis = value.astype(np.float64), op.axis_of(rank)
        if op.takes_probabilities():
            scores = scores.unless((scores < -1e-5) | (scores > 1 + 1e-5), "Threshold takes probabilities")
        if axis is None:
            scores, axis, width = scores.along("Unsqueeze", [rank]), rank, 1
        else:
            width = value.shape[axis] or 0
        if op.from_logits and (op.multi_label or width == 1):
            scores = _sigmoid(scores)
        if op.multi_label:
            least = np.reshape(op.threshold, (-1, *[1] * (rank - 1 - axis)))
            decisions = (~scores.op("IsNaN")).where((scores >= least).astype(np.int64), -1)
            outputs.append(decisions.along("Reshape", value.sizes()).shaped(value.shape))
            continue
        if not width:
            raise Unconvertible("its scores do not have a fixed number of classes")
        known = scores.op("IsNaN").astype(np.int64).along("ReduceSum", [axis]) < 1
        decisions = known.where(_classes(op, scores, axis, width), -1).along("Squeeze", [axis])
        outputs.append(decisions.shaped(value.shape[:axis] + value.shape[axis + 1 :]))
    return outputs


def _sigmoid(logits: Value) -> Value:
    return 1 / ((0 - logits).op("Exp") + 1)


def _classes(op: Threshold, scores: Value, axis: int, width: int) -> Value:
    if width == 1:
        return (scores >= op.threshold if op.positive else scores > op.threshold).astype(np.int64)
    others = np.delete(np.arange(width), op.positive)
    best = scores.graph.add("ArgMax", [scores.take(others, axis)], np.int64, axis=axis)
    own = (scores.op("Softmax", axis=axis) if op.from_logits else scores).take([op.positive], axis)
    return (~(own >= op.threshold)).where(scores.graph.constant(others, np.int64).take(best, 0), op.positive)
