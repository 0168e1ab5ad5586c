"""Traces run between steps: metrics, schedules, savers and logs."""

from fe._core.imports import lazy_names
from fe.trace.trace import Trace

__all__ = ["Trace"]
__getattr__ = lazy_names(__name__)
