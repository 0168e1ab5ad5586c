"""Load albumentations without its check for updates, in workers too."""

import os
import sys
from types import ModuleType
from typing import Any

from fe._core.imports import require

_NO_UPDATE_CHECK = "NO_ALBUMENTATIONS_UPDATE"


def load_albumentations(needed_by: str = "This op") -> ModuleType:
    """Import albumentations without its check for updates over the network.

    albumentations imports torch wherever that is installed, and has no setting to prevent it.
    """
    if sys.modules.get("albumentations"):
        return require("albumentations", "albumentations", needed_by)
    before = os.environ.get(_NO_UPDATE_CHECK)
    os.environ[_NO_UPDATE_CHECK] = "1"
    try:
        return require("albumentations", "albumentations", needed_by)
    finally:
        if before is None:
            del os.environ[_NO_UPDATE_CHECK]
        else:
            os.environ[_NO_UPDATE_CHECK] = before


class Portable:
    """Holds a transform, so that a process which unpickles it imports albumentations through `load_albumentations`."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def __reduce__(self) -> tuple[Any, ...]:
        # The callable runs before the state is unpickled.
        return _empty_portable, (), {"transform": self.transform}


def _empty_portable() -> Portable:
    load_albumentations()
    return Portable(None)
