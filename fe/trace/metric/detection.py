"""Metrics of predicted boxes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import DataError, check_count
from fe._core.keys import Keys
from fe._core.part import made_at
from fe.backend._dispatch import mask_of, to_number
from fe.trace.metric._pairs import ragged
from fe.trace.metric.metric import RowMetric, State

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_BOXES = 100
_TRUE_LAYOUT = "[x, y, width, height, class]"
_PRED_LAYOUT = "[x, y, width, height, class, score], with an optional keep flag"


class MeanAveragePrecision(RowMetric):
    """COCO's box AP: averaged over overlaps (IoU) from 0.5 to 0.95, at 0.5, and at 0.75.

    A batch of boxes is a padded (N, boxes, columns) tensor, or a list of N (boxes, columns) ones. (x, y) is a box's
    top left corner. Padding is a row with a negative class, a true box with no area, or a predicted box with neither
    area nor a positive score. As in COCO, an image's 100 best boxes of each class count, and a class with no true box
    is left out.

    Args:
        num_classes: The number of classes, which may be numbered from 0 or from 1.
        true_key: The key of the true boxes: [x, y, width, height, class].
        pred_key: The key of the predicted boxes: [x, y, width, height, class, score], and optionally a seventh
            column that is 0 for boxes to ignore.
        mode: The modes to run in.
        ds_id: The data sets to score. None means all.
        output_name: The three keys to log.
        per_ds: Whether to also log a result for each named data set.
    """

    higher_is_better = True

    def __init__(
        self,
        num_classes: int,
        true_key: str = "bbox",
        pred_key: str = "pred",
        mode: Keys = ("eval", "test"),
        ds_id: Keys = None,
        output_name: Sequence[str] = ("mAP", "AP50", "AP75"),
        per_ds: bool = True,
    ) -> None:
        super().__init__((true_key, pred_key), output_name, mode, ds_id, per_ds)
        if len(set(self.outputs)) != 3 or len(self.outputs) != 3:
            raise ValueError(f"output_name takes three keys, for mAP, AP50 and AP75, but got {output_name!r}.")
        self.num_classes = check_count("num_classes", num_classes)

    def measure(self, data: Data) -> State:
        true_boxes, boxes = (data[key] for key in self.inputs)
        truths, predictions = ragged(true_boxes), ragged(boxes, mask_of(boxes))
        if len(truths) != len(predictions):
            raise self._error(f"{self.inputs} hold the boxes of {len(truths)} and of {len(predictions)} images.")
        true_counts = np.zeros(self.num_classes + 1, np.int64)
        found, matches = [np.empty((0, 2))], [np.empty((0, len(_OVERLAPS)), bool)]
        for true, pred in zip(map(self._true_boxes, truths), map(self._pred_boxes, predictions), strict=True):
            true_counts += np.bincount(true[:, 4].astype(int), minlength=len(true_counts))
            for label in np.unique(pred[:, 4]):
                boxes = pred[pred[:, 4] == label][:_MOST_BOXES]
                found.append(boxes[:, 4:6])
                matches.append(_match(boxes, true[true[:, 4] == label]))
        return {"true_counts": true_counts, "found": [np.concatenate(found)], "matches": [np.concatenate(matches)]}

    def result(self, state: State) -> dict[str, float]:
        labels, scores = np.concatenate(state["found"]).T
        best_first = np.argsort(-scores, kind="stable")
        labels, matches = labels[best_first], np.concatenate(state["matches"])[best_first]
        table = [
            [_average_precision(column, count) for column in matches[labels == label].T]
            for label, count in enumerate(state["true_counts"])
            if count
        ]
        by_overlap = np.mean(table, axis=0) if table else np.full(len(_OVERLAPS), math.nan)
        return dict(zip(self.outputs, (by_overlap.mean(), by_overlap[0], by_overlap[5]), strict=True))

    def _true_boxes(self, image: Any) -> np.ndarray:
        boxes = self._table(self.inputs[0], image, (5,), _TRUE_LAYOUT)
        return self._checked(self.inputs[0], boxes[~(boxes[:, 2:4] <= 0).any(1)], _TRUE_LAYOUT)

    def _pred_boxes(self, image: Any) -> np.ndarray:
        boxes = self._table(self.inputs[1], image, (6, 7), _PRED_LAYOUT)
        padding = ((boxes[:, 2:4] <= 0).any(1) & (boxes[:, 5] <= 0)) | (boxes[:, 6:] == 0).any(1)
        boxes = self._checked(self.inputs[1], boxes[~padding], _PRED_LAYOUT)
        return boxes[np.argsort(-boxes[:, 5], kind="stable")]

    def _table(self, key: str, image: Any, widths: tuple[int, ...], layout: str) -> np.ndarray:
        boxes = to_number(image).astype(np.float64)
        if not boxes.size:
            return np.empty((0, widths[0]))
        if boxes.ndim != 2 or boxes.shape[1] not in widths:
            raise self._error(f"each image in {key!r} needs rows of {layout}, but one has shape {boxes.shape}.")
        return boxes[~(boxes[:, 4] < 0)]

    def _checked(self, key: str, boxes: np.ndarray, layout: str) -> np.ndarray:
        bad = (boxes[:, 4] != np.rint(boxes[:, 4])) | (boxes[:, 4] > self.num_classes)
        if bad.any():
            raise self._error(
                f"{key!r} holds the row {boxes[bad][0].tolist()}, whose class is not a whole number up to num_classes "
                f"({self.num_classes}). Rows are {layout}."
            )
        return boxes

    def _error(self, problem: str) -> DataError:
        return DataError(f"{type(self).__name__}: {problem}\n{made_at(self)}")


def _overlaps(pred: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The intersection over union of each predicted box (a row) with each true one."""
    pred, true = pred[:, None], true[None]
    start = np.maximum(pred[..., :2], true[..., :2])
    end = np.minimum(pred[..., :2] + pred[..., 2:4], true[..., :2] + true[..., 2:4])
    shared = np.clip(end - start, 0, None).prod(-1)
    union = pred[..., 2:4].prod(-1) + true[..., 2:4].prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _match(pred: np.ndarray, true: np.ndarray) -> np.ndarray:
    """At each required overlap, which predicted boxes claim a true one. They choose in turn, the best first."""
    matches = np.zeros((len(pred), len(_OVERLAPS)), bool)
    if not len(true):
        return matches
    overlaps = _overlaps(pred, true[::-1])  # Reversed, since COCO gives a tie to the last true box.
    free = np.ones((len(_OVERLAPS), len(true)), bool)
    for row in np.flatnonzero(overlaps.max(1) >= _OVERLAPS[0]):
        offers = overlaps[row] * free
        matches[row] = offers.max(1) >= _OVERLAPS
        free[matches[row], offers.argmax(1)[matches[row]]] = False
    return matches


def _average_precision(matches: np.ndarray, true_count: int) -> float:
    """The mean, over 101 levels of recall, of the best precision at that recall or a higher one."""
    found = np.cumsum(matches)
    precision = np.append(found / np.arange(1, len(found) + 1), 0)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return best_from_here[np.searchsorted(found / true_count, _RECALLS)].mean()
