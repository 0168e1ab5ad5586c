"""`Network(compile=True)` on torch: a step is run on tensors without values, and what it did becomes graphs.

This package is the framework's `Capturing`.
"""

from fe.backend._torch.capture.inductor import check_compiler
from fe.backend._torch.capture.models import ModelGraphs as for_models
from fe.backend._torch.capture.nests import split
from fe.backend._torch.capture.program import capture

__all__ = ["capture", "check_compiler", "for_models", "split"]
