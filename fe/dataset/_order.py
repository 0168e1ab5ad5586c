"""The order in which a data set's samples are used."""

from typing import Any, NamedTuple

import numpy as np

from fe._core.seeds import derive


class Permutation:
    """The index of the sample at each position of an endless run through a data set.

    Args:
        size: The number of samples.
        key: Names the shuffle, which differs on each cycle. None keeps the data set's order.
    """

    def __init__(self, size: int, key: int | None) -> None:
        self._size = size
        self._key = key
        self._cycle = -1
        self._shuffled = np.empty(0, np.int64)

    def take(self, start: int, stop: int) -> np.ndarray:
        """The indices at the positions from `start` up to `stop`."""
        if self._key is None or start == stop:
            return np.arange(start, stop) % self._size
        pieces = []
        while start < stop:
            cycle, offset = divmod(start, self._size)
            if cycle != self._cycle:
                self._cycle = cycle
                self._shuffled = np.random.default_rng(derive(self._key, cycle)).permutation(self._size)
            pieces.append(self._shuffled[offset : offset + stop - start])
            start += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def subkey(key: int | None, tag: int | str) -> int | None:
    """The key of another, independent shuffle. No shuffle stays none."""
    return None if key is None else derive(key, tag)


class Picks(NamedTuple):
    """The samples of one batch.

    Attributes:
        picks: Data sets, each with the indices to read from it.
        paired: The data sets give different keys of the same samples, rather than different samples.
        part: Which data set of an InterleaveDataset the batch comes from.
    """

    picks: list[tuple[Any, np.ndarray]]
    paired: bool = False
    part: int = 0
