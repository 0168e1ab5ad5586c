"""The order in which a table that is too large for memory is read.

The row groups are laid end to end, in an order and from a start that the epoch's key decides, and that sequence is cut
into a few lanes. Each lane fills its own slots of every batch, and shuffles its rows within windows of a fixed size.
A worker's share of a batch is a run of slots, so it reads only the lanes behind those, each from front to back. The
number of workers plays no part, and so any number of them make the same batches.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fe._collective import shard_of
from fe._core.seeds import derive


class Stretch(NamedTuple):
    """The rows of one row group from `start` up to `stop`."""

    group: int
    start: int
    stop: int


class Lanes:
    """Which row stands at each position of an epoch.

    Args:
        sizes: The number of rows in each row group.
        batch_size: The size of a whole batch.
        count: The number of lanes, which is at most `batch_size`. One lane with no `key` is the table's own order.
        window: How many rows of a lane are held, and shuffled, at a time.
        key: Names the shuffle. None for none.
    """

    def __init__(self, sizes: Sequence[int], batch_size: int, count: int, window: int, key: int | None) -> None:
        self._batch_size, self._window, self._key = batch_size, window, key
        self._total, self._groups, first = sum(sizes), np.arange(len(sizes)), 0
        if key is not None:
            draws = np.random.default_rng(derive(key, "groups"))
            self._groups, first = draws.permutation(len(sizes)), int(draws.integers(self._total))
        self._edges = np.cumsum([0, *np.asarray(sizes)[self._groups]])
        self._slots = [shard_of(batch_size, lane, count) for lane in range(count)]
        batches, rest = divmod(self._total, batch_size)
        self._lengths = [batches * len(slots) + len(range(slots.start, min(slots.stop, rest))) for slots in self._slots]
        self._starts = (first + np.cumsum([0, *self._lengths])).tolist()

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, slice]]:
        """The positions from `start` up to `stop`, as runs: each a lane, one of its windows, and rows of that."""
        while start < stop:
            batch, slot = divmod(start, self._batch_size)
            lane, slots = next(pair for pair in enumerate(self._slots) if slot in pair[1])
            window, row = divmod(batch * len(slots) + slot - slots.start, self._window)
            count = min(stop - start, slots.stop - slot, self._window - row)
            yield lane, window, slice(row, row + count)
            start += count

    def stretches(self, lane: int, window: int) -> Iterator[Stretch]:
        """Where the rows of a window are stored."""
        place, left = self._starts[lane] + window * self._window, self._size(lane, window)
        while left:
            place %= self._total
            at = int(np.searchsorted(self._edges, place, side="right")) - 1
            start, count = place - int(self._edges[at]), min(left, int(self._edges[at + 1]) - place)
            yield Stretch(int(self._groups[at]), start, start + count)
            place, left = place + count, left - count

    def order(self, lane: int, window: int) -> np.ndarray:
        """For each row of a window, its place among the stored rows."""
        size = self._size(lane, window)
        if self._key is None:
            return np.arange(size)
        return np.random.default_rng(derive(self._key, lane, window)).permutation(size)

    def _size(self, lane: int, window: int) -> int:
        return min(self._window, self._lengths[lane] - window * self._window)
