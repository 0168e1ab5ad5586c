"""Ops on framework tensors, for a Network."""

from fe._core.imports import lazy_names
from fe.op.tensorop.image import Normalize, Resize3D
from fe.op.tensorop.prediction import Argmax, Average, Gather, Sigmoid, Softmax, UnHadamard
from fe.op.tensorop.shape import Permute, Reshape
from fe.op.tensorop.tensorop import Delete, LambdaOp, TensorOp

__all__ = [
    "Argmax",
    "Average",
    "Delete",
    "Gather",
    "LambdaOp",
    "Normalize",
    "Permute",
    "Reshape",
    "Resize3D",
    "Sigmoid",
    "Softmax",
    "TensorOp",
    "UnHadamard",
]
__getattr__ = lazy_names(__name__)
