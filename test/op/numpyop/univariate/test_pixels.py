"""The ops on pixels, against Pillow, OpenCV, SciPy, albumentations and arithmetic."""

import colorsys
import itertools
import subprocess
import sys

import cloudpickle
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage
from univariate_tools import apply, assert_near, picture, seeded

from fe._core.errors import GraphError
from fe.op.numpyop import NumpyOp
from fe.op.numpyop import univariate as ops

IMAGE = picture()
PIL = Image.fromarray(IMAGE)
GRAY = IMAGE[..., 0]
NO_JITTER = {"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0}


def many(kind, image, count=200, **arguments):
    return kind("x", "x", **arguments).forward_batch([np.stack([image] * count)], seeded(*range(count)))[0]


def in_hsv(change):
    pixels = [colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*pixel))) for pixel in IMAGE.reshape(-1, 3) / 255]
    return np.reshape(pixels, IMAGE.shape) * 255


def clipped(values):
    return np.clip(values, 0, 255)


ORACLES = [
    (ops.AutoContrast, {}, ImageOps.autocontrast(PIL), 1),
    (ops.Equalize, {"eq_mode": "pil"}, ImageOps.equalize(PIL), 0),
    (ops.Equalize, {"eq_mode": "pil", "mask": GRAY > 90}, ImageOps.equalize(PIL, Image.fromarray(GRAY > 90)), 0),
    (ops.Equalize, {}, np.dstack([cv2.equalizeHist(plane) for plane in cv2.split(IMAGE)]), 1),
    (ops.Posterize, {"num_bits": 3}, ImageOps.posterize(PIL, 3), 0),
    (ops.Posterize, {"num_bits": [0, 8, 1]}, IMAGE & [0, 255, 128], 0),
    (ops.Solarize, {"threshold": 100}, ImageOps.solarize(PIL, 100), 0),
    (ops.InvertImg, {}, ImageOps.invert(PIL), 0),
    (ops.ToGray, {}, PIL.convert("L").convert("RGB"), 1),
    (ops.ToSepia, {}, PIL.convert("RGB", (0.393, 0.769, 0.189, 0, 0.349, 0.686, 0.168, 0, 0.272, 0.534, 0.131, 0)), 1),
    (ops.Brightness, {"limit": (0.4, 0.4)}, ImageEnhance.Brightness(PIL).enhance(1.4), 1),
    (ops.Contrast, {"limit": (-0.4, -0.4)}, ImageEnhance.Contrast(PIL).enhance(0.6), 1),
    (ops.Color, {"limit": (0.4, 0.4)}, ImageEnhance.Color(PIL).enhance(1.4), 1),
    (ops.ColorJitter, NO_JITTER, IMAGE, 0),
    (ops.ColorJitter, NO_JITTER | {"brightness": (0.5, 0.5)}, IMAGE / 2, 1),
    (ops.ColorJitter, NO_JITTER | {"contrast": (1.5, 1.5)}, ImageEnhance.Contrast(PIL).enhance(1.5), 1),
    (ops.ColorJitter, NO_JITTER | {"saturation": (0.5, 0.5)}, ImageEnhance.Color(PIL).enhance(0.5), 1),
    (ops.ColorJitter, NO_JITTER | {"hue": (-0.3, -0.3)}, in_hsv(lambda h, s, v: ((h - 0.3) % 1, s, v)), 1),
    (
        ops.HueSaturationValue,
        {"hue_shift_limit": (45, 45), "sat_shift_limit": (-51, -51), "val_shift_limit": (51, 51)},
        in_hsv(lambda h, s, v: ((h + 0.25) % 1, max(s - 0.2, 0), min(v + 0.2, 1))),
        1,
    ),
    (
        ops.RGBShift,
        {"r_shift_limit": (90, 90), "g_shift_limit": 0, "b_shift_limit": (-60, -60)},
        clipped(np.add(IMAGE, (90, 0, -60))),
        0,
    ),
    (ops.RandomGamma, {"gamma_limit": (200, 200)}, (IMAGE / 255) ** 2 * 255, 0.51),
    (
        ops.RandomBrightnessContrast,
        {"brightness_limit": (0.2, 0.2), "contrast_limit": (-0.5, -0.5)},
        IMAGE / 2 + 51,
        0.51,
    ),
    (ops.MultiplicativeNoise, {"multiplier": 1.5}, clipped(IMAGE * 1.5), 0.51),
    (ops.Blur, {"blur_limit": (5, 5)}, ndimage.uniform_filter(IMAGE * 1.0, (5, 5, 1), mode="mirror"), 0.51),
    (
        ops.Blur,
        {
            "blur_limit": (7, 7),
            "advanced": True,
            "sigmaX_limit": (2, 2),
            "sigmaY_limit": (1, 1),
            "rotate_limit": (90, 90),
            "beta_limit": 1,
            "noise_limit": 1,
        },
        cv2.GaussianBlur(IMAGE, (7, 7), sigmaX=1, sigmaY=2),
        1,
    ),
    (
        ops.GaussianBlur,
        {"blur_limit": (5, 5), "sigma_limit": (1, 1)},
        ndimage.gaussian_filter(IMAGE * 1.0, (1, 1, 0), mode="mirror", truncate=2),
        1,
    ),
    (ops.MedianBlur, {"blur_limit": (7, 7)}, ndimage.median_filter(IMAGE, (7, 7, 1), mode="nearest"), 0),
    (ops.Downscale, {}, IMAGE[::4, ::4].repeat(4, 0).repeat(4, 1), 0),
    (ops.TranslateX, {"shift_limit": (0.1, 0.1)}, ndimage.shift(IMAGE, (0, 4, 0), order=0), 0),
    (ops.TranslateY, {"shift_limit": (-0.25, -0.25)}, ndimage.shift(IMAGE, (-8, 0, 0), order=0), 0),
    (ops.ShearX, {"shear_coef": (0.3, 0.3)}, PIL.transform(PIL.size, Image.AFFINE, (1, 0.3, -0.3 * 16, 0, 1, 0)), 0),
    (ops.ShearY, {"shear_coef": (-0.3, -0.3)}, PIL.transform(PIL.size, Image.AFFINE, (1, 0, 0, -0.3, 1, 0.3 * 20)), 0),
]


@pytest.mark.parametrize(("kind", "arguments", "expected", "levels"), ORACLES, ids=[row[0].__name__ for row in ORACLES])
def test_a_fixed_amount_gives_the_known_result(kind, arguments, expected, levels):
    assert_near(apply(kind, IMAGE, **arguments), expected, levels)


def test_sharpness_matches_pillow_away_from_the_edge():
    expected = np.array(ImageEnhance.Sharpness(PIL).enhance(1.5))
    assert_near(apply(ops.Sharpness, IMAGE, limit=(0.5, 0.5))[1:-1, 1:-1], expected[1:-1, 1:-1], 1)


@pytest.mark.parametrize(
    ("name", "arguments", "theirs"),
    [
        ("CLAHE", {"clip_limit": (3, 3), "tile_grid_size": (2, 4)}, None),
        ("Equalize", {"by_channels": False}, None),
        ("Defocus", {"radius": (3, 3), "alias_blur": (0.2, 0.2)}, None),
        ("ZoomBlur", {"max_factor": (1.2, 1.2), "step_factor": (0.05, 0.05)}, None),
        ("RandomSnow", {"snow_point_lower": 0.3}, {"snow_point_range": (0.3, 0.3)}),
    ],
)
def test_results_match_albumentations(name, arguments, theirs):
    transform = getattr(pytest.importorskip("albumentations"), name)(**theirs or arguments, p=1)
    assert_near(apply(getattr(ops, name), IMAGE, **arguments), transform(image=IMAGE)["image"])


def test_a_process_that_unpickles_a_wrapper_checks_for_no_update_and_keeps_its_environment(monkeypatch):
    pytest.importorskip("albumentations")
    monkeypatch.delenv("NO_ALBUMENTATIONS_UPDATE", raising=False)
    script = """
import os, pickle, sys
sys.modules["torch"] = None  # Only for speed.
def refuse(event, arguments):
    if event in ("urllib.Request", "socket.getaddrinfo", "socket.connect"):
        os._exit(3)
sys.addaudithook(refuse)
pickle.load(sys.stdin.buffer)
assert "albumentations" in sys.modules and "NO_ALBUMENTATIONS_UPDATE" not in os.environ
"""
    monkeypatch.setenv("PYTHONPATH", ops.__path__[0] + "/../../../..")
    subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(ops.MotionBlur("x", "x")), check=True)


def test_a_wrapper_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    with pytest.raises(ModuleNotFoundError, match=r"RandomFog needs albumentations.*\[albumentations\]"):
        ops.RandomFog("x", "x")


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_compression_keeps_colors_and_loses_more_at_low_quality(kind):
    high, low = (
        apply(ops.ImageCompression, IMAGE, quality_lower=q, quality_upper=q, compression_type=kind) for q in (95, 5)
    )
    assert np.abs(high - IMAGE * 1.0).mean() < min(6, np.abs(low - IMAGE * 1.0).mean())


@pytest.mark.parametrize(
    ("image", "variance", "mean"), [(np.full((99, 99), 99, np.uint8), 49, 10), (np.full((99, 99), 0.4), 0.0025, 0.1)]
)
def test_gaussian_noise_has_the_given_moments(image, variance, mean):
    noise = apply(ops.GaussianNoise, image, var_limit=(variance, variance), mean=mean) - image.astype(float)
    assert (noise.mean(), noise.var()) == pytest.approx((mean, variance), rel=0.05)


def test_channels_are_shuffled_and_dropped_in_every_way():
    pixel = np.uint8([[[1, 2, 3]]])
    assert {tuple(x.flat) for x in many(ops.ChannelShuffle, pixel)} == set(itertools.permutations([1, 2, 3]))
    dropped = {tuple(x.flat) for x in many(ops.ChannelDropout, pixel, channel_drop_range=(1, 2))}
    assert dropped == set(itertools.product([0, 1], [0, 2], [0, 3])) - {(0, 0, 0), (1, 2, 3)}


@pytest.mark.parametrize(
    ("arguments", "heights", "widths"),
    [
        ({"max_height": 2, "max_width": 3}, [2], [3]),
        ({"min_height": 1, "max_height": 2, "max_width": 0.5}, [1, 2], [2]),
        ({"max_height": 99, "max_width": 1}, [4], [1]),
    ],
)
def test_a_hole_takes_every_allowed_size_and_place(arguments, heights, widths):
    seen = set()
    for image in many(ops.CoarseDropout, np.zeros((4, 5, 2), int), 500, max_holes=1, fill_value=(1, 2), **arguments):
        left, top, width, height = cv2.boundingRect(image[..., 0].astype(np.uint8))
        assert image.sum((0, 1)).tolist() == [width * height, 2 * width * height]
        seen.add((top, left, height, width))
    assert seen == {(y, x, h, w) for h in heights for w in widths for y in range(5 - h) for x in range(6 - w)}


def test_the_number_of_holes_covers_its_range():
    holes = many(ops.CoarseDropout, np.ones((50, 50)), min_holes=0, max_holes=3, max_height=1, max_width=1) == 0
    assert set(holes.sum((1, 2))) == {0, 1, 2, 3}


def test_a_shape_keeps_to_its_size_and_color():
    arguments = {"max_shapes": 1, "max_size": 6, "intensity_range": (200, 200), "transparency_range": 0.25}
    images = many(ops.RandomShapes, np.full((20, 20), 40, np.uint8), **arguments)
    assert set(np.unique(images)) == {40, 160}
    assert max(max(cv2.boundingRect(image - 40)[2:]) for image in images) == 6


@given(st.sampled_from([ops.ShearX, ops.ShearY, ops.TranslateX, ops.TranslateY]), st.integers(0, 999))
def test_a_mask_moves_with_its_image_and_keeps_its_labels(kind, position):
    image, mask = kind(["x", "m"], ["x", "m"]).forward([IMAGE, GRAY.astype(np.int64) << 40], seeded(position))
    np.testing.assert_array_equal(mask, image[..., 0].astype(np.int64) << 40, strict=True)


def test_equalize_passes_keys_to_its_mask_function():
    op = ops.Equalize("x", "x", mask=lambda image, level: image[..., 0] > level, mask_params="level")
    assert op.inputs == ["x", "level"]
    assert_near(op.forward([IMAGE, 90], {})[0], apply(ops.Equalize, IMAGE, mask=GRAY > 90))


class Add(NumpyOp):
    amount = 1

    def set_rua_level(self, magnitude_coef):
        self.amount = magnitude_coef

    def forward(self, data, state):
        return data + self.amount


def test_rua_scales_both_the_number_and_the_strength_of_ops():
    op = Add("x", "x")
    totals = many(ops.RUA, 0.0, 400, choices=[op] * 7, level=15)
    assert set(totals) == {2 * 0.5, 3 * 0.5}
    assert totals.mean() == pytest.approx(2.5 * 0.5, abs=0.04)
    assert op.amount == 1


def test_rua_scales_built_in_ops():
    results = many(ops.RUA, np.full((1, 1), 0.5), 400, choices="Brightness", level=10)
    assert (results.min(), results.max()) == pytest.approx((0.35, 0.65), abs=0.02)
    assert_near(many(ops.RUA, IMAGE, 5, level=0), [IMAGE] * 5)


def test_rua_leaves_out_negated_names():
    moves = ["!Rotate", "!ShearX", "!ShearY", "!TranslateX", "!TranslateY"]
    flat = np.full((9, 9, 3), 200, np.uint8)
    assert np.ptp(many(ops.RUA, flat, 30, choices=moves, level=30), axis=(1, 2)).max() == 0
    assert np.ptp(many(ops.RUA, flat, 30, choices=moves[1:], level=30), axis=(1, 2)).max() > 0


@pytest.mark.parametrize(
    ("choices", "error", "message"),
    [
        ("rotate", ValueError, "Did you mean 'Rotate'"),
        ([], ValueError, "no op"),
        (Add(["a", "b"], "a"), GraphError, "as many inputs"),
        (Add("x", "x", "eval"), GraphError, "mode"),
    ],
)
def test_rua_explains_bad_choices(choices, error, message):
    with pytest.raises(error, match=message):
        ops.RUA("x", "x", choices=choices)


def test_rua_spreads_the_one_stream_of_a_whole_batch_over_its_samples():
    op, batch = ops.RUA("x", "x", level=30), np.stack([IMAGE] * 4)
    first, again = (op.forward_batch([batch], seeded(0))[0] for _ in range(2))
    assert_near(first, again)
    assert len(np.unique(first, axis=0)) == 4


@pytest.mark.parametrize("name", ["Blur", "GaussianBlur", "Sharpness", "Downscale"])
def test_hundreds_of_channels_are_each_treated_like_one(name):
    kind, bands = getattr(ops, name), np.random.default_rng(0).integers(0, 256, (8, 9, 641), np.uint8)
    whole = apply(kind, bands)
    for band in (0, 128, 599, 640):
        assert_near(whole[..., band], apply(kind, bands[..., band]), levels=1)
