"""The order in which a table that is too large for memory is read.

A group is a run of rows that is read from front to back: a row group, a block of a file, or a whole compressed file.
The groups are laid end to end, in an order and from a start that the pass's key decides, and that sequence is cut
into a few lanes. Each lane fills its own slots of every batch, and shuffles its rows within windows of a fixed size.
A worker's share of a batch is a run of slots, so it reads only the lanes behind those, each from front to back. The
number of workers plays no part, and so any number of them make the same batches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fe._collective import shard_of
from fe._core.seeds import derive


class Stretch(NamedTuple):
    """The rows of one group from `start` up to `stop`."""

    group: int
    start: int
    stop: int


class ShardOrder:
    """Which row stands at each position of a pass.

    Args:
        sizes: The number of rows in each group.
        batch_size: The size of a whole batch.
        count: The number of lanes, which is at most `batch_size`. One lane with no `key` is the table's own order.
        window: How many rows of a lane are held, and shuffled, at a time.
        key: Names the shuffle. None for none.
    """

    def __init__(self, sizes: np.ndarray, batch_size: int, count: int, window: int, key: int | None) -> None:
        self.lanes, self.shuffles = count, key is not None
        self._batch_size, self._window, self._key = batch_size, window, key
        self._total, self._groups, first = int(sizes.sum()), np.arange(len(sizes)), 0
        if key is not None:
            draws = np.random.default_rng(derive(key, "groups"))
            self._groups, first = draws.permutation(len(sizes)), int(draws.integers(self._total))
        self._edges = np.concatenate([[0], np.cumsum(sizes[self._groups])])
        self._slots = [shard_of(batch_size, lane, count) for lane in range(count)]
        self._lane_of = [lane for lane, slots in enumerate(self._slots) for _ in slots]
        batches, rest = divmod(self._total, batch_size)
        self._lengths = [batches * len(slots) + len(range(slots.start, min(slots.stop, rest))) for slots in self._slots]
        self._starts = (first + np.cumsum([0, *self._lengths])).tolist()

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, slice]]:
        """The positions from `start` up to `stop`, as runs: each a lane, one of its windows, and rows of that."""
        while start < stop:
            batch, slot = divmod(start, self._batch_size)
            slots = self._slots[lane := self._lane_of[slot]]
            window, row = divmod(batch * len(slots) + slot - slots.start, self._window)
            count = min(stop - start, self._window - row)
            count = min(count, slots.stop - slot) if len(self._slots) > 1 else count
            yield lane, window, slice(row, row + count)
            start += count

    def runs(self, start: int, stop: int) -> list[tuple[int, int, slice]]:
        """Like `pieces`, with one run for each lane. Empty unless these are whole batches from one window of each."""
        (first, offset), (batches, rest) = divmod(start, self._batch_size), divmod(stop - start, self._batch_size)
        runs = []
        for lane, slots in enumerate(self._slots):
            window, row = divmod(first * len(slots), self._window)
            if offset or rest or row + batches * len(slots) > self._window:
                return []
            runs.append((lane, window, slice(row, row + batches * len(slots))))
        return runs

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

    def stored_at(self, position: int) -> tuple[int, int]:
        """The group of the row at a position, and its place in that."""
        lane, window, rows = next(self.pieces(position, position + 1))
        place = (self._starts[lane] + window * self._window + int(self.order(lane, window)[rows.start])) % self._total
        at = int(np.searchsorted(self._edges, place, side="right")) - 1
        return int(self._groups[at]), place - int(self._edges[at])

    def has_window(self, lane: int, window: int) -> bool:
        return self._size(lane, window) > 0

    def _size(self, lane: int, window: int) -> int:
        return min(self._window, self._lengths[lane] - window * self._window)
