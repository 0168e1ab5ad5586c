"""From a trained model to its use: predict, export and load."""

from typing import TYPE_CHECKING

from fe._core.imports import lazy_names

if TYPE_CHECKING:
    from fe._inference.bundle import load
    from fe._inference.exporter import export
    from fe._inference.predictor import Predictor
    from fe._inference.results import Predictions

__all__ = ["Predictions", "Predictor", "export", "load"]

__getattr__ = lazy_names(
    __name__,
    {"bundle": ["load"], "exporter": ["export"], "predictor": ["Predictor"], "results": ["Predictions"]},
)
