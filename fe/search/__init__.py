"""Search for the best hyperparameters."""

from fe._core.imports import lazy_names
from fe.search.golden_section import GoldenSection
from fe.search.grid_search import GridSearch
from fe.search.optuna_search import OptunaSearch, PruneTrial
from fe.search.search import Search

__all__ = ["GoldenSection", "GridSearch", "OptunaSearch", "PruneTrial", "Search"]
__getattr__ = lazy_names(__name__)
