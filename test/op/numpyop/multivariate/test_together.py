"""What must hold for every geometric op."""

import cloudpickle
import cv2
import numpy as np
import pytest
from geometric import CASES, make, parameters_of, roles_of, run
from hypothesis import given, settings
from hypothesis import strategies as st

from fe._core.errors import DataError
from fe._core.seeds import SampleRandom
from fe.op.numpyop import multivariate
from fe.op.numpyop.numpyop import runs_on_batches

every_op = pytest.mark.parametrize("name", CASES)


def scene(seed=0):
    """An oblong image with one bright block, off centre, and every kind of label for it."""
    rng = np.random.default_rng(seed)
    x, y = int(rng.integers(28, 34)), int(rng.integers(30, 35))
    mask = np.zeros((60, 80), np.int64)
    mask[y - 3 : y + 4, x - 5 : x + 6] = 2**40 + 7
    return {
        "image": np.repeat(mask[..., None] > 0, 3, axis=2).astype(np.float32),
        "mask": mask,
        "masks": [mask > 0, mask == 0],
        "bbox": [(x - 5, y - 3, x + 6, y + 4, 9)],
        "keypoints": [(x, y, 5)],
        "near": [15, 15, 55, 50],
    }


def centre_of(weights):
    y, x = np.indices(weights.shape)
    return np.array([np.average(x, weights=weights), np.average(y, weights=weights)])


def test_every_op_is_covered():
    assert set(CASES) == set(multivariate.__all__) - {"ReadMat", "Albumentation"}


@every_op
def test_pixels_masks_boxes_and_keypoints_coincide(name):
    op, whole, changed = make(name, roles_of(name)), 0, False
    for seed in range(20):
        before = scene(seed)
        after = run(op, before, seed)
        image, mask = after["image"][..., 0], after["mask"]
        changed |= not np.array_equal(after["image"], before["image"])
        assert mask.dtype == np.int64
        assert set(np.unique(mask)) <= {0, 2**40 + 7}
        np.testing.assert_array_equal(after["masks"][0], mask > 0)
        assert (mask[image > 0.9] > 0).all()
        assert (mask[image < 0.1] == 0).all()
        rows, columns = np.nonzero(mask)
        if "bbox" not in after or not len(rows):
            continue
        bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        if min(bounds) == 0 or bounds[2] == mask.shape[1] or bounds[3] == mask.shape[0]:
            continue
        whole += 1
        turned = name in ("Affine", "Rotate", "ShiftScaleRotate")
        np.testing.assert_allclose(after["bbox"], [[*bounds, 9]], atol=1.6 if turned else 0.51)
        np.testing.assert_allclose(after["bbox"][0, :4].reshape(2, 2).mean(axis=0) - 0.5, centre_of(image), atol=0.15)
        if "keypoints" in after:
            np.testing.assert_allclose(after["keypoints"], [[*centre_of(image), 5]], atol=0.15)
    assert changed
    assert whole >= 5 or "bbox" not in roles_of(name)


DTYPES = ["uint8", "int8", "uint16", "int32", "int64", "bool", "float16", "float32", "float64", ">u2"]


@every_op
@settings(max_examples=10)
@given(
    dtype=st.sampled_from(DTYPES),
    channels=st.sampled_from([(), (1,), (2,), (3,), (5,)]),
    count=st.integers(2, 4),
    seed=st.integers(0, 2**32),
)
def test_a_batch_equals_its_samples(name, dtype, channels, count, seed):
    """An op may take batches only if its results stack, and then a sample has the same values either way."""
    rng = np.random.default_rng(seed)
    op = make(name, ["image", "mask", *["bbox"] * ("BBoxSafe" in name)])
    data = {
        "image": rng.integers(0, 100, (count, 60, 80, *channels)).astype(dtype),
        "mask": (rng.random((count, 60, 80)) < 0.01).astype(dtype),
        "bbox": np.array([[[20, 20, 30, 30]]] * count),
        "near": np.array([[15, 15, 55, 50]] * count),
    }
    for column in data.values():
        column.flags.writeable = False
    columns = [data[key] for key in op.inputs]
    states = [{"_rng": SampleRandom.at(seed, [row])} for row in range(count)]
    samples = [op.forward([column[row] for column in columns], states[row]) for row in range(count)]
    native = np.dtype(dtype).newbyteorder("=")
    for image, mask, *_ in samples:
        assert (image.dtype, mask.dtype, image.shape) == (native, native, (*mask.shape, *channels))
        assert min(image.strides) >= 0
    if runs_on_batches(op):
        batch = op.forward_batch(columns, {"_rng": SampleRandom.at(seed, range(count))})
        for stacked, singles in zip(batch, zip(*samples, strict=True), strict=True):
            np.testing.assert_array_equal(stacked, np.array(singles), strict=True)


@every_op
def test_odd_dtypes_and_many_channels_get_the_values_of_plain_ones(name):
    op, data = make(name, roles_of(name)), scene()
    plane = cv2.GaussianBlur(np.random.default_rng(0).random((60, 80)), (0, 0), 3) * 200 - 100
    expected = run(op, data | {"image": plane.round()})["image"]
    for dtype, channels in [("int8", 1), ("int64", 3), ("float16", 2), ("float32", 130)]:
        image = np.broadcast_to(plane.round().astype(dtype)[..., None], (60, 80, channels))
        result = run(op, data | {"image": image})["image"]
        np.testing.assert_allclose(result, np.repeat(expected[..., None], channels, axis=2), atol=1.5)


@every_op
def test_memory_layout_makes_no_difference(name):
    op = make(name, roles_of(name))
    data = scene() | {"image": np.random.default_rng(0).random((60, 80, 3), np.float32)}
    for relay in (np.asfortranarray, lambda array: array[::-1, ::-1].copy()[::-1, ::-1]):
        np.testing.assert_equal(run(op, data | {key: relay(data[key]) for key in ("image", "mask")}), run(op, data))


@every_op
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)])
def test_a_tiny_image_works_or_is_called_too_small(name, shape):
    data = {"image": np.ones((*shape, 3), np.uint8), "mask": np.ones(shape, bool), "masks": [], "near": [0, 0, 1, 1]}
    try:
        after = run(make(name, roles_of(name)), data | {"bbox": [[0, 0, 1, 1]], "keypoints": [[0, 0]]})
    except DataError as error:
        assert f"{shape[0]} high and {shape[1]} wide" in str(error)
    else:
        assert after["mask"].size
        assert after["image"].shape == (*after["mask"].shape, 3)


@every_op
def test_empty_lists_stay_empty(name):
    after = run(make(name, roles_of(name)), scene() | {"masks": [], "bbox": [], "keypoints": []})
    shapes = {"masks": (0, *after["mask"].shape), "bbox": (0, 4), "keypoints": (0, 2)}
    assert all(after[role].shape == shapes[role] for role in after.keys() & shapes.keys())


@every_op
def test_outputs_can_be_renamed_and_the_op_sent_to_a_worker(name):
    roles = roles_of(name)
    op = make(name, roles, mode="train", ds_id="a", **{f"{role}_out": f"new_{role}" for role in roles})
    assert (op.mode, op.ds_id) == ({"train"}, {"a"})
    after = run(cloudpickle.loads(cloudpickle.dumps(op)), scene())
    np.testing.assert_equal(after, {f"new_{key}": value for key, value in run(make(name, roles), scene()).items()})


@pytest.mark.parametrize(("name", "argument"), [(name, key) for name, case in CASES.items() for key in case.others])
def test_each_argument_has_an_effect(name, argument):
    rng = np.random.default_rng(0)
    mask = np.zeros((60, 80, 2), np.uint8)
    mask[2:9, 3:9, 0], mask[50:58, 70:78, 1], mask[20:45, 20:30, 0] = 1, 2, 3
    data = scene() | {"image": rng.random((60, 80, 3), np.float32), "mask": mask, "masks": []}
    other = {argument: CASES[name].others[argument]}
    ops = make(name, roles_of(name)), make(name, roles_of(name), **other)
    results = [[run(op, data, seed) for seed in range(6)] for op in ops]
    assert any(not np.array_equal(a[key], b[key]) for a, b in zip(*results, strict=True) for key in a)


@every_op
def test_each_argument_is_tried(name):
    shared = {"mode", "ds_id", "bbox_params", "keypoint_params"}
    own = {key for key in parameters_of(name) if not key.endswith(("_in", "_out"))} - shared
    assert own - {"percent"} == set(CASES[name].others)
