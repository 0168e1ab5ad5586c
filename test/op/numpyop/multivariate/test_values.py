"""Each op's pixels, against NumPy, OpenCV and arithmetic."""

import cv2
import numpy as np
import pytest
from geometric import run

from fe import DataError
from fe.op.numpyop import multivariate as mv

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
PLACES = np.dstack(np.indices((20, 30))).astype(np.float32)
"""Each pixel holds its own row and column."""


def apply(kind, *args, image=IMAGE, seed=0, **kwargs):
    return run(kind(*args, image_in="x", **kwargs), {"x": image}, seed)["x"]


def draws(kind, *args, count=60, **kwargs):
    return [apply(kind, *args, seed=seed, **kwargs) for seed in range(count)]


def distinct(images):
    return {(image.shape, image.tobytes()) for image in images}


@pytest.mark.parametrize(
    ("kind", "args", "expected"),
    [
        (mv.HorizontalFlip, (), [IMAGE[:, ::-1]]),
        (mv.VerticalFlip, (), [IMAGE[::-1]]),
        (mv.Flip, (), [IMAGE[::-1], IMAGE[:, ::-1], IMAGE[::-1, ::-1]]),
        (mv.Transpose, (), [IMAGE.swapaxes(0, 1)]),
        (mv.RandomRotate90, (), [np.rot90(IMAGE, turns) for turns in range(4)]),
        (mv.CenterCrop, (5, 10), [IMAGE[7:12, 10:20]]),
        (mv.Crop, (2, 3, 30, 9), [IMAGE[3:9, 2:]]),
        (mv.RandomCrop, (19, 28), [IMAGE[y : y + 19, x : x + 28] for y in range(2) for x in range(3)]),
        (mv.RandomCropFromBorders, (0.05, 0, 0, 0.05), [IMAGE[:y, x:] for y in (19, 20) for x in (0, 1)]),
        (mv.LongestMaxSize, ([15, 60],), [cv2.resize(IMAGE, (15, 10)), cv2.resize(IMAGE, (60, 40))]),
        (mv.SmallestMaxSize, (10,), [cv2.resize(IMAGE, (15, 10))]),
        (mv.RandomScale, ((0.5, 0.5),), [cv2.resize(IMAGE, (45, 30))]),
        (mv.RandomResizedCrop, (8, 9, (1, 1), (1, 1)), [cv2.resize(IMAGE[:, 5:25], (9, 8))]),
        (mv.RandomSizedCrop, ((20, 20), 8, 9, 1.45), [cv2.resize(IMAGE[:, x : x + 29], (9, 8)) for x in (0, 1)]),
        (mv.PadIfNeeded, (5, 5), [IMAGE]),
        (mv.RandomGridShuffle, ((1, 2),), [IMAGE, np.roll(IMAGE, 15, axis=1)]),
        (mv.Rotate, ((180, 180),), [IMAGE[::-1, ::-1]]),
        (mv.ShiftScaleRotate, ((0.1, 0.1), 0, 0, "nearest", "wrap"), [np.roll(IMAGE, (2, 3), axis=(0, 1))]),
        (mv.Affine, (None, None, None, {"x": 1}, "wrap"), [np.roll(IMAGE, x, axis=1) for x in (-1, 0, 1)]),
        (mv.Affine, (None, None, None, {"y": (0.25, 0.25)}, "wrap"), [np.roll(IMAGE, 5, axis=0)]),
        (mv.ElasticTransform, (0, 4, 0), [IMAGE]),
        (mv.GridDistortion, (7, 0), [IMAGE]),
        (mv.OpticalDistortion, (0,), [IMAGE]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_gives_each_expected_image_and_no_other(kind, args, expected):
    assert distinct(draws(kind, *args)) == distinct(expected)


@pytest.mark.parametrize("flag", range(7))
def test_resize_is_opencvs(flag):
    np.testing.assert_array_equal(apply(mv.Resize, 13, 47, flag), cv2.resize(IMAGE, (47, 13), interpolation=flag))


def test_a_mask_is_sampled_like_an_image_of_nearest_pixels():
    op = mv.Resize(7, 11, cv2.INTER_NEAREST, image_in="x", mask_in="y")
    result = run(op, {"x": IMAGE, "y": IMAGE.astype(np.int64)})
    np.testing.assert_array_equal(result["x"], result["y"])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_overshoot_saturates(dtype):
    limits = np.iinfo(dtype)
    edge = np.array([[limits.min] * 4 + [limits.max] * 4] * 4, dtype)
    row = apply(mv.Resize, 4, 32, "bicubic", image=edge)[0].astype(float)
    assert (np.diff(row) >= -1e-6 * limits.max).all()
    assert row[-1] == pytest.approx(limits.max)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_padding_is_numpys(mode, channels):
    batch = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 4, 5, channels))
    op = mv.PadIfNeeded(7, 30, mode, image_in="x")
    expected = np.pad(batch, [(0, 0), (1, 2), (12, 13), (0, 0)], mode)
    np.testing.assert_array_equal(op.forward_batch([batch], {})[0], expected)
    np.testing.assert_array_equal(op.forward([batch[0]], {})[0], expected[0])


@pytest.mark.parametrize(("kind", "args"), [(mv.PadIfNeeded, (40, 40)), (mv.Rotate, ((45, 45),))])
@pytest.mark.parametrize("value", [7, (1, 2, 3), (1, 2, 3, 4, 5, 6)])
def test_a_constant_border_fills_every_channel(kind, args, value):
    channels = max(np.size(value), 3)
    op = kind(*args, border_mode="constant", value=value, mask_value=-100, image_in="x", mask_in="y")
    result = run(op, {"x": np.zeros((20, 30, channels), np.uint8), "y": np.ones((20, 30), np.int64)})
    np.testing.assert_array_equal(result["x"][0, 0], value)
    assert result["y"][0, 0] == -100


def test_rotation_is_opencvs():
    matrix = cv2.getRotationMatrix2D((14.5, 9.5), 30, 1.25)
    expected = cv2.warpAffine(PLACES, matrix, (30, 20), borderMode=cv2.BORDER_REFLECT_101)
    np.testing.assert_allclose(apply(mv.ShiftScaleRotate, 0, (0.25, 0.25), (30, 30), image=PLACES), expected, atol=0.04)
    affine = apply(mv.Affine, (30, 30), (1.25, 1.25), border_handling="reflect", image=PLACES)
    np.testing.assert_allclose(affine, expected, atol=0.04)


def test_affine_shears_and_fits_the_output():
    np.testing.assert_array_equal(apply(mv.Affine, (90, 90), fit_output=True), np.rot90(IMAGE))
    sheared = apply(mv.Affine, shear={"x": (45, 45)}, fit_output=True, image=np.eye(9, dtype=np.float32)[::-1])
    assert sheared.shape == (9, 18)
    np.testing.assert_allclose(sheared[:, 8:10], 0.5, atol=1e-5)


def test_optical_distortion_is_opencvs_lens():
    camera = np.array([[30, 0, 14.5], [0, 20, 9.5], [0, 0, 1]])
    x, y = cv2.initUndistortRectifyMap(camera, np.array([-0.4, -0.4, 0, 0]), None, camera, (30, 20), cv2.CV_32FC1)
    result = apply(mv.OpticalDistortion, (-0.4, -0.4), 0, image=PLACES)
    np.testing.assert_allclose(result, np.dstack([y, x]), atol=0.04)


def test_grid_distortion_stretches_bands():
    result = apply(mv.GridDistortion, 5, (-0.5, -0.5), image=PLACES)
    np.testing.assert_allclose(result[1:, 1:], (PLACES[1:, 1:] + 0.5) / 2 - 0.5, atol=0.04)


def test_grid_shuffle_keeps_every_pixel_when_tiles_are_uneven():
    results = draws(mv.RandomGridShuffle, (3, 4), image=np.arange(600).reshape(20, 30))
    assert all(sorted(result.flat) == list(range(600)) for result in results)
    assert len(distinct(results)) > 50


def test_random_resized_crop_draws_within_scale_and_ratio():
    places = np.dstack(np.indices((200, 200))).astype(np.float32)
    results = draws(mv.RandomResizedCrop, 200, 200, (0.1, 0.4), (0.5, 2), "nearest", image=places, count=100)
    height, width = np.transpose([result[-1, -1] - result[0, 0] + 1 for result in results])
    area, ratio = height * width / 200**2, width / height
    np.testing.assert_allclose([area.min(), area.max()], [0.1, 0.4], atol=0.015)
    np.testing.assert_allclose([ratio.min(), np.median(ratio), ratio.max()], [0.5, 1, 2], rtol=0.15)


@pytest.mark.parametrize("amounts", [{"px": (2, -3, -4, 6)}, {"percent": (0.1, [-0.1], (-0.2, -0.2), 0.2)}])
def test_crop_and_pad(amounts):
    expected = np.pad(IMAGE[:-4, :-3], [(2, 0), (6, 0), (0, 0)], constant_values=5)
    np.testing.assert_array_equal(apply(mv.CropAndPad, pad_cval=5, keep_size=False, **amounts), expected)
    np.testing.assert_array_equal(apply(mv.CropAndPad, pad_cval=5, **amounts), cv2.resize(expected, (30, 20)))
    assert apply(mv.CropAndPad, px=-99, keep_size=False).shape == (1, 1, 3)


@pytest.mark.parametrize("role", ["mask", "masks"])
def test_a_crop_finds_the_only_label_that_counts(role):
    mask = np.full((20, 30, 2), 255, np.uint8)
    mask[17, 4, 0], mask[..., 1] = 1, 1
    op = mv.CropNonEmptyMaskIfExists(2, 2, [255], [1], image_in="x", **{f"{role}_in": "y"})
    data = {"x": PLACES, "y": mask if role == "mask" else [mask * 0, mask]}
    assert {tuple(run(op, data, seed)["x"][0, 0]) for seed in range(40)} == {(16, 3), (16, 4), (17, 3), (17, 4)}


def test_a_safe_crop_keeps_every_box_whole():
    op = mv.BBoxSafeRandomCrop(image_in="x", bbox_in="b", bbox_params="coco")
    results = [run(op, {"x": IMAGE, "b": [(3.5, 2, 4, 5), (15, 9, 6.25, 3)]}, seed) for seed in range(60)]
    assert all(result["b"][:, 2:].tolist() == [[4, 5], [6.25, 3]] for result in results)
    assert {result["b"][0, 0] for result in results} == {0.5, 1.5, 2.5, 3.5}


def test_a_crop_near_a_box_shifts_its_sides():
    op = mv.RandomCropNearBBox("b", (0, 0.2), image_in="x")
    crops = [run(op, {"x": PLACES, "b": (10, 5, 20, 9)}, seed)["x"] for seed in range(60)]
    assert {tuple(crop[0, 0]) for crop in crops} == {(5, x) for x in range(8, 12)}
    assert {tuple(crop[-1, -1]) for crop in crops} == {(8, x) for x in range(18, 22)}


def test_mask_dropout_erases_whole_objects():
    mask = np.array([[1, 1, 2, 0, 1]] * 2)
    op = mv.MaskDropout(1, 9, 7, image_in="x", mask_in="y")
    results = [run(op, {"x": mask * 0, "y": mask}, seed) for seed in range(30)]
    assert {tuple(result["y"][0]) for result in results} == {(7, 7, 2, 0, 1), (1, 1, 7, 0, 1), (1, 1, 2, 0, 7)}
    assert all(np.array_equal(result["x"], 9 * (result["y"] == 7)) for result in results)


def test_mask_dropout_inpaints():
    mask = np.pad(np.ones((3, 3), np.uint8), 5)
    op = mv.MaskDropout(image_fill_value="inpaint", image_in="x", mask_in="y")
    np.testing.assert_allclose(run(op, {"x": 50 + 200 * mask, "y": mask})["x"], 50, atol=2)
    np.testing.assert_array_equal(run(op, {"x": mask, "y": 0 * mask})["x"], mask)


@pytest.mark.parametrize("kind", [mv.GridDistortion, mv.OpticalDistortion, mv.Rotate])
def test_a_side_that_opencv_cannot_warp_is_refused_by_name(kind):
    image = np.full((4, 33000, 1), 7, np.uint8)
    try:
        assert apply(kind, image=image).shape == image.shape  # Some releases take it.
    except DataError as error:
        assert "under 32,767" in str(error)
