"""Which samples stand at which positions of an epoch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.nest import get_batch_size
from fe._core.seeds import derive
from fe._data.entry import DataEntry
from fe._data.job import Piece, Task, Transform, to_columns
from fe.dataset._composed import Grouped, describe, stream_of
from fe.dataset._order import Permutation, Picks, subkey
from fe.dataset._stream import GeneratorDataset, Stream
from fe.dataset.dataset import FEDataset
from fe.op.numpyop._block import Column, SampleBlock

_GROUP_STRIDE = 1 << 24
"""Where the data forms its own batches, the positions of each start at a multiple of this."""


class Feed:
    """Cuts an epoch into tasks.

    Attributes:
        size: The length of the epoch, in the cursor's unit. None if it ends when the stream does.
        stride: The units in a batch: the batch size, or 1 where the unit is a whole batch.
        by_sample: The unit is a sample, so batches can be refilled.
        datasets: The data sets that pieces refer to.
        origin: Where the streams that it reads stood when the epoch began.
    """

    size: int | None
    stride = 1
    by_sample = False
    datasets: Sequence[Any] = ()
    origin: Any = 0

    def __init__(self, stages: Sequence[Transform]) -> None:
        self._stages = stages

    def task(self, start: int, stop: int) -> Task | None:
        """The task from the cursor `start` to `stop`. It is shorter, or None, at the end of a stream."""
        raise NotImplementedError

    def locate(self, position: int) -> tuple[int, str]:
        """The index and the file of the sample at a position."""
        raise NotImplementedError

    def describe(self, position: int) -> str:
        """The sample at a position, for an error."""
        index, file = self.locate(position)
        return f"sample {index}" + (f" ({file})" if file else "")

    def expected(self) -> int | None:
        """The likely length of the epoch."""
        return self.size

    def restart(self) -> None:
        """Begin the epoch again, with the streams where they stand."""

    def consume(self, position: int) -> None:
        """Use up what the streams gave before the cursor `position`."""

    def resume(self, origin: Any, position: int) -> None:
        """Bring the streams to the cursor `position` of an epoch that began at `origin`."""

    def sent_datasets(self) -> list[Any]:
        """The data sets for a worker: None for those whose samples travel with each task."""
        none = np.empty(0, np.int64)
        parts = range(len(self._stages))
        slow = {n for n in range(len(self.datasets)) for part in parts if self._piece(n, none, part).columns is None}
        return [
            dataset if number in slow and not stream_of(dataset) else None
            for number, dataset in enumerate(self.datasets)
        ]

    def _piece(self, number: int, indices: np.ndarray, part: int = 0) -> Piece:
        dataset, stage = self.datasets[number], self._stages[part]
        columns = dataset._take(indices, stage.fetched) if stage.stacks and isinstance(dataset, FEDataset) else None
        return Piece(number, indices, columns)


class IndexFeed(Feed):
    """Samples by index, in an order that the shuffle `key` decides."""

    def __init__(self, source: DataEntry, stages: Sequence[Transform], key: int | None, length: int | None) -> None:
        super().__init__(stages)
        self.datasets = [source.dataset]
        self._rows = source.rows()
        count = len(source.dataset if self._rows is None else self._rows)
        if not count:
            raise DataError(f"The {type(source.dataset).__name__} is empty: a data set needs at least one sample.")
        self._order = Permutation(count, key)
        self.size = length or count
        self.stride = stages[0].plan.batch_size or 1
        self.by_sample = True

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The data set's indices at some positions."""
        indices = self._order.take(start, stop)
        return indices if self._rows is None else self._rows[indices]

    def task(self, start: int, stop: int) -> Task:
        return Task(start, stop, start, (self._piece(0, self.indices(start, stop)),))

    def locate(self, position: int) -> tuple[int, str]:
        index = int(self.indices(position, position + 1)[0])
        return index, describe(self.datasets[0], index)


class GroupFeed(Feed):
    """The batches that a BatchDataset or an InterleaveDataset lays out.

    Args:
        source: The data set's source.
        stages: The stage of each part.
        seed: Seeds the code that makes the samples of a GeneratorDataset inside.
        key: Names the shuffle.
        length: The number of batches, if it is not the data set's own.
        once: Take each sample exactly once.
    """

    def __init__(
        self, source: DataEntry, stages: Sequence[Transform], seed: int, key: int | None, length: int | None, once: bool
    ) -> None:
        super().__init__(stages)
        self._grouped: Grouped = source.dataset
        self._key = key
        self._sizes = [stage.plan.batch_size for stage in stages]
        self._cycle = 0
        if once:
            whole = [stage.plan.options.drops_last_in(stage.phase.mode) for stage in stages]
            self._layout = self._grouped._single_pass(subkey(key, 0), self._sizes, whole)
        else:
            self._layout = self._grouped._layout(subkey(key, 0), self._sizes)
        self.size = length or self._layout.size
        self._once = once
        self.datasets = _leaves(self._grouped)
        self._numbers = {id(dataset): number for number, dataset in enumerate(self.datasets)}
        self._seed = derive(seed, source.name)
        self._streams = list(dict.fromkeys(filter(None, map(stream_of, self.datasets))))
        self._taken = [[0] * len(self._streams)]
        self.restart()

    def restart(self) -> None:
        if self._streams:
            self.origin = [stream.consumed for stream in self._streams]

    def consume(self, position: int) -> None:
        for stream, number in self._places(position).items():
            stream.seek(number)

    def resume(self, origin: Any, position: int) -> None:
        self.origin = origin
        for stream, number in self._places(position).items():
            if stream.consumed != number:
                stream.resume(number)

    def task(self, start: int, stop: int) -> Task | None:
        if self._once and start >= self._layout.size:
            return None
        group, places, pieces = self._group(start), self._places(start), []
        for dataset, rows in group.picks:
            if stream := stream_of(dataset):
                pieces.append(self._read(dataset, stream, places[stream], len(rows), group.part))
                places[stream] += len(rows)
            else:
                pieces.append(self._piece(self._numbers[id(dataset)], rows, group.part))
        filled = [piece for piece in pieces if len(piece.indices)]
        return Task(start, stop, start * _GROUP_STRIDE, filled, group.paired, group.part)

    def _places(self, position: int) -> dict[Stream, int]:
        """The number of each stream's first item from the cursor `position` on."""
        if not self._streams:
            return {}
        while len(self._taken) <= position:
            counts = dict(zip(self._streams, self._taken[-1], strict=True))
            for dataset, rows in self._group(len(self._taken) - 1).picks:
                if stream := stream_of(dataset):
                    counts[stream] += len(rows)
            self._taken.append(list(counts.values()))
        places = zip(self._streams, self.origin, self._taken[position], strict=True)
        return {stream: origin + taken for stream, origin, taken in places}

    def _read(self, dataset: Any, stream: Stream, start: int, count: int, part: int) -> Piece:
        items = stream.take(start, count, derive(self._seed, self._streams.index(stream)))
        indices = np.arange(start, start + count)
        columns = to_columns(_wanted(items, self._stages[part]), indices, None)
        return Piece(self._numbers[id(dataset)], indices, columns)

    def locate(self, position: int) -> tuple[int, str]:
        number, row = divmod(position, _GROUP_STRIDE)
        group = self._group(number)
        found = [(dataset, index) for dataset, rows in group.picks for index in rows.tolist()]
        found = found[row :: len(group.picks[0][1])] if group.paired else [found[row]]
        return found[0][1], ", ".join(filter(None, (describe(dataset, index) for dataset, index in found)))

    def _group(self, number: int) -> Picks:
        cycle, number = divmod(number, self._layout.size)
        if cycle != self._cycle:
            self._cycle, self._layout = cycle, self._grouped._layout(subkey(self._key, cycle), self._sizes)
        return self._layout.group(number)


def _wanted(items: Sequence[dict[str, Any]], stage: Transform) -> list[dict[str, Any]]:
    keys = stage.fetched
    return [{key: value for key, value in item.items() if keys is None or key in keys} for item in items]


def _leaves(dataset: Any) -> list[Any]:
    if not isinstance(dataset, Grouped):
        return [dataset]
    return [leaf for inner in dataset.datasets for leaf in _leaves(inner)]


class StreamFeed(Feed):
    """The items of a stream, from the one numbered `origin` on.

    Args:
        source: The stream's source.
        stages: The one stage.
        seed: Seeds the code that makes the items.
        splits: The items are batches, whose samples go through ops.
    """

    def __init__(self, source: DataEntry, stages: Sequence[Transform], seed: int, splits: bool) -> None:
        super().__init__(stages)
        self.stream: Stream = source.stream  # type: ignore[assignment]
        self.origin = 0 if self.stream.restarts else self.stream.consumed
        self.size = len(source.given) if isinstance(source.dataset, GeneratorDataset) else None
        self.by_sample = not source.in_batches
        self.stride = (self.by_sample and stages[0].plan.batch_size) or 1
        self.ran_out = False
        self._given = source.given
        self._seed = seed
        self._splits = splits

    def expected(self) -> int | None:
        with suppress(TypeError):  # That is how a stream says that it does not know.
            return len(self._given)
        return None

    def restart(self) -> None:
        self.origin = self.stream.consumed

    def consume(self, position: int) -> None:
        self.stream.seek(self.origin + position)

    def resume(self, origin: Any, position: int) -> None:
        self.origin = origin
        if self.stream.consumed != origin + position:
            self.stream.resume(origin + position)

    def task(self, start: int, stop: int) -> Task | None:
        items = _wanted(self.stream.peek(self.origin + start, stop - start, self._seed), self._stages[0])
        self.ran_out |= len(items) < stop - start
        if not items:
            return None
        if self._splits:
            count = get_batch_size(items[0])
            piece = Piece(0, np.arange(count), _split(items[0], count))
            return Task(start, stop, start * _GROUP_STRIDE, (piece,))
        positions = np.arange(start, start + len(items))
        piece = Piece(0, positions, to_columns(items, positions, self.describe))
        return Task(start, start + len(items), start, (piece,))

    def locate(self, position: int) -> tuple[int, str]:
        if self._splits:
            return position % _GROUP_STRIDE, f"batch {position // _GROUP_STRIDE} of the stream"
        return self.origin + position, ""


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
