import cloudpickle
import numpy as np
import pytest
from geometric import run

from fe.op.numpyop.multivariate import Albumentation, HorizontalFlip

A = pytest.importorskip("albumentations", reason="needs the albumentations extra")

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 30, 1), np.uint8)
KEYS = {"image_in": "x", "mask_in": "m", "masks_in": "ms", "bbox_in": "b", "keypoints_in": "k"}
SAMPLE = {
    "x": IMAGE,
    "m": IMAGE.astype(np.int64) + 2**40,
    "ms": [IMAGE[..., 0] > 99, IMAGE[..., 0] < 9],
    "b": [(0, 0, 1, 1, "small"), (2, 3, 10, 5, "cat")],
    "k": [(4, 5, 77)],
}


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE | {"ms": [], "b": [], "k": []}])
@pytest.mark.parametrize("composed", [False, True])
def test_a_wrapped_flip_equals_ours(sample, composed):
    params = {"bbox_params": A.BboxParams("coco", min_area=2), "keypoint_params": A.KeypointParams("xy")}
    flip = A.HorizontalFlip(p=1)
    op = Albumentation(A.Compose([flip], **params), **KEYS) if composed else Albumentation(flip, **KEYS, **params)
    result, expected = run(op, sample), run(HorizontalFlip(**KEYS, **params), sample)
    np.testing.assert_allclose(result["b"][:, :4].astype(float), expected["b"][:, :4].astype(float), atol=1e-4)
    assert result["b"][:, 4:].tolist() == [["cat"]] * len(sample["k"])
    for key in ("x", "m", "ms", "k"):
        np.testing.assert_array_equal(result[key], expected[key], strict=True)


@pytest.mark.parametrize("transform", [A.Resize(9, 50), A.Rotate(p=1), A.Perspective(p=1), A.Pad(3)], ids=type)
def test_masks_keep_their_labels(transform):
    result = run(Albumentation(transform, **KEYS, bbox_params="coco"), SAMPLE)
    assert (result["m"].dtype, result["ms"].dtype, result["m"].shape) == (np.int64, bool, result["x"].shape)
    assert set(result["m"].flat) <= {0, *SAMPLE["m"].flat}


def test_draws_depend_on_the_sample_alone():
    op = Albumentation(A.Compose([A.GaussNoise(p=1), A.RandomCrop(9, 9)]), image_in="x")
    first = [run(op, SAMPLE, seed)["x"].tobytes() for seed in range(8)]
    copy = cloudpickle.loads(cloudpickle.dumps(op))
    assert [run(copy, SAMPLE, seed)["x"].tobytes() for seed in reversed(range(8))] == first[::-1]
    assert len(set(first)) == 8


def test_the_steps_of_a_compose_draw_independently():
    op = Albumentation(A.Compose([A.HorizontalFlip(p=0.5), A.VerticalFlip(p=0.5)]), image_in="x")
    assert len({run(op, SAMPLE, seed)["x"].tobytes() for seed in range(40)}) == 4


def test_mistakes():
    with pytest.raises(TypeError, match="must be an albumentations transform"):
        Albumentation(A.Blur, image_in="x")
    with pytest.raises(ValueError, match="key of an image"):
        Albumentation(A.Blur(), mask_in="m")
