"""Ways to call the univariate ops, and pictures to call them on."""

from importlib.util import find_spec

import cv2
import numpy as np
import pytest

from fe._core.seeds import SampleRandom
from fe.op.numpyop import univariate
from fe.op.numpyop.univariate._image import WrappedOp


def seeded(*positions):
    return {"_rng": SampleRandom.at(7, positions)}


def apply(kind, value, /, position=0, **arguments):
    """`value` after an op of class `kind`, with the random numbers of the sample at `position`."""
    return kind(inputs="x", outputs="x", **arguments).forward([value], seeded(position))[0]


def picture(height=32, width=40, seed=0):
    """An RGB image with broad patches of color and some grain, which reaches neither black nor white."""
    random = np.random.default_rng(seed)
    patches = cv2.resize(random.integers(25, 220, (4, 4, 3), np.uint8), (width, height))
    return patches + random.integers(0, 20, patches.shape, np.uint8)


def assert_near(actual, expected, levels=0):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=levels, rtol=0)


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
    "Threshold": ({"threshold": 0.3}, lambda random, n, folder: random.dirichlet([1, 1, 1], n)),
    "Tokenize": ({}, lambda random, n, folder: random.choice(["a b", "c  d", " e\tf"], n)),
    "WordtoId": ({"mapping": {"a": 1, "b": 2}}, lambda random, n, folder: random.choice(["a", "b"], (n, 4))),
}


def lookup(name):
    kind = getattr(univariate, name)
    if issubclass(kind, WrappedOp) and not find_spec("albumentations"):
        pytest.skip("needs the albumentations extra")
    return kind, (IMAGE_OPS.get(name) or OTHER_OPS[name])[0]
