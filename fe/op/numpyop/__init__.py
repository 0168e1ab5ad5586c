"""Ops on NumPy data, for a Pipeline or a Network's `pops`."""

from fe._core.imports import lazy_names
from fe.op.numpyop.numpyop import NumpyOp

__all__ = ["NumpyOp"]
__getattr__ = lazy_names(__name__)
