from types import SimpleNamespace

import numpy as np
import pytest
from geometric import run

from fe.op.numpyop import multivariate as mv

IMAGE = np.zeros((50, 100), np.uint8)


def boxes(rows, params, kind=mv.Crop, args=(20, 10, 60, 30), **kwargs):
    op = kind(*args, image_in="x", bbox_in="b", bbox_params=params, **kwargs)
    return run(op, {"x": IMAGE, "b": rows})["b"]


def points(rows, params, kind, *args):
    return run(kind(*args, image_in="x", keypoints_in="k", keypoint_params=params), {"x": IMAGE, "k": rows})["k"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("pascal_voc", [10, 15, 40, 25], [0, 5, 20, 15]),
        ("coco", [10, 15, 30, 10], [0, 5, 20, 10]),
        ("yolo", [0.25, 0.4, 0.3, 0.2], [0.25, 0.5, 0.5, 0.5]),
        ("albumentations", [0.1, 0.3, 0.4, 0.5], [0, 0.25, 0.5, 0.75]),
    ],
)
def test_box_formats(name, before, after):
    for params in (name, {"format": name}, SimpleNamespace(format=name, label_fields=None)):
        np.testing.assert_allclose(boxes([[*before, 3]], params), [[*after, 3]], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2]),
        ({"min_area": 100}, [0, 1]),
        ({"min_visibility": 0.5}, [0, 2]),
        ({"min_visibility": 1}, [0, 2]),
        ({"min_width": 10}, [0, 1]),
        ({"min_height": 10.5}, [2]),
        ({"max_accept_ratio": 1}, [0, 1]),
    ],
)
def test_box_filters(options, kept):
    rows = [[30, 15, 10, 10, 0], [0, 15, 30, 10, 1], [40, 12, 2, 12, 2], [0, 0, 20, 20, 3], [30, 15, 0, 0, 4]]
    assert boxes(rows, {"format": "coco", **options})[:, 4].tolist() == kept


def test_clip_and_filter_invalid_bboxes():
    overhanging, params = [[-30, 0, 10, 10]], {"format": "pascal_voc", "min_visibility": 0.5}
    assert len(boxes(overhanging, params, mv.Transpose, ())) == 0
    assert boxes(overhanging, params | {"clip": True}, mv.Transpose, ()).tolist() == [[0, 0, 10, 10]]
    rows = [[40, 20, 30, 25], [30, 20, np.nan, 25], [30, 20, 40, 25]]
    assert boxes(rows, params | {"filter_invalid_bboxes": True}).tolist() == [[10, 10, 20, 15]]


def test_labels_and_dtypes_survive():
    assert boxes([(0, 0, 5, 5, "dog"), (30, 15, 4.5, 4, "cat")], "coco").tolist() == [[10, 5, 4.5, 4, "cat"]]
    assert boxes(np.array([(30, 15, 4, 4, 7, "cat")], object), "coco").tolist() == [[10, 5, 4, 4, 7, "cat"]]
    assert boxes(np.array([[30, 15, 4, 4, 2**40 + 1]]), "coco")[0, 4] == 2**40 + 1
    for rows in (np.ones((2, 6), np.float32), np.ones((0, 6), np.float32)):
        np.testing.assert_array_equal(boxes(rows, "coco"), np.empty((0, 6), np.float32), strict=True)


@pytest.mark.parametrize(("method", "side"), [("largest_box", 10 * 2**0.5), ("ellipse", 10)])
def test_rotate_method(method, side):
    result = boxes([[45, 20, 10, 10]], "coco", mv.Affine, [(45, 45)], rotate_method=method)
    np.testing.assert_allclose(result, [[50 - side / 2, 25 - side / 2, side, side]])


@pytest.mark.parametrize(
    ("params", "op", "before", "after"),
    [
        (None, [mv.HorizontalFlip], [0, 7], [99, 7]),
        ("yx", [mv.HorizontalFlip], [7, 0], [7, 99]),
        ("xyz", [mv.VerticalFlip], [0, 7, 3], [0, 42, 3]),
        ("xya", [mv.HorizontalFlip], [0, 7, 30], [99, 7, 150]),
        ("xya", [mv.VerticalFlip], [0, 7, 30], [0, 42, 330]),
        ("xya", [mv.Rotate, (90, 90)], [59.5, 24.5, 270], [49.5, 14.5, 0]),
        ({"format": "xya", "angle_in_degrees": False}, [mv.HorizontalFlip], [0, 7, 1], [99, 7, np.pi - 1]),
        ("xys", [mv.Resize, 150, 200], [0, 7, 2], [0.5, 22, 6]),
        ("xyas", [mv.Resize, 150, 300], [0, 7, 30, 2], [1, 22, 30, 6]),
        ("xysa", [mv.Resize, 150, 300], [0, 7, 2, 30], [1, 22, 6, 30]),
    ],
)
def test_keypoint_formats(params, op, before, after):
    np.testing.assert_allclose(points([[*before, 8]], params, *op), [[*after, 8]], atol=1e-9)


def test_keypoints_out_of_view():
    rows, crop = [[19, 15], [20, 10], [59, 29], [60, 15]], [mv.Crop, 20, 10, 60, 30]
    assert points(rows, "xy", *crop).tolist() == [[0, 0], [39, 19]]
    assert points(rows, {"format": "xy", "remove_invisible": False}, *crop)[:, 0].tolist() == [-1, 0, 39, 40]
    assert len(points([[0, 0], [99, 49], [99.9, 49.9], [100, 49]], "xy", mv.Resize, 5, 10)) == 3


def test_masks_alone_give_the_size():
    op = mv.Transpose(masks_in="m", keypoints_in="k")
    for count in (0, 2):
        result = run(op, {"m": np.ones((count, 4, 6, 1), bool), "k": [[5, 1]]})
        np.testing.assert_array_equal(result["m"], np.ones((count, 6, 4, 1), bool), strict=True)
        assert result["k"].tolist() == [[1, 5]]
