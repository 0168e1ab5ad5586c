"""Default borders, and masks under several keys."""

import cv2
import numpy as np
import pytest
from loading import assert_same, epoch_of

import fe
from fe._inference.narrowing import narrowed
from fe._plan.node import Node
from fe.op.numpyop import multivariate as ops
from fe.op.numpyop._albumentations import load_albumentations

IMAGE = np.zeros((40, 40), np.uint8)
IMAGE[14:26, 2:10] = 255
BORDERED = [
    lambda **keys: ops.PadIfNeeded(64, 64, **keys),
    lambda **keys: ops.ShiftScaleRotate((0.3, 0.3), 0, 0, **keys),
    lambda **keys: ops.Rotate((30, 30), **keys),
]


@pytest.mark.parametrize("make", BORDERED)
@pytest.mark.parametrize(
    ("keys", "rows"), [({"bbox_in": "b", "bbox_params": "coco"}, [(2, 14, 8, 12)]), ({"keypoints_in": "b"}, [(5, 20)])]
)
def test_a_border_mirrors_no_object_that_has_no_annotation(make, keys, rows):
    image = np.maximum(IMAGE, 1)
    op = make(image_in="x", **keys)
    moved, annotations = op.forward([image, rows], {})
    assert cv2.connectedComponents(np.uint8(moved > 127))[0] - 1 == len(annotations) == 1 and not moved.all()
    without_annotations = narrowed(Node(op, "op"), lambda key, _: key == "x").op
    np.testing.assert_array_equal(without_annotations.forward([image], {})[0], moved)
    assert make(image_in="x").forward([image], {})[0].all()
    assert make(image_in="x", border_mode="reflect", **keys).forward([image, rows], {})[0].all()


@pytest.mark.parametrize("make", BORDERED)
def test_a_fill_value_makes_the_border_constant(make):
    image, mask = make(image_in="x", mask_in="y", value=7, mask_value=9).forward([IMAGE * 0, IMAGE * 0], {})
    assert image[0, 0] == 7 and mask[0, 0] == 9


@pytest.mark.parametrize(
    "make",
    [
        ops.Rotate,
        ops.GridDistortion,
        lambda **keys: ops.RandomCrop(8, 8, **keys),
        lambda **keys: ops.CropNonEmptyMaskIfExists(8, 8, **keys),
        lambda **keys: ops.Albumentation(load_albumentations().Rotate(p=1), **keys),
    ],
)
def test_masks_in_takes_a_list_of_keys(make):
    masks = np.stack([IMAGE // 255, IMAGE.T // 85])
    data = {"x": [IMAGE] * 3, "all": [masks] * 3, "a": [masks[0] > 0] * 3, "b": [np.int64(masks[1])] * 3}

    def batches(**keys):
        fe.enable_deterministic(0)
        return epoch_of(fe.Pipeline(data, batch_size=3, ops=make(image_in="x", **keys)))

    stacked = batches(masks_in="all")[0]
    expected = {"x": stacked["x"], "c": stacked["all"][:, 0] > 0, "d": np.int64(stacked["all"][:, 1])}
    listed = batches(masks_in=["a", "b"], masks_out=["c", "d"])[0]
    assert_same([{key: listed[key] for key in expected}], [expected])


def test_a_list_of_masks_is_checked_and_can_be_cut_down():
    with pytest.raises(ValueError, match="one key for each"):
        ops.Flip(masks_in=["a", "b"], masks_out="c")
    with pytest.raises(fe.DataError, match="moves 'b' with 'a'"):
        ops.Flip(masks_in=["a", "b"]).forward([IMAGE, IMAGE[1:]], {})
    op = ops.Flip(image_in="x", masks_in=["a", "b"], masks_out=["c", "d"])
    assert op.arguments_for([0, 2]) == {"masks_in": ["b"], "masks_out": ["d"]}
    assert op.arguments_for([0]) == {"masks_in": None, "masks_out": None}
