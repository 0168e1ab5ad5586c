"""Ops that transform each of their keys on its own."""

from fe.op.numpyop.univariate.scale import Minmax
from fe.op.numpyop.univariate.shape import ExpandDims

__all__ = ["ExpandDims", "Minmax"]
