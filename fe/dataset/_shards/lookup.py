"""Rows of shards by their indices, for all that is not a pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe.dataset._shards.catalog import Contents
from fe.dataset._shards.columns import joined
from fe.dataset._shards.format import Format
from fe.dataset._shards.order import ShardOrder
from fe.dataset._shards.reader import Lane, Window, handed_out

_JUMPS = 200


class Lookup:
    """Holds the windows of `rows` stored rows that were used last, up to `count` of them."""

    def __init__(self, kind: Format, contents: Contents, keys: Iterable[str], rows: int, count: int) -> None:
        self._rows, self._count, self._name = rows, count, contents.shards[0].file.shown
        order = ShardOrder(contents.sizes, 1, 1, rows, None)
        self._lane = Lane(kind, contents, kind.wanted(contents.types, set(keys)), order, 0)
        self._windows: dict[int, Window] = {}
        self._last = self._jumps = 0

    def take(self, indices: np.ndarray) -> dict[str, Any] | DataError:
        """The columns of the rows at `indices`, or the error of one that is damaged."""
        by_place = np.argsort(indices, kind="stable")
        numbers, rows = np.divmod(indices[by_place], self._rows)
        parts = []
        for number in np.unique(numbers).tolist():
            window, wanted = self._window(number), rows[numbers == number]
            for row in np.intersect1d(wanted, window.damaged)[:1].tolist():
                return DataError(window.faults[row])
            wanted = wanted - np.searchsorted(window.damaged, wanted)
            parts.append({key: values[wanted] for key, values in window.arrays.items()})
        back = np.argsort(by_place)
        return {key: handed_out(joined([part[key] for part in parts])[back]) for key in parts[0]}

    def _window(self, number: int) -> Window:
        if (window := self._windows.pop(number, None)) is None:
            if len(self._windows) >= self._count:
                del self._windows[next(iter(self._windows))]
                self._jumps += number < self._last
                if self._jumps == _JUMPS:
                    warn(
                        f"The rows of {self._name} and its like are picked one by one, which is slow. Give the "
                        "ShardedDataset to the Pipeline as it is, with other shards for evaluation, or raise its "
                        "buffer_bytes to hold them all."
                    )
            window, self._last = self._lane.window(number), number
        self._windows[number] = window
        return window
