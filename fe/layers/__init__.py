"""Layers that a framework lacks, in `pytorch` and `tensorflow`."""

from fe._core.imports import lazy_names

__getattr__ = lazy_names(__name__)
