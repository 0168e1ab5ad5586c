"""What holds for every univariate op."""

import inspect
from importlib.util import find_spec

import cloudpickle
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from univariate_tools import apply, assert_near, picture, seeded

from fe._core.errors import DataError, GraphError
from fe.op.numpyop import univariate
from fe.op.numpyop.univariate._image import ImageOp, WrappedOp

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

REFERENCES = {"reference_images": [picture(20, 30, seed) // 2 for seed in (1, 2)]}
OTHER_REFERENCES = {"reference_images": [picture(seed=3)], "read_fn": np.invert}
ROI = (0.1, 0.1, 0.6, 0.9)

# For each op on images: the arguments to make it with, and another value for each argument that it has.
IMAGE_OPS = {
    "AutoContrast": ({}, {}),
    "Binarize": ({"threshold": 0.5}, {"threshold": 100}),
    "Blur": (
        {"advanced": True},
        {
            "blur_limit": 3,
            "advanced": False,
            "sigmaX_limit": 3,
            "sigmaY_limit": 3,
            "rotate_limit": 5,
            "beta_limit": 0.3,
            "noise_limit": (0.1, 2),
        },
    ),
    "Brightness": ({}, {"limit": 0.1}),
    "CLAHE": ({"tile_grid_size": (2, 2)}, {"clip_limit": 20, "tile_grid_size": (1, 3)}),
    "ChannelDropout": ({}, {"channel_drop_range": (1, 2), "fill_value": 9}),
    "ChannelShuffle": ({}, {}),
    "ChannelTranspose": ({}, {"axes": (1, 0, 2)}),
    "CoarseDropout": (
        {},
        {
            "max_holes": 2,
            "max_height": 0.5,
            "max_width": 3,
            "min_holes": 0,
            "min_height": 1,
            "min_width": 2,
            "fill_value": (1, 2, 3),
        },
    ),
    "Color": ({}, {"limit": 0.1}),
    "ColorJitter": ({}, {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0}),
    "Contrast": ({}, {"limit": 0.1}),
    "Defocus": ({"radius": 2}, {"radius": (3, 4), "alias_blur": (2, 3)}),
    "Downscale": ({}, {"scale_min": 0.1, "scale_max": 0.9, "interpolation": cv2.INTER_AREA}),
    "Equalize": ({}, {"eq_mode": "pil", "by_channels": False, "mask": lambda image: image > 100}),
    "ExpandDims": ({}, {"axis": 0}),
    "FDA": (REFERENCES, {**OTHER_REFERENCES, "beta_limit": 0.4}),
    "FromFloat": ({}, {"max_value": 2, "dtype": "uint8"}),
    "GaussianBlur": ({}, {"blur_limit": 9, "sigma_limit": 3}),
    "GaussianNoise": ({}, {"var_limit": 200, "mean": 5}),
    "HistogramMatching": (REFERENCES, {**OTHER_REFERENCES, "blend_ratio": 0.2}),
    "HueSaturationValue": ({}, {"hue_shift_limit": 0, "sat_shift_limit": 0, "val_shift_limit": 0}),
    "ISONoise": ({}, {"color_shift": 0.3, "intensity": 0.9}),
    "ImageCompression": ({"quality_lower": 50}, {"quality_lower": 5, "quality_upper": 55, "compression_type": "webp"}),
    "InvertImg": ({}, {}),
    "MedianBlur": ({}, {"blur_limit": (7, 9)}),
    "Minmax": ({}, {"epsilon": 1000, "new_min": -1, "new_max": 2}),
    "MotionBlur": ({}, {"blur_limit": (9, 11)}),
    "MultiplicativeNoise": ({}, {"multiplier": 0.5, "per_channel": True, "elementwise": True}),
    "Normalize": ({}, {"mean": 0, "std": 1, "max_pixel_value": 1}),
    "PadSequence": ({"max_len": 36}, {"max_len": 3, "value": 1, "append": False}),
    "PixelDistributionAdaptation": (REFERENCES, {**OTHER_REFERENCES, "blend_ratio": 0.1, "transform_type": "minmax"}),
    "Posterize": ({}, {"num_bits": [(1, 3), 8, 2]}),
    "RGBShift": ({}, {"r_shift_limit": 0, "g_shift_limit": 0, "b_shift_limit": 0}),
    "RUA": ({}, {"choices": "!Rotate", "level": 3}),
    "RandomBrightnessContrast": ({}, {"brightness_limit": 0, "contrast_limit": 0, "brightness_by_max": False}),
    "RandomFog": ({}, {"fog_coef_lower": 0.9, "fog_coef_upper": 0.4, "alpha_coef": 0.3}),
    "RandomGamma": ({}, {"gamma_limit": 200}),
    "RandomRain": (
        {"drop_length": 5},
        {
            "slant_lower": 9,
            "slant_upper": -9,
            "drop_length": 9,
            "drop_width": 3,
            "drop_color": (0, 0, 255),
            "blur_value": 2,
            "brightness_coefficient": 1,
            "rain_type": "heavy",
        },
    ),
    "RandomShadow": ({}, {"shadow_roi": ROI, "num_shadows_lower": 2, "num_shadows_upper": 5, "shadow_dimension": 3}),
    "RandomShapes": (
        {},
        {"max_shapes": 9, "max_size": 4, "intensity_range": ((0, 9), (0, 9), (200, 255)), "transparency_range": 0},
    ),
    "RandomSnow": ({}, {"snow_point_lower": 0.29, "snow_point_upper": 0.9, "brightness_coeff": 1.2}),
    "RandomSunFlare": (
        {"src_radius": 20},
        {
            "flare_roi": ROI,
            "angle_lower": 0.5,
            "angle_upper": 0.2,
            "num_flare_circles_lower": 1,
            "num_flare_circles_upper": 30,
            "src_radius": 40,
            "src_color": (255, 0, 0),
        },
    ),
    "Reshape": ({"shape": -1}, {"shape": (3, -1)}),
    "Sharpness": ({}, {"limit": 0.1}),
    "ShearX": ({}, {"shear_coef": 1}),
    "ShearY": ({}, {"shear_coef": 1}),
    "Solarize": ({}, {"threshold": (0, 100)}),
    "ToArray": ({}, {"dtype": bool}),
    "ToFloat": ({}, {"max_value": 2}),
    "ToGray": ({}, {}),
    "ToSepia": ({}, {}),
    "TranslateX": ({}, {"shift_limit": 0.5}),
    "TranslateY": ({}, {"shift_limit": 0.5}),
    "ZoomBlur": ({}, {"max_factor": 2, "step_factor": 0.1}),
}
# For each other op: its arguments, and how to make a batch of `n` for it.
OTHER_OPS = {
    "Calibrate": ({"calibration_fn": np.sqrt}, lambda random, n, folder: random.dirichlet([1, 1, 1], n)),
    "Hadamard": ({"n_classes": 5}, lambda random, n, folder: random.integers(0, 5, (n, 1))),
    "Onehot": ({"num_classes": 5}, lambda random, n, folder: random.integers(0, 5, (n, 2, 3))),
    "ReadImage": ({}, lambda random, n, folder: random.choice(list(map(str, folder.iterdir())), n)),
    "Tokenize": ({}, lambda random, n, folder: random.choice(["a b", "c  d", " e\tf"], n)),
    "WordtoId": ({"mapping": {"a": 1, "b": 2}}, lambda random, n, folder: random.choice(["a", "b"], (n, 4))),
}
PIXEL_OPS = [name for name in IMAGE_OPS if issubclass(getattr(univariate, name), ImageOp)] + [
    "Equalize",
    "InvertImg",
    "RUA",
]


def lookup(name):
    kind = getattr(univariate, name)
    if issubclass(kind, WrappedOp) and not find_spec("albumentations"):
        pytest.skip("needs the albumentations extra")
    return kind, (IMAGE_OPS.get(name) or OTHER_OPS[name])[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    for seed, suffix in enumerate(["png", "jpg", "bmp"]):
        cv2.imwrite(str(path / f"image.{suffix}"), picture(seed=seed))
    return path


def test_the_tables_cover_every_op():
    assert sorted([*IMAGE_OPS, *OTHER_OPS]) == sorted(univariate.__all__)


@pytest.mark.parametrize("name", univariate.__all__)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 4),
    size=st.tuples(st.integers(9, 20), st.integers(9, 20)),
    dtype=st.sampled_from(["uint8", "float32", "float64"]),
    vary=st.booleans(),
)
def test_a_batch_equals_its_samples_and_keys_share_draws_and_inputs_are_kept(
    name, folder, seed, count, size, dtype, vary
):
    kind, arguments = lookup(name)
    if name in OTHER_OPS:
        batch = OTHER_OPS[name][1](np.random.default_rng(seed), count, folder)
    else:
        batch = np.stack([picture(*size, seed + index) for index in range(count)])
        batch = batch if dtype == "uint8" else (batch / 255).astype(dtype)
        if vary and name != "RandomRain" and (others := list(IMAGE_OPS[name][1].items())):
            arguments = arguments | dict([others[seed % len(others)]])
    before, positions = batch.copy(), range(seed, seed + count)
    op = kind(inputs=["a", "b"], outputs=["c", "d"], **arguments)
    first, second = op.forward_batch([batch, batch], seeded(*positions))
    singles = [op.forward([sample, sample], seeded(at))[0] for sample, at in zip(batch, positions, strict=True)]
    np.testing.assert_array_equal(first, np.stack(singles), strict=True)
    np.testing.assert_array_equal(first, second, strict=True)
    np.testing.assert_array_equal(batch, before, strict=True)


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_every_argument_has_an_effect(name):
    kind, arguments = lookup(name)
    others = IMAGE_OPS[name][1]
    assert set(inspect.signature(kind.__init__).parameters) - set(others) <= {
        "self",
        "inputs",
        "outputs",
        "mode",
        "ds_id",
        "mask_params",
    }
    batch = np.stack([picture()] * 6)

    def result(**changes):
        op = kind(inputs="x", outputs="x", **arguments | changes)
        return cloudpickle.loads(cloudpickle.dumps(op)).forward_batch([batch], seeded(*range(6)))[0]

    usual = result()
    assert name == "ToArray" or not np.array_equal(usual, batch)
    assert [key for key, value in others.items() if np.array_equal(result(**{key: value}), usual)] == []


@pytest.mark.parametrize("name", PIXEL_OPS)
def test_an_image_keeps_its_shape_and_type_and_looks_alike_in_each_type(name):
    kind, arguments = lookup(name)
    image = picture()
    expected = apply(kind, image, **arguments)
    for other, white in [(image.astype(np.uint16) * 257, 65535), (image / 255, 1), (np.float32(image / 255), 1)]:
        result = apply(kind, other, **arguments)
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        assert np.abs(result / white * 255 - expected).mean() < 3


@pytest.mark.parametrize("name", PIXEL_OPS)
@pytest.mark.parametrize("shape", [(12, 14), (12, 14, 1), (12, 14, 4), (12, 14, 7), (7, 1, 3)])
def test_other_channel_counts_work_or_are_explained(name, shape):
    kind, arguments = lookup(name)
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    try:
        assert apply(kind, image, **arguments).shape == shape
    except DataError as error:
        assert shape[-1] != 3
        assert "(height, width, " in str(error)


@pytest.mark.parametrize("name", univariate.__all__)
def test_each_input_needs_an_output(name):
    kind, arguments = lookup(name)
    with pytest.raises(GraphError, match="one output for each"):
        kind(inputs=["a", "b"], outputs="c", **arguments)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cat.png", "ReadImage"),
        (np.zeros((3, 8, 8), np.uint8), "ChannelTranspose"),
        (picture() - 100.0, "before Normalize"),
        (picture().astype(int), "ToArray"),
    ],
)
def test_what_is_not_an_image_is_explained(value, message):
    with pytest.raises(DataError, match=message):
        apply(univariate.ColorJitter, value)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Blur", {"blur_limit": (4, 4)}, "odd"),
        ("Blur", {"beta_limit": 2}, "advanced=True"),
        ("ChannelTranspose", {"axes": (0, 0, 1)}, "once"),
        ("CoarseDropout", {"min_height": 0.1}, "both be whole"),
        ("CoarseDropout", {"min_holes": 9}, "low to high"),
        ("CoarseDropout", {"fill_value": -1}, "uint8"),
        ("ChannelDropout", {"channel_drop_range": (1, 3)}, "fill all"),
        ("ColorJitter", {"hue": 0.6}, "hue"),
        ("Equalize", {"mask_params": "y"}, "function"),
        ("Equalize", {"mask": np.ones((2, 2))}, r"\(32, 40\)"),
        ("FDA", {"reference_images": ["a.png"]}, "read_fn"),
        ("GaussianBlur", {"blur_limit": 0}, "both be 0"),
        ("Normalize", {"std": 0}, "above 0"),
        ("Normalize", {"mean": (1, 2)}, "one for each channel"),
        ("Normalize", {"mean": (1, 2), "std": 1}, "last axis"),
        ("RandomRain", {"drop_length": 32}, "height"),
        ("Reshape", {"shape": 7}, "no batch axis"),
        ("ExpandDims", {"axis": 4}, "from -4 to 3"),
    ],
)
def test_bad_arguments_are_explained(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        apply(lookup(name)[0], picture(), **arguments)


def test_an_op_called_directly_follows_numpys_seed():
    op, image = univariate.GaussianNoise("x", "x"), picture()
    np.random.seed(1)
    first, second = (op.forward([image], {})[0] for _ in range(2))
    np.random.seed(1)
    assert_near(op.forward([image], {})[0], first)
    assert (first != second).any()
