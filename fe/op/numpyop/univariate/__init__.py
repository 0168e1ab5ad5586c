"""Ops that transform each of their keys on its own. The keys of one op get the same random parameters."""

from fe.op.numpyop.univariate.adaptation import FDA, HistogramMatching, PixelDistributionAdaptation
from fe.op.numpyop.univariate.affine import ShearX, ShearY, TranslateX, TranslateY
from fe.op.numpyop.univariate.blur import Blur, Defocus, GaussianBlur, MedianBlur, MotionBlur, ZoomBlur
from fe.op.numpyop.univariate.color import ChannelShuffle, HueSaturationValue, RGBShift, ToGray, ToSepia
from fe.op.numpyop.univariate.enhance import (
    Brightness,
    Color,
    ColorJitter,
    Contrast,
    RandomBrightnessContrast,
    Sharpness,
)
from fe.op.numpyop.univariate.label import Calibrate, Hadamard, Onehot
from fe.op.numpyop.univariate.noise import Downscale, GaussianNoise, ImageCompression, ISONoise, MultiplicativeNoise
from fe.op.numpyop.univariate.occlusion import ChannelDropout, CoarseDropout, RandomShapes
from fe.op.numpyop.univariate.read_image import ReadImage
from fe.op.numpyop.univariate.rua import RUA
from fe.op.numpyop.univariate.scale import Binarize, FromFloat, Minmax, Normalize, ToFloat
from fe.op.numpyop.univariate.shape import ChannelTranspose, ExpandDims, Reshape, ToArray
from fe.op.numpyop.univariate.text import PadSequence, Tokenize, WordtoId
from fe.op.numpyop.univariate.threshold import Threshold
from fe.op.numpyop.univariate.tone import CLAHE, AutoContrast, Equalize, InvertImg, Posterize, RandomGamma, Solarize
from fe.op.numpyop.univariate.weather import RandomFog, RandomRain, RandomShadow, RandomSnow, RandomSunFlare

__all__ = [
    "CLAHE",
    "FDA",
    "RUA",
    "AutoContrast",
    "Binarize",
    "Blur",
    "Brightness",
    "Calibrate",
    "ChannelDropout",
    "ChannelShuffle",
    "ChannelTranspose",
    "CoarseDropout",
    "Color",
    "ColorJitter",
    "Contrast",
    "Defocus",
    "Downscale",
    "Equalize",
    "ExpandDims",
    "FromFloat",
    "GaussianBlur",
    "GaussianNoise",
    "Hadamard",
    "HistogramMatching",
    "HueSaturationValue",
    "ISONoise",
    "ImageCompression",
    "InvertImg",
    "MedianBlur",
    "Minmax",
    "MotionBlur",
    "MultiplicativeNoise",
    "Normalize",
    "Onehot",
    "PadSequence",
    "PixelDistributionAdaptation",
    "Posterize",
    "RGBShift",
    "RandomBrightnessContrast",
    "RandomFog",
    "RandomGamma",
    "RandomRain",
    "RandomShadow",
    "RandomShapes",
    "RandomSnow",
    "RandomSunFlare",
    "ReadImage",
    "Reshape",
    "Sharpness",
    "ShearX",
    "ShearY",
    "Solarize",
    "Threshold",
    "ToArray",
    "ToFloat",
    "ToGray",
    "ToSepia",
    "Tokenize",
    "TranslateX",
    "TranslateY",
    "WordtoId",
    "ZoomBlur",
]
