"""Layers for torch models."""

from fe._core.imports import require

require("torch", "torch", __name__)

from fe.layers.pytorch.cropping import Cropping2D  # noqa: E402
from fe.layers.pytorch.hadamard import HadamardCode  # noqa: E402

__all__ = ["Cropping2D", "HadamardCode"]
