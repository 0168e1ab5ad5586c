import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_runs import batch_sizes, check_every_way, feed, logs, native, score, seeds

from fe._core.errors import DataError
from fe.trace.metric import MeanAveragePrecision


def scenes(seed, first_class, most_guesses):
    """Boxes on a coarse grid, and scores of few values, so that overlaps and scores tie."""
    rng = np.random.default_rng(seed)
    truths, predictions = [], []
    for image in range(6):
        count = rng.integers(image == 0, 7)
        true = np.hstack([rng.integers(4, size=(count, 2)), rng.integers(8, 12, (count, 2))])
        truths.append(np.column_stack([true, rng.integers(2, size=count) + first_class]))
        count = rng.integers(image == 0, most_guesses)
        pred = np.hstack([rng.integers(4, size=(count, 2)), rng.integers(8, 12, (count, 2))])
        predictions.append(
            np.column_stack([pred, rng.integers(3, size=count) + first_class, rng.random(count).round(1)])
        )
    return truths, predictions


def coco_scores(truths, predictions):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    def annotations(images):
        return [
            {"image_id": image, "bbox": row[:4], "category_id": int(row[4]), "score": row[-1], "area": row[2] * row[3]}
            for image, boxes in enumerate(images)
            for row in boxes.tolist()
        ]

    truth = coco.COCO()
    truth.dataset = {
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [{**box, "id": i, "iscrowd": 0} for i, box in enumerate(annotations(truths), 1)],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(annotations(predictions)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(("mAP", "AP50", "AP75"), evaluation.stats, strict=False))


def padded(images):
    return np.stack([np.pad(boxes, ((0, 20 - len(boxes)), (0, 0))) for boxes in images])


@given(seeds, batch_sizes, st.integers(0, 1), st.sampled_from([3, 12, 12, 500]))
def test_matches_pycocotools(seed, batch_size, first_class, most_guesses):
    truths, predictions = scenes(seed, first_class, most_guesses)
    check_every_way(lambda: MeanAveragePrecision(3), truths, predictions, batch_size, coco_scores(truths, predictions))


def test_padding_and_boxes_not_kept_are_ignored(framework):
    truths, predictions = scenes(0, 0, 12)
    expected = coco_scores(truths, predictions)
    dropped = [[1, 1, 9, 9, 0, 1.0, 0]]
    flagged = [np.vstack([dropped, np.pad(boxes, ((0, 0), (0, 1)), constant_values=1)]) for boxes in predictions]
    for pred in (predictions, flagged):
        trace = feed(MeanAveragePrecision(3), native(framework, padded(truths)), native(framework, padded(pred)))
        assert logs(trace) == pytest.approx(expected)


def test_no_boxes():
    assert score(MeanAveragePrecision(1), [[[0, 0, 5, 5, 1]]], [[]]) == 0
    assert np.isnan(score(MeanAveragePrecision(1), [[]], [[[0, 0, 5, 5, 1, 0.9]]]))


def test_other_layouts_are_explained():
    with pytest.raises(DataError, match=r"rows of \[x, y, width, height, class\]"):
        score(MeanAveragePrecision(1), np.ones((1, 2, 4)), np.ones((1, 2, 6)))
    with pytest.raises(DataError, match="not a whole number"):
        score(MeanAveragePrecision(1), np.ones((1, 2, 5)), [[[0, 0, 5, 5, 0.9, 1]]])
