"""The history and the state of a run."""

from fe._core.imports import lazy_names
from fe.summary._lr_sweep import LRSweep
from fe.summary.summary import Summary, ValWithError, average_summaries
from fe.summary.system import System

__all__ = ["LRSweep", "Summary", "System", "ValWithError", "average_summaries"]
__getattr__ = lazy_names(__name__)
