"""Load albumentations quietly, and run its transforms repeatably."""

import os
import sys
from types import ModuleType
from typing import Any

from fe._core.imports import require
from fe._core.seeds import SampleRandom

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


def apply_seeded(transform: Any, rng: SampleRandom, **targets: Any) -> dict[str, Any]:
    """Call a transform or a Compose on one sample's `targets`, such as `image=` and `mask=`, seeded by one draw.

    Calls that are each given a fresh `rng[:]` get the same random parameters.
    """
    transform.set_random_seed(int(rng.bits()[0]))
    return transform(**targets)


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
