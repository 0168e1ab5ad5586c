"""Ops on NumPy data, for a Pipeline or a Network's `pops`."""

from fe._core.imports import lazy_names
from fe.op.numpyop._run import forward_numpyop
from fe.op.numpyop.columns import Columns
from fe.op.numpyop.meta.cache import Cache
from fe.op.numpyop.numpyop import Batch, Delete, LambdaOp, NumpyOp, RemoveIf

__all__ = ["Batch", "Cache", "Columns", "Delete", "LambdaOp", "NumpyOp", "RemoveIf", "forward_numpyop"]
__getattr__ = lazy_names(__name__)
