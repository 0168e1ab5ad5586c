"""The run's seed, and random numbers that are a pure function of a sample's place in the run."""

import hashlib
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_seed: int | None = None

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def set_seed(seed: int | None) -> None:
    """Make `seed` the run's seed, and seed `random` and `np.random` with it. None forgets it."""
    global _seed
    _seed = seed
    set_host_seed(seed)


def set_host_seed(seed: int | None) -> None:
    """Seed `random` and `np.random`."""
    random.seed(seed)
    np.random.seed(None if seed is None else seed % 2**32)


def get_seed() -> int | None:
    """The seed given to `enable_deterministic`, if any."""
    return _seed


def fresh_seed() -> int:
    """A seed for a new generator. After `enable_deterministic`, a script gets the same ones on every run."""
    return random.getrandbits(63)


def derive(*parts: int | str) -> int:
    """A 64-bit key that depends on `parts` alone, in any process."""
    text = "\0".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def host_rng_state() -> dict[str, Any]:
    """The state of `random` and `np.random`, as plain data."""
    version, words, gauss = random.getstate()
    return {"python": [version, np.array(words, np.uint32), gauss], "numpy": np.random.get_state(legacy=False)}


def set_host_rng_state(state: Mapping[str, Any]) -> None:
    """Go back to what `host_rng_state` returned."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])


@contextmanager
def host_rng_kept() -> Iterator[None]:
    """Put `random` and `np.random` back as they were, whatever the block draws or seeds."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64, a bijection on uint64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class SampleRandom:
    """A counter-based generator with one stream per sample, which draws for a whole batch at once.

    Every method returns an array of shape `(len(self), *size)`. A row depends only on that sample's key, on how many
    calls came before, and on `size`. So an op gives a sample the same values in any batch, provided that the number
    of calls and their sizes do not depend on the other samples. Bounds broadcast against the result.
    """

    def __init__(self, keys: np.ndarray, calls: int = 0) -> None:
        self.keys = keys
        self._calls = calls

    @classmethod
    def at(cls, key: int, positions: ArrayLike) -> "SampleRandom":
        """The streams of the samples at `positions` of the sequence named by `key`, which comes from `derive`."""
        return cls(_mix(np.uint64(key) + _GOLDEN * (np.asarray(positions, np.uint64) + np.uint64(1))))

    @classmethod
    def of(cls, state: Mapping[str, Any], count: int) -> "SampleRandom":
        """The generator that an op was handed for `count` samples. An op called directly draws from `np.random`."""
        rng = state.get("_rng")
        if rng is not None and len(rng) == count:
            return rng
        return cls(np.random.randint(0, 2**64, size=count, dtype=np.uint64))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | np.ndarray | Sequence[int]) -> "SampleRandom":
        """The streams of some of the samples, from where they stand now."""
        return SampleRandom(self.keys[rows], self._calls)

    def fork(self, *tag: int | str) -> "SampleRandom":
        """Independent streams for the same samples: one set per op, or per pass of a loop."""
        return SampleRandom(_mix(self.keys ^ np.uint64(derive(*tag))))

    def bits(self, size: int | tuple[int, ...] = ()) -> np.ndarray:
        """Uniform uint64 values."""
        shape = (size,) if isinstance(size, int) else size
        self._calls += 1
        counters = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(self._calls << 40)
        return _mix(self.keys[:, None] + _GOLDEN * counters).reshape(len(self), *shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: int | tuple[int, ...] = ()) -> np.ndarray:
        """float64 values in `[low, high)`."""
        return low + (high - low) * ((self.bits(size) >> np.uint64(11)) * 2.0**-53)

    def integers(self, low: Any, high: Any, size: int | tuple[int, ...] = ()) -> np.ndarray:
        """int64 values in `[low, high)`."""
        return low + (self.uniform(size=size) * (high - low)).astype(np.int64)

    def generators(self) -> list[np.random.Generator]:
        """A NumPy generator per sample, for draws whose number or size differs between samples."""
        return [np.random.default_rng(seed) for seed in self.bits().tolist()]
