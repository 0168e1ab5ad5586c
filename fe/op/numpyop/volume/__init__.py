"""Ops on medical volumes. An image has the shape (X, Y, Z, C), a mask (X, Y, Z), and each has a `<key>_geometry`."""

from typing import TYPE_CHECKING

from fe._core.imports import lazy_names

if TYPE_CHECKING:
    from fe.op.numpyop.volume._grid import Grid
    from fe.op.numpyop.volume.augment import RandomCropByLabel, RandomFlip3D, RandomRotate3D, RandomRotate90In3D
    from fe.op.numpyop.volume.prepare import Orientation, Spacing, Window
    from fe.op.numpyop.volume.read import ReadVolume
    from fe.op.numpyop.volume.restore import RestoreLabels

__all__ = [
    "Grid",
    "Orientation",
    "RandomCropByLabel",
    "RandomFlip3D",
    "RandomRotate3D",
    "RandomRotate90In3D",
    "ReadVolume",
    "RestoreLabels",
    "Spacing",
    "Window",
]

__getattr__ = lazy_names(
    __name__,
    {
        "_grid": ["Grid"],
        "augment": ["RandomCropByLabel", "RandomFlip3D", "RandomRotate3D", "RandomRotate90In3D"],
        "prepare": ["Orientation", "Spacing", "Window"],
        "read": ["ReadVolume"],
        "restore": ["RestoreLabels"],
    },
)
