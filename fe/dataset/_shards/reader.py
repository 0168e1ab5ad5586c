"""One pass over shards. A row depends only on the order and its position, so a position is all that a resume needs."""

import functools
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fe._core.errors import DataError
from fe.dataset._shards.catalog import Contents
from fe.dataset._shards.columns import Arrays, joined
from fe.dataset._shards.format import Chunk, Format, Types
from fe.dataset._shards.index import ROWS
from fe.dataset._shards.order import ShardOrder, Stretch
from fe.dataset.source import Samples, Shard
from fe.op.numpyop._block import own

_LOST_ROWS = 4096


class Window(NamedTuple):
    """The rows of a lane that are held at a time, in the order in which they are used. The fields are a Chunk's."""

    arrays: Arrays
    faults: dict[int, str]
    damaged: np.ndarray
    """The keys of `faults`, sorted."""

    def part(self, rows: slice) -> tuple[slice, list[int]]:
        """Where the good ones of `rows` are in the arrays, and the damaged ones."""
        before, through = np.searchsorted(self.damaged, (rows.start, rows.stop)).tolist()
        return slice(rows.start - before, rows.stop - through), self.damaged[before:through].tolist()


class Lane:
    """Reads the windows of one lane. It goes on inside a group from where the last window ended."""

    def __init__(self, kind: Format, contents: Contents, types: Types, order: ShardOrder, lane: int) -> None:
        self._format, self._contents, self._types, self._order, self._lane = kind, contents, types, order, lane
        self._chunks: Generator[Chunk, None, None] | None = None
        self._group, self._place, self._chunk = -1, 0, Chunk(0, {})

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._chunks, self._group, self._chunk = None, -1, Chunk(0, {})

    def window(self, number: int) -> Window:
        parts: list[Arrays] = []
        faults, size = dict[int, str](), 0
        try:
            for stretch in self._order.stretches(self._lane, number):
                for chunk in self._read(stretch):
                    parts += [chunk.arrays] * (chunk.size > len(chunk.faults))
                    faults |= {size + place: fault for place, fault in chunk.faults.items()}
                    size += chunk.size
        except BaseException:
            self.close()
            raise
        places, damaged = self._order.order(self._lane, number), np.zeros(0, np.int64)
        if faults:
            is_good = ~np.isin(np.arange(size), list(faults))
            damaged = np.flatnonzero(~is_good[places])
            faults = dict(zip(damaged.tolist(), map(faults.__getitem__, places[damaged].tolist()), strict=True))
            places = (np.cumsum(is_good) - 1)[places[is_good[places]]]
        keys = list(parts[0]) if parts else []
        arrays = {key: joined([part.pop(key) for part in parts]) for key in keys}
        for key in keys * self._order.shuffles:
            arrays[key] = arrays[key].take(places, axis=0)
        return Window(arrays, faults, damaged)

    def _read(self, stretch: Stretch) -> Iterator[Chunk]:
        group, start, stop = stretch
        if group != self._group or start < self._place:
            self._open(group, start)
        shown = self._contents.shards[self._contents.places[group, 0]].file.shown
        while start < stop:
            while self._place + self._chunk.size <= start:
                self._place += self._chunk.size
                self._chunk = next(self._chunks)  # type: ignore[arg-type]
            size, arrays, faults = self._chunk
            first, last = start - self._place, min(stop - self._place, size)
            inside = {place - first: f"{shown}{fault}." for place, fault in faults.items() if first <= place < last}
            before = sum(place < first for place in faults)
            rows = slice(first - before, last - before - len(inside))
            yield Chunk(last - first, {key: values[rows] for key, values in arrays.items()}, inside)
            start += last - first
        if stop == self._contents.sizes[group]:
            self.close()

    def _open(self, group: int, start: int) -> None:
        """Get ready to read a group, from the block that holds its row `start`."""
        self.close()
        number, first, stop = self._contents.places[group].tolist()
        shard, self._group = self._contents.shards[number], group
        if shard.facts.damage:
            self._place, self._chunks = start, _lost(shard.facts.damage)
            return
        edges = np.cumsum([0, *shard.facts.blocks[first:stop, ROWS]])
        passed = int(np.searchsorted(edges, start, side="right")) - 1
        self._place, self._chunks = (
            int(edges[passed]),
            self._format.read(shard, range(first + passed, stop), self._types),
        )


def _lost(damage: str) -> Generator[Chunk, None, None]:
    while True:
        yield Chunk(_LOST_ROWS, {}, dict.fromkeys(range(_LOST_ROWS), damage))


def handed_out(values: np.ndarray) -> np.ndarray | list[Any]:
    """A new array as a column of samples, which shares no memory with a window."""
    return list(map(own, values)) if values.dtype.kind == "O" else values


class ShardReader:
    """Gives one rank its rows of a pass, and reads only the lanes that those come from.

    Of remote shards, each lane's next window is fetched in a thread while the present one is used.
    """

    def __init__(self, kind: Format, contents: Contents, order: ShardOrder, shard: Shard) -> None:
        self._contents, self._order, self._shard = contents, order, shard
        types = kind.wanted(contents.types, shard.keys)
        self._lanes = [Lane(kind, contents, types, order, lane) for lane in range(order.lanes)]
        self._held: dict[int, tuple[int, Window]] = {}
        self._ahead: dict[int, tuple[int, Future[Window]]] = {}
        self._pool = ThreadPoolExecutor(order.lanes) if contents.shards[0].file.is_remote else None
        self._position, self._total = 0, contents.rows

    def read(self, count: int) -> Samples | None:
        if (count := min(count, self._total - self._position)) <= 0:
            return None
        rows = self._shard.rows(count)
        start, done, failed = self._position + rows.start, 0, dict[int, DataError]()
        locate = functools.partial(self._locate, start)
        runs = self._order.runs(start, start + len(rows)) if len(rows) > self._shard.batch_size else []
        pieces = runs or list(self._order.pieces(start, start + len(rows)))
        if self._pool:
            for lane, number, _ in pieces:
                self._fetch(lane, self._held[lane][0] + 1 if lane in self._held else number)
        if runs:
            if (whole := self._whole_batches(runs, count // self._shard.batch_size)) is not None:
                self._position += count
                return Samples(whole, count, {}, locate)
            pieces = list(self._order.pieces(start, start + len(rows)))
        parts: list[tuple[Arrays, slice]] = []
        for lane, number, part in pieces:
            window, good = self._window(lane, number), part
            if window.faults:
                good, damaged = window.part(part)
                failed |= {done + row - part.start: DataError(window.faults[row]) for row in damaged}
            if good.stop > good.start:
                parts.append((window.arrays, good))
            done += part.stop - part.start
        columns: dict[str, Any] = {}
        for key in next((arrays for arrays, _ in parts), {}):
            columns[key] = handed_out(joined([arrays[key][good] for arrays, good in parts]))
        self._position += count
        return Samples(columns, count, failed, locate)

    def _locate(self, start: int, place: int) -> tuple[int, str]:
        return self._contents.locate(*self._order.stored_at(start + place))

    def _whole_batches(self, runs: list[tuple[int, int, slice]], batches: int) -> dict[str, Any] | None:
        """The columns of several batches, with one copy from each lane. None if some rows are damaged or irregular."""
        windows = [self._window(lane, number) for lane, number, _ in runs]
        if any(window.faults for window in windows):
            return None
        columns = {}
        for key in windows[0].arrays:
            parts = [window.arrays[key][rows] for window, (_, _, rows) in zip(windows, runs, strict=True)]
            if len({(part.dtype, part.shape[1:]) for part in parts}) > 1:
                return None
            shape = parts[0].shape[1:]
            values = np.concatenate([part.reshape(batches, len(part) // batches, *shape) for part in parts], axis=1)
            columns[key] = handed_out(values.reshape(batches * values.shape[1], *shape))
        return columns

    def skip(self, batches: int) -> int:
        size = self._shard.batch_size
        rows = size * min(batches, max(self._total - self._position - 1, 0) // size)
        self._position += rows
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position = int(state["position"])

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._held, self._ahead, self._pool = {}, {}, None
        for lane in self._lanes:
            lane.close()

    def _fetch(self, lane: int, number: int) -> None:
        if self._pool and lane not in self._ahead and self._order.has_window(lane, number):
            self._ahead[lane] = number, self._pool.submit(self._lanes[lane].window, number)

    def _window(self, lane: int, number: int) -> Window:
        if lane in self._held and self._held[lane][0] == number:
            return self._held[lane][1]
        self._held.pop(lane, None)
        fetched, future = self._ahead.pop(lane, (-1, None))
        # A fetch that failed is made again here, by when the server may be back.
        ready = future is not None and future.exception() is None and fetched == number
        self._held[lane] = number, future.result() if future and ready else self._lanes[lane].window(number)
        return self._held[lane][1]
