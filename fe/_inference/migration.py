"""Read a bundle of an earlier format, so that it predicts what it did when it was written."""

import inspect
from collections.abc import Mapping
from typing import Any

import cv2

from fe.op.numpyop.multivariate import (
    ElasticTransform,
    GridDistortion,
    OpticalDistortion,
    PadIfNeeded,
    Rotate,
    ShiftScaleRotate,
)
from fe.op.numpyop.univariate import ReadImage
from fe.op.tensorop import Normalize
from fe.slicer import SlidingSlicer

_BORDERED = (PadIfNeeded, Rotate, ShiftScaleRotate, ElasticTransform, GridDistortion, OpticalDistortion)
_FORMAT_1_DEFAULTS: dict[type, dict[str, Any]] = {
    ReadImage: {"lossy": True},
    SlidingSlicer: {"pad_mode": "drop"},
    Normalize: {"channel_axis": -1},
    **{kind: {"border_mode": cv2.BORDER_REFLECT_101} for kind in _BORDERED},
}
"""The defaults of format 1 that are different today. A bundle holds only the arguments that were passed."""


def upgraded(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest with all the fields of the current format."""
    if int(manifest["format_version"]) > 1:
        return dict(manifest)
    return {**manifest, "readings": {"$": "dict", "items": []}, "pads": True}


def arguments_of_format_1(kind: type, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments with which `kind` acts as it did in format 1."""
    names = list(inspect.signature(kind).parameters)
    defaults = next((defaults for base, defaults in _FORMAT_1_DEFAULTS.items() if issubclass(kind, base)), {})
    return {name: value for name, value in defaults.items() if name in names[len(args) :]} | kwargs
