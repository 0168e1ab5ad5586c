"""Ops read keys and write keys: NumpyOps in a Pipeline, TensorOps in a Network."""

from fe._core.imports import lazy_names
from fe.op.op import Op

__all__ = ["Op"]
__getattr__ = lazy_names(__name__)
