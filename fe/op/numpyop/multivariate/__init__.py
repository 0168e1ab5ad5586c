"""Ops that move an image together with its masks, boxes and keypoints."""

from fe.op.numpyop.multivariate.affine import Affine, Rotate, ShiftScaleRotate
from fe.op.numpyop.multivariate.albumentation import Albumentation
from fe.op.numpyop.multivariate.crop import CenterCrop, Crop, RandomCrop, RandomCropFromBorders
from fe.op.numpyop.multivariate.distortion import ElasticTransform, GridDistortion, OpticalDistortion
from fe.op.numpyop.multivariate.flip import Flip, HorizontalFlip, RandomRotate90, Transpose, VerticalFlip
from fe.op.numpyop.multivariate.guided_crop import (
    BBoxSafeRandomCrop,
    CropNonEmptyMaskIfExists,
    RandomCropNearBBox,
    RandomSizedBBoxSafeCrop,
)
from fe.op.numpyop.multivariate.pad import CropAndPad, PadIfNeeded
from fe.op.numpyop.multivariate.read_mat import ReadMat
from fe.op.numpyop.multivariate.regions import MaskDropout, RandomGridShuffle
from fe.op.numpyop.multivariate.resize import LongestMaxSize, RandomScale, Resize, SmallestMaxSize
from fe.op.numpyop.multivariate.resized_crop import RandomResizedCrop, RandomSizedCrop

__all__ = [
    "Affine",
    "Albumentation",
    "BBoxSafeRandomCrop",
    "CenterCrop",
    "Crop",
    "CropAndPad",
    "CropNonEmptyMaskIfExists",
    "ElasticTransform",
    "Flip",
    "GridDistortion",
    "HorizontalFlip",
    "LongestMaxSize",
    "MaskDropout",
    "OpticalDistortion",
    "PadIfNeeded",
    "RandomCrop",
    "RandomCropFromBorders",
    "RandomCropNearBBox",
    "RandomGridShuffle",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomScale",
    "RandomSizedBBoxSafeCrop",
    "RandomSizedCrop",
    "ReadMat",
    "Resize",
    "Rotate",
    "ShiftScaleRotate",
    "SmallestMaxSize",
    "Transpose",
    "VerticalFlip",
]
