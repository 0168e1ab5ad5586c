"""Random numbers for ops and data sets, as a function of each sample's position."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from fe._core.seeds import SampleRandom, host_rng_kept
from fe.op.numpyop._generators import OwnGenerator


class LazyRandom(SampleRandom):
    """The streams of `count` samples, which cost nothing until an op draws from them."""

    def __init__(self, make: Callable[[], SampleRandom], count: int) -> None:
        self._factory = make
        self._count = count
        self._calls = 0

    @cached_property
    def keys(self) -> np.ndarray:  # type: ignore[override]
        return self._factory().keys

    def __len__(self) -> int:
        return self._count


@contextmanager
def seeding(own: Iterable[OwnGenerator] = ()) -> Iterator[Callable[..., None]]:
    """Yield a function that seeds the generators which users' code draws from, and restore them afterwards.

    Those are `random`, `np.random` and, if it is loaded, torch's, which the transforms of torch data sets use. Those in
    `own` are seeded too, by the function's second argument if it gets one.
    """
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    saved = None if generator is None else generator.get_state()
    states = [(item, item.get_state()) for item in own]

    def seed(key: int, own_key: int | None = None) -> None:
        random.seed(key)
        np.random.seed(key >> 32)
        if generator is not None:
            generator.manual_seed(key)
        for item, _ in states:
            item.seed(key if own_key is None else own_key)

    try:
        with host_rng_kept():
            yield seed
    finally:
        if generator is not None:
            generator.set_state(saved)
        for item, state in states:
            item.set_state(state)
