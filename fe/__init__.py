"""Train deep-learning models as a graph of keyed ops, on PyTorch or TensorFlow."""

import os
from typing import TYPE_CHECKING

from fe._core.imports import lazy_names

if TYPE_CHECKING:
    from fe._core.errors import CheckpointError, CriteriaError, DataError, GraphError, NonFiniteError
    from fe._inference import load
    from fe.estimator import Estimator, enable_deterministic
    from fe.network import Network, build
    from fe.pipeline import Pipeline
    from fe.summary._history import record_history

# TensorFlow would take nearly all of each GPU with the first model, and leave none to Ray's workers on this machine.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "CriteriaError",
    "DataError",
    "Estimator",
    "GraphError",
    "Network",
    "NonFiniteError",
    "Pipeline",
    "build",
    "enable_deterministic",
    "load",
    "record_history",
]

__getattr__ = lazy_names(
    __name__,
    {
        "_core.errors": ["CheckpointError", "CriteriaError", "DataError", "GraphError", "NonFiniteError"],
        "_inference": ["load"],
        "summary._history": ["record_history"],
        "estimator": ["Estimator", "enable_deterministic"],
        "network": ["Network", "build"],
        "pipeline": ["Pipeline"],
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
