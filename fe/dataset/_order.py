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


class Balanced:
    """Like `Permutation`, in rounds that hold one sample of each class. A class repeats none until it has used all.

    Args:
        codes: For each sample, a number that stands for its class.
        key: Names the shuffle. With None, the classes take turns in order.
        cycles: How many cycles came before. Unshuffled, a large class goes on from where those left it.
    """

    def __init__(self, codes: np.ndarray, key: int | None, cycles: int) -> None:
        counts = np.unique(codes, return_counts=True)[1]
        self._members = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
        self._orders = [Permutation(len(rows), subkey(key, number)) for number, rows in enumerate(self._members)]
        self._rounds = -(-len(codes) // len(counts))
        self._key, self._before = key, cycles if key is None else 0
        self._cycle = -1
        self._rows = np.empty(0, np.int64)

    def take(self, start: int, stop: int) -> np.ndarray:
        """The indices at the positions from `start` up to `stop`."""
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            cycle, offset = divmod(start, self._rounds * len(self._members))
            if cycle != self._cycle:
                self._cycle, self._rows = cycle, self._lay_out(cycle)
            pieces.append(self._rows[offset : offset + stop - start])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def _lay_out(self, cycle: int) -> np.ndarray:
        first = (self._before + cycle) * self._rounds
        classes = zip(self._members, self._orders, strict=True)
        rounds = np.stack([rows[order.take(first, first + self._rounds)] for rows, order in classes], axis=1)
        if self._key is not None:
            rounds = np.random.default_rng(derive(self._key, "rounds", cycle)).permuted(rounds, axis=1)
        return rounds.ravel()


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
