"""The readers of data that is read in order: an iterable, and a `Source`."""

import bisect
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._collective import shard_of
from fe._core.errors import DataError
from fe._core.nest import get_batch_size
from fe._core.seeds import derive
from fe._data.entry import DataEntry, close_reader, columns_of
from fe._data.job import Piece, Task, Transform, cut, to_columns
from fe._data.readers import BATCH_STRIDE, EpochReader, State, wanted
from fe.dataset._stream import GeneratorDataset, Stream
from fe.dataset.source import Order, Reader, Samples, Shard
from fe.op.numpyop._block import Column, SampleBlock


class StreamReader(EpochReader):
    """The items of an iterable, from where it stands to the end of the first pass that begins there or later.

    Args:
        stages: The one stage.
        seed: Seeds the code that makes the items.
        splits: The items are batches, whose samples go through ops.
    """

    def __init__(
        self, entry: DataEntry, stream: Stream, stages: Sequence[Transform], shard: Shard, seed: int, splits: bool
    ) -> None:
        super().__init__(stages, shard)
        self.size = len(entry.given) if isinstance(entry.dataset, GeneratorDataset) else None
        if self.size and entry.presharded:
            self.size = len(shard_of(self.size, *entry.presharded))
        self.by_sample = not entry.in_batches
        self.stride = shard.batch_size if self.by_sample else 1
        self._entry, self._stream, self._seed, self._splits = entry, stream, seed, splits
        self.restart()

    def read(self, count: int) -> Task | None:
        start = self.position
        items = wanted(self._stream.peek(self._origin + start, count, self._seed, self._origin), self._stages[0])
        self.ran_out |= len(items) < count
        if not items:
            return None
        self.position += len(items)
        if self._splits:
            rows = get_batch_size(items[0])
            first, piece = start * BATCH_STRIDE, Piece(0, np.arange(rows), _split(items[0], rows))
        else:
            positions = np.arange(start, self.position)
            first, piece = start, Piece(0, positions, to_columns(items, positions, self.describe))
        return Task(start, self.position, first, (piece,), self.state_dict(), len(piece.indices))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last read, and the number of the epoch's first item."""
        return {"position": self.position, "origin": self._origin}

    def load_state_dict(self, state: State) -> None:
        self.position, self._origin, self._committed = state["position"], state["origin"], state.get("stream")
        if self._committed:
            self._stream.load_state_dict(self._committed)
        if self._stream.consumed != self._origin + self.position:
            self._stream.resume(self._origin + self.position)

    def state_at(self, state: State, position: int) -> dict[str, Any]:
        return {**state, "position": position, "stream": self._committed}

    def commit(self, state: State, position: int) -> None:
        self._stream.seek(self._origin + position)
        self._committed = self._stream.state_dict()

    def restart(self) -> None:
        self.position, self._origin, self._committed = 0, self._stream.consumed, None

    def end_epoch(self) -> None:
        self._stream.end_epoch()

    def expected(self) -> int | None:
        return self._entry.known_length()

    def locate(self, position: int) -> tuple[int, str]:
        if self._splits:
            number, row = divmod(position, BATCH_STRIDE)
            return row, f"batch {self._stream.index_of(self._origin + number)} of the stream"
        return self._stream.index_of(self._origin + position), ""


def _split(batch: Mapping[str, Any], count: int) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for key, value in batch.items():
        if isinstance(value, Mapping):
            columns[key] = SampleBlock(_split(value, count), np.arange(count)).samples()
        elif (isinstance(value, list | tuple) or np.ndim(value)) and len(value) == count:
            columns[key] = value.copy() if isinstance(value, np.ndarray) else list(value)
        else:
            raise DataError(
                f"The Pipeline's ops need the samples of each batch, but {key!r} does not hold one value for each of "
                f"{count} samples. Batch the stream, as with `dataset.batch(32)`."
            )
    return columns


@dataclasses.dataclass(slots=True)
class _Place:
    """A place in the passes over a source.

    Attributes:
        epoch: The epoch in which the pass began.
        number: How many passes began in that epoch before it.
        reader: The state of the pass's reader. None at its start.
        skip: The rows after that state which were used already.
        inherited: The pass began before the present epoch did.
    """

    epoch: int
    number: int = 0
    reader: Mapping[str, Any] | None = None
    skip: int = 0
    inherited: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}  # type: ignore[attr-defined]


class SourceReader(EpochReader):
    """The rows of a `Source`, pass after pass. Each rank asks for its own.

    Args:
        stages: The one stage.
        order_in: The order of the first pass that begins in an epoch.
        length: The rows in an epoch, if that is not one pass.
        goes_round: Begin a new pass whenever one ends.
        carries_on: Start where the last epoch stopped, and leave the place for the next.
    """

    by_sample = in_bulk = has_seams = True

    def __init__(
        self,
        entry: DataEntry,
        stages: Sequence[Transform],
        order_in: Callable[[int], Order],
        shard: Shard,
        length: int | None,
        goes_round: bool,
        carries_on: bool,
    ) -> None:
        super().__init__(stages, shard)
        self.size, self.stride = length, shard.batch_size
        self._entry, self._order_in, self._epoch = entry, order_in, stages[0].phase.epoch
        self._goes_round, self._carries_on = goes_round or length is not None, carries_on
        self._reader: Reader | None = None
        self._asked = 0
        self._before: State | None = None
        self._firsts: list[int] = []
        self._locators: list[tuple[int, Callable[[int], tuple[int, str]] | None]] = []
        self.restart()

    def read(self, count: int) -> Task | None:
        while True:
            if (samples := self._next(self.stride if self._place.skip else count)) is None:
                return None
            skip, (pieces, given, total) = self._place.skip, self._pieces(samples)
            if skip < total:
                break
            self._place.skip -= total
        self._place.skip = 0
        start, zero, rows = self.position, self.position - skip, self._shard.rows(total)
        if skip or given != rows:
            rows = range(max(rows.start, skip), max(rows.stop, skip))
            pieces = cut(pieces, range(rows.start - given.start, rows.stop - given.start))
        self.position = zero + total
        self._firsts.append(zero + given.start)
        self._locators.append((len(given), samples.locate))
        state = {**self.state_dict(), "before": self._before, "rows": total}
        return Task(start, self.position, zero + rows.start, pieces, state, total)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, **self._place.to_dict()}

    def load_state_dict(self, state: State) -> None:
        self.close()
        self.position = state["position"]
        self._place = _Place(**_without_position(state))

    def migrate(self, position: int, origin: Any) -> State:
        """The one source that format 1 knew was a table of Parquet files, whose reader counts its rows."""
        return {"position": position, **_Place(self._epoch, 0, {"position": position}).to_dict()}

    def state_at(self, state: State, position: int) -> dict[str, Any]:
        place = {name: state[name] for name in self.state_dict()}
        if left := state["position"] - position:  # The read is made again, and the rows that were used are passed over.
            place |= {"position": position, "reader": state["before"], "skip": state["rows"] - left}
        return place

    def commit(self, state: State, position: int) -> None:
        done = max(bisect.bisect_left(self._firsts, position) - 1, 0)
        del self._firsts[:done], self._locators[:done]
        if self._carries_on:
            self._entry.carried = _without_position(self.state_at(state, position))

    def restart(self) -> None:
        self.close()
        carried = self._entry.carried if self._carries_on else None
        self.position, self._place = 0, _Place(**{**carried, "inherited": True}) if carried else _Place(self._epoch)

    def end_epoch(self) -> None:
        if self._carries_on:
            self._entry.carried = None

    def close(self) -> None:
        reader, self._reader, self._firsts, self._locators = self._reader, None, [], []
        close_reader(reader)

    def expected(self) -> int | None:
        return self.size or self._entry.known_length()

    def locate(self, position: int) -> tuple[int, str]:
        if (number := bisect.bisect_right(self._firsts, position) - 1) >= 0:
            (count, locate), place = self._locators[number], position - self._firsts[number]
            if locate and place < count:
                return locate(place)
        return position, "counted in this epoch's order"

    def _next(self, count: int) -> Samples | None:
        """Up to `count` rows of the present pass, or of the next if that is over and may be followed by one."""
        while True:
            place = self._place
            if self._reader is None:
                order = self._order_in(place.epoch)
                if place.number:
                    order = dataclasses.replace(order, seed=derive(order.seed, place.number))
                self._reader = self._entry.dataset.open(order, self._shard)
                if place.reader is not None:
                    self._reader.load_state_dict(copy.deepcopy(place.reader))
                if place.skip > self.stride and hasattr(self._reader, "skip"):
                    place.skip -= self._reader.skip((place.skip - 1) // self.stride)
                    place.reader = self._reader.state_dict()
            if (samples := self._reader.read(count)) is not None:
                self._before, place.reader = place.reader, self._reader.state_dict()
                self._asked = count
                return samples
            if place.reader is None or not (self._goes_round or place.inherited):
                self.ran_out = True
                return None
            reader, self._reader = self._reader, None
            close_reader(reader)
            number = place.number + 1 if place.epoch == self._epoch else 0
            self._place = _Place(self._epoch, number, None, place.skip)

    def _pieces(self, samples: Samples) -> tuple[list[Piece], range, int]:
        """The pieces of what a reader gave, which of the global rows those are, and how many of these it read."""
        name = type(self._entry.dataset).__name__
        columns, good = columns_of(samples, name, self._stages[0].fetched)
        count = good + len(samples.failed)
        total = count if samples.count is None else samples.count
        given = range(total) if samples.count is None else self._shard.rows(total)
        if not 0 < total <= self._asked or count != len(given) or not all(0 <= row < count for row in samples.failed):
            raise DataError(
                f"The reader of a {name} was asked for {self._asked} rows, and gave {count} as its part of {total}. "
                "Give up to that many, or shard.rows(count) of them with Samples(count=count), and None at the end."
            )
        whole = Piece(0, np.arange(good), columns)
        if not samples.failed:
            return [whole], given, total
        pieces, done = [], 0
        for number, row in enumerate(sorted(samples.failed)):
            pieces += [*cut([whole], range(done, row - number)), Piece(0, np.arange(1), None, samples.failed[row])]
            done = row - number
        return pieces + cut([whole], range(done, good)), given, total


def _without_position(state: State) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != "position"}
