import numpy as np
import pytest
from geometric import make, run

from fe._core.errors import DataError

IMAGE = np.zeros((60, 80, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Resize", {"height": 0}, "height must be at least 1"),
        ("Resize", {"width": 2.5}, "width must be a whole number"),
        ("Resize", {"interpolation": "bilinaer"}, "Did you mean 'bilinear'"),
        ("Flip", {"image_in": None}, "needs the key of an image or a mask"),
        ("Flip", {"image_in": ["a", "b"]}, "take one key each"),
        ("Flip", {"mask_out": "y"}, "no mask_in"),
        ("Flip", {"mask_in": "image"}, "one key twice"),
        ("Flip", {"bbox_in": "b"}, "needs the boxes' format"),
        ("Flip", {"bbox_params": "coco"}, "only with bbox_in"),
        ("Flip", {"bbox_in": "b", "bbox_params": "pascal"}, "Did you mean 'pascal_voc'"),
        ("Flip", {"bbox_in": "b", "bbox_params": {"min_area": 1}}, "with a format"),
        ("Flip", {"bbox_in": "b", "bbox_params": {"format": "coco", "minarea": 1}}, "Did you mean 'min_area'"),
        ("Flip", {"bbox_in": "b", "bbox_params": {"format": "coco", "label_fields": ["y"]}}, "labels in each row"),
        ("Flip", {"keypoints_in": "k", "keypoint_params": "ab"}, "one of 'xy'"),
        ("Crop", {"x_max": 7}, "x_max must be at least 8"),
        ("Rotate", {"limit": (1, 2, 3)}, "a number or a pair"),
        ("Rotate", {"value": "red"}, "value must be a number"),
        ("RandomScale", {"scale_limit": 1}, "must stay above -1"),
        ("RandomResizedCrop", {"scale": (0.5, 2)}, "scale must be finite and at least 0 and at most 1"),
        ("RandomCropFromBorders", {"crop_left": 0.95}, "add up to 1 at most"),
        ("Affine", {"scale": {"z": 2}}, "A key of scale"),
        ("Affine", {"shear": 90}, "between -90 and 90"),
        ("Affine", {"scale": {"x": 2}, "keep_ratio": True}, "same scale"),
        ("Affine", {"translate": 3, "fit_output": True}, "undoes translate"),
        ("CropAndPad", {"percent": 0.1}, "either px or percent"),
        ("CropAndPad", {"px": 0.1}, "use percent"),
        ("MaskDropout", {}, "needs mask_in"),
        ("CropNonEmptyMaskIfExists", {}, "needs mask_in"),
        ("RandomSizedBBoxSafeCrop", {}, "needs bbox_in"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(name, ["image"], **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "sample", "message"),
    [
        ("RandomCrop", {"height": 61}, {}, "61 high and 64 wide, but 'image' is only 60 high and 80 wide.*PadIfNeeded"),
        ("CenterCrop", {"width": 81}, {}, "only 60 high and 80 wide"),
        ("Crop", {"x_max": 81}, {}, "x_max=81"),
        ("RandomSizedCrop", {"w2h_ratio": 2}, {}, "up to 60 high and 120 wide"),
        ("RandomGridShuffle", {"grid": (61, 1)}, {}, "too fine"),
        ("Resize", {}, {"image": IMAGE.transpose(2, 0, 1)}, "channels first.*ChannelTranspose"),
        ("Resize", {}, {"image": "cat.png"}, "ReadImage"),
        ("Resize", {}, {"image": None}, "must hold numbers"),
        ("Resize", {}, {"image": IMAGE[None]}, r"\(H, W, C\).*\(1, 60, 80, 3\)"),
        ("Resize", {}, {"image": IMAGE[:0]}, "some pixels"),
        ("Resize", {}, {"mask": IMAGE[:30]}, "'mask' with 'image'.*30 high and 80 wide.*60 high and 80 wide"),
        ("Resize", {}, {"masks": IMAGE}, r"masks_in takes \(K, H, W\)"),
        ("Flip", {}, {"bbox": [1, 2, 3, 4]}, "in a list"),
        ("Flip", {}, {"bbox": [["cat", 1, 2, 3, 4]]}, "Labels go after"),
        ("Flip", {}, {"bbox": [[30, 20, 5, 5]]}, "no box in the format 'pascal_voc'"),
        ("Flip", {"bbox_params": "yolo"}, {"bbox": [[30, 20, 5, 5]]}, "from 0 to 1"),
        ("Flip", {"keypoint_params": "xya"}, {"keypoints": [[1, 2]]}, "at least 3 numbers"),
        ("PadIfNeeded", {"value": (1, 2)}, {}, "2 numbers, but the array has 3 channels"),
        ("PadIfNeeded", {"mask_value": -1}, {"mask": IMAGE}, "does not fit in uint8"),
        ("CropNonEmptyMaskIfExists", {"ignore_channels": [3]}, {"mask": IMAGE}, "ignore_channels"),
        ("RandomCropNearBBox", {}, {"near": [90, 0, 99, 9]}, "overlaps the image"),
        ("MaskDropout", {"image_fill_value": "inpaint"}, {"image": IMAGE / 2, "mask": IMAGE}, "needs a uint8 image"),
    ],
)
def test_bad_samples(name, arguments, sample, message):
    sample = {"image": IMAGE} | sample
    op = make(name, sample.keys() - {"near"}, **arguments)
    with pytest.raises(DataError, match=message):
        run(op, sample)


def test_a_fill_value_that_the_border_does_not_use_warns():
    with pytest.warns(UserWarning, match="mask_value has no effect with border_mode='reflect'"):
        make("PadIfNeeded", ["image"], border_mode="reflect", mask_value=255)
