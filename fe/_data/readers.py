"""The readers of data that is picked by index: which samples stand at which positions of an epoch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fe._core.errors import DataError
from fe._core.seeds import derive
from fe._data.entry import DataEntry
from fe._data.job import Piece, Task, Transform, cut, to_columns
from fe.dataset._composed import Grouped, describe, layout_of, leaves_of, stream_of
from fe.dataset._lineage import take_columns
from fe.dataset._order import Balanced, Permutation, Picks, subkey
from fe.dataset._stream import Stream
from fe.dataset.source import Order, Shard

State = Mapping[str, Any]

BATCH_STRIDE = 1 << 24
"""Where the data forms its own batches, the positions of each start at a multiple of this."""


class EpochReader:
    """A `Reader` of one epoch. It gives its samples as tasks, so that a worker can fetch those that are slow to read.

    It runs ahead of the training. Each task carries the reader's state, and the loader commits that once the task's
    batch is consumed.

    Attributes:
        position: How far it has read, in samples or else in batches.
        size: The length of the epoch, in that unit. None if it ends when the data does.
        stride: The units in a batch: the batch size, or 1 where the unit is a whole batch.
        by_sample: The unit is a sample, so batches can be refilled.
        in_bulk: Several batches may be read at once.
        has_seams: A short batch may come before the last one.
        ran_out: The data ended before the epoch did.
        datasets: The data sets that pieces refer to.
    """

    size: int | None = None
    stride = 1
    by_sample = in_bulk = has_seams = ran_out = False
    datasets: Sequence[Any] = ()

    def __init__(self, stages: Sequence[Transform], shard: Shard) -> None:
        self._stages, self._shard = stages, shard
        self.position = 0

    def read(self, count: int) -> Task | None:
        """The task of the next `count` units. It is shorter, or None, at the end of the data."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The place after the last read."""
        return {"position": self.position}

    def load_state_dict(self, state: State) -> None:
        """Go to the place that `state_dict` or `state_at` returned."""
        self.position = state["position"]

    def state_at(self, state: State, position: int) -> dict[str, Any]:
        """The state at `position`, given that of the task which reaches there."""
        return {**state, "position": position}

    def migrate(self, position: int, origin: Any) -> State:
        """The state that a cursor of format 1 stands for."""
        return {"position": position, "origin": origin}

    def commit(self, state: State, position: int) -> None:
        """Use up the data before `position`. `state` is that of the task which reaches there."""

    def restart(self) -> None:
        """Begin the epoch again, with data that is read in order where it stands."""
        self.position = 0

    def end_epoch(self) -> None:
        """Let the next epoch start with a new pass over data that is read in order."""

    def close(self) -> None:
        """Let go of what is open. A later read opens it again."""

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
        stage = self._stages[part]
        columns = take_columns(self.datasets[number], indices, stage.fetched) if stage.stacks else None
        return Piece(number, indices, columns)


class IndexedReader(EpochReader):
    """Samples by index.

    Args:
        length: The samples in an epoch, if that is not the data set's own length.
        balance: A key whose classes are to come equally often.
    """

    by_sample = in_bulk = True

    def __init__(
        self,
        entry: DataEntry,
        stages: Sequence[Transform],
        order: Order,
        shard: Shard,
        length: int | None,
        balance: str | None,
    ) -> None:
        super().__init__(stages, shard)
        self.datasets = [entry.dataset]
        self._rows = entry.rows()
        count = len(entry.dataset if self._rows is None else self._rows)
        if not count:
            raise DataError(f"The {type(entry.dataset).__name__} is empty: a data set needs at least one sample.")
        key = order.seed if order.shuffle else None
        self._order = Balanced(entry.classes(balance), key, order.epoch - 1) if balance else Permutation(count, key)
        self.size = length or count
        self.stride = shard.batch_size

    def read(self, count: int) -> Task:
        start, rows = self.position, self._shard.rows(count) if self._shard.ranks > 1 else range(count)
        self.position += count
        piece = self._piece(0, self._indices(start + rows.start, start + rows.stop))
        return Task(start, start + count, start + rows.start, (piece,), {"position": self.position}, count)

    def locate(self, position: int) -> tuple[int, str]:
        index = int(self._indices(position, position + 1)[0])
        return index, describe(self.datasets[0], index)

    def _indices(self, start: int, stop: int) -> np.ndarray:
        indices = self._order.take(start, stop)
        return indices if self._rows is None else self._rows[indices]


class GroupedReader(EpochReader):
    """The batches that a BatchDataset or an InterleaveDataset lays out.

    Args:
        stages: The stage of each part.
        seed: Seeds the code that makes the samples of a GeneratorDataset inside.
        length: The number of batches, if it is not the data set's own.
        once: Take each sample exactly once.
    """

    def __init__(
        self,
        entry: DataEntry,
        stages: Sequence[Transform],
        order: Order,
        shard: Shard,
        seed: int,
        length: int | None,
        once: bool,
    ) -> None:
        super().__init__(stages, shard)
        self._grouped: Grouped = entry.dataset
        self._key = order.seed if order.shuffle else None
        self._sizes = [stage.plan.batch_size for stage in stages]
        self._cycle = 0
        whole = [stage.plan.options.drops_last_in(stage.phase.mode) for stage in stages] if once else None
        self._layout = layout_of(self._grouped, subkey(self._key, 0), self._sizes, whole)
        self.size = length or self._layout.size
        self._once = once
        self.datasets = leaves_of(self._grouped)
        self._numbers = {id(dataset): number for number, dataset in enumerate(self.datasets)}
        self._seed = derive(seed, entry.name)
        self._stream_of, self._streams = entry.stream_of, entry.streams
        self._taken = [[0] * len(self._streams)]
        self.restart()

    def read(self, count: int) -> Task | None:
        start = self.position
        if self._once and start >= self._layout.size:
            return None
        group, places = self._group(start), self._places(start)
        picked = [Piece(self._numbers[id(dataset)], indices, None) for dataset, indices in group.picks]
        total = len(picked[0].indices) if group.paired else sum(len(piece.indices) for piece in picked)
        rows, pieces = self._shard.rows(total), []
        for number, indices, *_ in cut(picked, rows, group.paired):
            if stream := self._stream_of(self.datasets[number]):
                pieces.append(self._from_stream(number, stream, places[stream], len(indices), group.part))
                places[stream] += len(indices)
            else:
                pieces.append(self._piece(number, indices, group.part))
        self.position += 1
        first = start * BATCH_STRIDE + rows.start
        return Task(start, start + 1, first, pieces, self.state_dict(), total, group.paired, group.part)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last read, and where each stream stood when the epoch began."""
        return {"position": self.position, "origin": self._origin}

    def load_state_dict(self, state: State) -> None:
        self.position, self._origin = state["position"], state["origin"]
        for stream, number in self._places(self.position).items():
            if stream.consumed != number:
                stream.resume(number)

    def commit(self, state: State, position: int) -> None:
        for stream, number in self._places(position).items():
            stream.seek(number)

    def restart(self) -> None:
        self.position, self._origin = 0, [stream.consumed for stream in self._streams]

    def end_epoch(self) -> None:
        for stream in self._streams:
            stream.end_epoch()

    def locate(self, position: int) -> tuple[int, str]:
        number, row = divmod(position, BATCH_STRIDE)
        group = self._group(number)
        found = [(dataset, index) for dataset, rows in group.picks for index in rows.tolist()]
        found = found[row :: len(group.picks[0][1])] if group.paired else [found[row]]
        return found[0][1], ", ".join(filter(None, (describe(dataset, index) for dataset, index in found)))

    def _places(self, position: int) -> dict[Stream, int]:
        """The number of each stream's first item from the cursor `position` on."""
        if not self._streams:
            return {}
        while len(self._taken) <= position:
            counts = dict(zip(self._streams, self._taken[-1], strict=True))
            for dataset, rows in self._group(len(self._taken) - 1).picks:
                if stream := self._stream_of(dataset):
                    counts[stream] += len(rows)
            self._taken.append(list(counts.values()))
        places = zip(self._streams, self._origin, self._taken[position], strict=True)
        return {stream: origin + taken for stream, origin, taken in places}

    def _from_stream(self, number: int, stream: Stream, start: int, count: int, part: int) -> Piece:
        items = stream.take(start, count, derive(self._seed, self._streams.index(stream)))
        indices = np.arange(start, start + count)
        return Piece(number, indices, to_columns(wanted(items, self._stages[part]), indices, None))

    def _group(self, number: int) -> Picks:
        cycle, number = divmod(number, self._layout.size)
        if cycle != self._cycle:
            self._cycle, self._layout = cycle, layout_of(self._grouped, subkey(self._key, cycle), self._sizes)
        return self._layout.group(number)


def wanted(items: Sequence[Mapping[str, Any]], stage: Transform) -> list[dict[str, Any]]:
    """`items`, with only the keys that `stage` needs."""
    keys = stage.fetched
    return [{key: value for key, value in item.items() if keys is None or key in keys} for item in items]
