"""Ready-made models, in `pytorch` and `tensorflow`. Each has the same structure on both."""

from fe._core.imports import lazy_names

__getattr__ = lazy_names(__name__)
