"""Run the same Estimator on several workers."""

from typing import TYPE_CHECKING

from fe._core.imports import lazy_names

if TYPE_CHECKING:
    from fe._collective import Group
    from fe._engine.job import Job
    from fe._engine.strategy import Strategy
    from fe.backend._placement import Placement
    from fe.distribute._ray import Ray
    from fe.distribute._torchrun import Torchrun
    from fe.distribute.torch_estimator import TorchEstimator

__all__ = ["Group", "Job", "Placement", "Ray", "Strategy", "TorchEstimator", "Torchrun"]

__getattr__ = lazy_names(
    __name__,
    {
        "_strategy": ["Group", "Job", "Placement", "Strategy"],
        "_ray": ["Ray"],
        "_torchrun": ["Torchrun"],
        "torch_estimator": ["TorchEstimator"],
    },
)
