"""Make and run the geometric ops on a sample whose keys are named for their roles."""

import inspect
from typing import NamedTuple

import cv2

from fe._core.seeds import SampleRandom
from fe.op.numpyop import multivariate


class Case(NamedTuple):
    arguments: dict
    """They suit an image 60 high and 80 wide."""
    others: dict
    """Another value for each of the op's own parameters."""


CUBIC = {"interpolation": cv2.INTER_CUBIC}
CONSTANT = {"border_mode": cv2.BORDER_CONSTANT}
FILLS = {"border_mode": "wrap", "value": 9, "mask_value": 1}
SIZE, OTHER_SIZE = {"height": 48, "width": 64}, {"height": 47, "width": 63}

CASES = {
    "Affine": Case(
        {"rotate": 40, "scale": (0.8, 1.3), "shear": 10},
        {"rotate": 5, "scale": 2, "shear": 0, "translate": 5, "border_handling": "wrap", "fill_value": 9}
        | {"fill_value_mask": 1, "mask_interpolation": "bilinear", "fit_output": True, "keep_ratio": True}
        | {"rotate_method": "ellipse", **CUBIC},
    ),
    "BBoxSafeRandomCrop": Case({}, {"erosion_rate": 0.8}),
    "CenterCrop": Case(SIZE, OTHER_SIZE),
    "Crop": Case({"x_min": 7, "y_min": 3, "x_max": 70, "y_max": 50}, {"x_min": 0, "y_min": 0, "x_max": 9, "y_max": 9}),
    "CropAndPad": Case(
        {"px": (-9, 9)}, {"px": 3, "pad_mode": "wrap", "pad_cval": 9, "pad_cval_mask": 1, "keep_size": False, **CUBIC}
    ),
    "CropNonEmptyMaskIfExists": Case(SIZE, {"ignore_values": [3], "ignore_channels": [0], **OTHER_SIZE}),
    "ElasticTransform": Case(
        {"alpha_affine": 5, **CONSTANT},
        {"alpha": 5, "sigma": 9, "alpha_affine": 0, "approximate": True, "same_dxdy": True, **CUBIC, **FILLS},
    ),
    "Flip": Case({}, {}),
    "GridDistortion": Case(CONSTANT, {"num_steps": 2, "distort_limit": 0.1, **CUBIC, **FILLS}),
    "HorizontalFlip": Case({}, {}),
    "LongestMaxSize": Case({"max_size": 131}, {"max_size": [131, 50], **CUBIC}),
    "MaskDropout": Case({}, {"max_objects": 3, "image_fill_value": 9, "mask_fill_value": 1}),
    "OpticalDistortion": Case(
        {"distort_limit": 0.9, **CONSTANT}, {"distort_limit": 0.1, "shift_limit": 0.3, **CUBIC, **FILLS}
    ),
    "PadIfNeeded": Case({"min_height": 71, "min_width": 95, **CONSTANT}, {"min_height": 9, "min_width": 9, **FILLS}),
    "RandomCrop": Case(SIZE, OTHER_SIZE),
    "RandomCropFromBorders": Case({}, {"crop_left": 0.4, "crop_right": 0.4, "crop_top": 0.4, "crop_bottom": 0.4}),
    "RandomCropNearBBox": Case({"cropping_bbox_in": "near"}, {"max_part_shift": (0.3, 0)}),
    "RandomGridShuffle": Case({}, {"grid": (3, 2)}),
    "RandomResizedCrop": Case(
        {"scale": (0.4, 1), **SIZE}, {"scale": (0.1, 0.2), "ratio": (2, 3), **OTHER_SIZE, **CUBIC}
    ),
    "RandomRotate90": Case({}, {}),
    "RandomScale": Case({"scale_limit": 0.4}, {"scale_limit": (1, 2), **CUBIC}),
    "RandomSizedBBoxSafeCrop": Case(SIZE, {"erosion_rate": 0.8, **OTHER_SIZE, **CUBIC}),
    "RandomSizedCrop": Case(
        {"min_max_height": (45, 60), **SIZE}, {"min_max_height": (9, 20), "w2h_ratio": 1.2, **OTHER_SIZE, **CUBIC}
    ),
    "Resize": Case({"height": 150, "width": 57}, OTHER_SIZE | CUBIC),
    "Rotate": Case(CONSTANT, {"limit": 5, **CUBIC, **FILLS}),
    "ShiftScaleRotate": Case(CONSTANT, {"shift_limit": 0.3, "scale_limit": 0.5, "rotate_limit": 5, **CUBIC, **FILLS}),
    "SmallestMaxSize": Case({"max_size": 47}, {"max_size": 50, **CUBIC}),
    "Transpose": Case({}, {}),
    "VerticalFlip": Case({}, {}),
}


def parameters_of(name):
    return inspect.signature(getattr(multivariate, name).__init__).parameters.keys() - {"self"}


def roles_of(name):
    return [role for role in ("image", "mask", "masks", "bbox", "keypoints") if f"{role}_in" in parameters_of(name)]


def make(name, roles, **arguments):
    keys = {f"{role}_in": role for role in roles} | ({"bbox_params": "pascal_voc"} if "bbox" in roles else {})
    return getattr(multivariate, name)(**CASES[name].arguments | keys | arguments)


def run(op, sample, seed=0):
    results = op.forward([sample[key] for key in op.inputs], {"_rng": SampleRandom.at(seed, [0])})
    return dict(zip(op.outputs, results, strict=True))
