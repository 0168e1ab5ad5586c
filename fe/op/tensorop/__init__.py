"""Ops on framework tensors, for a Network."""

from fe._core.imports import lazy_names
from fe.op.tensorop.tensorop import Delete, LambdaOp, TensorOp

__all__ = ["Delete", "LambdaOp", "TensorOp"]
__getattr__ = lazy_names(__name__)
