"""Helpers for scripts, ops and traces."""

from fe._core.data import Data
from fe._core.keys import to_list, to_set
from fe._core.nest import get_batch_size
from fe.backend._dispatch import to_number
from fe.backend._input_spec import FeInputSpec

__all__ = ["Data", "FeInputSpec", "get_batch_size", "to_list", "to_number", "to_set"]
