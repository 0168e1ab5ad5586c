"""From a trained model to its use: predict, export and load."""

from typing import TYPE_CHECKING

from fe._core.imports import lazy_names

if TYPE_CHECKING:
    from fe._inference.bundle import Bundle, load
    from fe._inference.exporter import export
    from fe._inference.predictor import Predictor
    from fe._inference.results import Predictions

__all__ = ["Bundle", "Predictions", "Predictor", "export", "load"]

__getattr__ = lazy_names(
    __name__,
    {"bundle": ["Bundle", "load"], "exporter": ["export"], "predictor": ["Predictor"], "results": ["Predictions"]},
)
