"""Random numbers for ops and data sets, as a function of each sample's position."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from fe._core.seeds import SampleRandom, host_rng_kept


class LazyRandom(SampleRandom):
    """The streams of `count` samples, which cost nothing until an op draws from them."""

    def __init__(self, make: Callable[[], SampleRandom], count: int) -> None:
        self._make = make
        self._count = count
        self._calls = 0

    @cached_property
    def keys(self) -> np.ndarray:  # type: ignore[override]
        return self._make().keys

    def __len__(self) -> int:
        return self._count


@contextmanager
def seeding() -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds the global generators which users' code draws from, and restore them afterwards.

    Those are `random`, `np.random` and, if it is loaded, torch's, which the transforms of torch data sets use.
    """
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    saved = None if generator is None else generator.get_state()

    def seed(key: int) -> None:
        random.seed(key)
        np.random.seed(key >> 32)
        if generator is not None:
            generator.manual_seed(key)

    try:
        with host_rng_kept():
            yield seed
    finally:
        if generator is not None:
            generator.set_state(saved)
