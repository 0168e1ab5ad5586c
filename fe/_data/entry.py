"""What a user's data set is to the loader."""

import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Set
from contextlib import closing, suppress
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.seeds import derive, get_seed
from fe.backend._dispatch import framework_name
from fe.dataset._adapt import as_dataset, check_not_splits
from fe.dataset._balance import class_codes
from fe.dataset._composed import (
    BatchDataset,
    ExtendDataset,
    Grouped,
    check_scored_once,
    leaves_of,
    part_names_of,
    stream_of,
)
from fe.dataset._digest import digest
from fe.dataset._foreign import is_data_loader
from fe.dataset._samples import is_indexed, is_source, keys_of, to_plain
from fe.dataset._stream import Stream
from fe.dataset.dataset import FEDataset
from fe.dataset.source import Order, Reader, Samples, Shard, Source
from fe.op.numpyop._block import Column, SampleBlock, own
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import generators_of
from fe.schedule.schedule import Scheduler

_COMPARED = 8
"""How many samples of an eval stream are read twice, to tell whether it repeats."""


class DataEntry:
    """A data set as a Pipeline holds it, or one side of its validation split.

    Attributes:
        name: The argument that it came from, such as "eval_data".
        given: What the user passed.
        dataset: The data set behind it, without any ExtendDataset.
        length: The length of an epoch, if an ExtendDataset sets one.
        stream: What numbers its items, if it is an iterable or a GeneratorDataset.
        streams: That stream, or those of the GeneratorDatasets inside it.
        is_source: It is read through its own `open`.
        carried: For such a source, the place at which the next epoch goes on, if that is inside a pass.
        in_batches: The data set forms its own batches.
        differs_by_rank: Whether its stream has turned out to give each rank other items. None until that is tried.
        presharded: For such a stream, during a run on several ranks, this one's number and the number of all.
        seen_keys: What `keys` last found.
        saved_keys: During a resumed run, what `keys` found before, so that it need not read a sample again.
        saved_split_seed: The seed of the validation split in a run that is being resumed.
    """

    def __init__(self, data: Any, name: str) -> None:
        self.name = name
        self.given = self.dataset = as_dataset(data)
        self.length = len(self.given) if isinstance(self.given, ExtendDataset) else None
        while isinstance(self.dataset, ExtendDataset):
            self.dataset = self.dataset.datasets[0]
        data, evaluates = self.dataset, name.startswith("eval_data")
        self.is_source = is_source(data)
        self.carried: dict[str, Any] | None = None
        self.in_batches = isinstance(data, BatchDataset)
        self.differs_by_rank: bool | None = None
        self.presharded: tuple[int, int] | None = None
        self.seen_keys: list[list[str]] | None = None
        self.saved_keys: list[list[str]] | None = None
        self.saved_split_seed: int | None = None
        self._held_out: tuple[float, bool] | None = None
        self._codes: tuple[str, np.ndarray] | None = None
        self._repeats = False
        if not self.is_source:
            _check_data(data, name)
        if name.startswith("test_data"):
            _check_test_data(data, name)
        inner = dict.fromkeys(filter(None, map(stream_of, leaves_of(data))))
        self._streams = {stream: Stream(stream, repeats=True) if evaluates else stream for stream in inner}
        self.stream = self.stream_of(data)
        if not (self.is_source or is_indexed(data)):
            self.stream = Stream(data, repeats=evaluates)
            self.in_batches = hasattr(data, "collate_fn") or framework_name(data) == "tf"
        if self.stream:
            self.stream.name = self.stream.name or name
        self.streams = [self.stream] if self.stream else list(self._streams.values())

    @property
    def sequential(self) -> bool:
        """Whether its samples cannot be picked by index."""
        return bool(self.stream) or not is_indexed(self.dataset)

    @property
    def is_replayed(self) -> bool:
        """Whether a resume reads some of it again from its start, and so needs it to give the same items."""
        return any(not stream.has_state for stream in self.streams)

    @property
    def iterated(self) -> list[Any]:
        """The objects that reading it moves on: an iterable, or the streams of GeneratorDatasets."""
        return list(self._streams) or [self.dataset] * bool(self.stream)

    def stream_of(self, dataset: Any) -> Stream | None:
        """The stream through which a GeneratorDataset in it is read. None for any other data set."""
        return (stream := stream_of(dataset)) and self._streams[stream]

    def known_length(self) -> int | None:
        """The length of data that is read in order, if it tells."""
        with suppress(TypeError):  # That is how a stream says that it does not know.
            return len(self.given)
        return None

    def first_items(self, count: int, seed: int) -> list[dict[str, Any]]:
        """Up to `count` of the next items of a stream, or of the first of a source. None is used up."""
        if self.stream:
            return self.stream.peek(self.stream.consumed, count, seed)
        with closing(rows_in_order(self.dataset, count, skip=True)) as rows:
            return list(itertools.islice(rows, count))

    def check_repeats(self, seed: int, scored: int) -> None:
        """Refuse an eval stream whose first `scored` items would not be the same in each evaluation."""
        stream = self.stream
        if self._repeats or not stream or not stream.repeats or stream.is_recorded or stream.consumed:
            return
        if scored < (self.known_length() or math.inf):
            reads = []
            for _ in range(2):
                items = stream.peek(0, 1 if self.in_batches else min(scored, _COMPARED), seed)
                reads.append([{key: digest(value) for key, value in item.items()} for item in items])
                stream.end_epoch()
            if reads[0] != reads[1]:
                raise DataError(
                    f"{self.name} is a stream that starts with other items each time, and an evaluation reads only "
                    "some, so no two would score the same rows. Leave out its shuffle and its random steps, or give "
                    "it a fixed part, as with `dataset.take(100).cache()`, and no limit on the eval steps."
                )
        self._repeats = True

    def classes(self, key: str) -> np.ndarray:
        """For each sample on this side of a validation split, a number that stands for its value of `key`."""
        known = self._codes[1] if self._codes and self._codes[0] == key else None
        self._codes = key, class_codes(self.dataset, key, known)
        return self._codes[1] if (rows := self.rows()) is None else self._codes[1][rows]

    def length_in(self, mode: str) -> int | None:
        """The length of an epoch in `mode`, if an ExtendDataset sets one. In a test it repeats no sample."""
        if mode == "test" and self.length and self.length >= len(self.dataset):
            if self.length > len(self.dataset):
                warn(f"A test scores each sample once, so {self.name} is not extended. Leave out the ExtendDataset.")
            return None
        return self.length

    @property
    def split_seed(self) -> int:
        """What decides the validation split. Without a seed it is a constant, so that all processes split alike."""
        return (get_seed() or 0) if self.saved_split_seed is None else self.saved_split_seed

    def side(self, share: float, held_out: bool) -> "DataEntry":
        """The `share` of the samples that is held out for validation, or the rest."""
        if self.sequential or self.length or isinstance(self.dataset, Grouped):
            raise TypeError(
                f"validation_split picks samples by index, which a {type(self.given).__name__} does not allow. "
                "Split the data yourself, and pass eval_data."
            )
        source = DataEntry(self.given, "train_data")
        source._held_out, source.is_source = (share, held_out), False
        source.rows()
        return source

    def rows(self) -> np.ndarray | None:
        """The indices that this side of a validation split holds. None if there is no split."""
        if self._held_out is None:
            return None
        (share, held_out), total = self._held_out, len(self.dataset)
        count = math.ceil(round(total * share, 6))
        if count >= total:
            raise DataError(f"validation_split={share} leaves none of the {total} samples to train on.")
        held = np.zeros(total, bool)
        held[np.random.default_rng(derive(self.split_seed, "validation")).choice(total, count, replace=False)] = True
        return np.flatnonzero(held == held_out)

    def part_names(self) -> list[str]:
        """For an InterleaveDataset, the name of each data set in it, which is empty in a list."""
        return part_names_of(self.dataset)

    def keys(self, seed: int) -> list[list[str]]:
        """The keys of a sample, for each part of the data."""
        if self.sequential:
            self.seen_keys = self.seen_keys or self.saved_keys or [list(item) for item in self.first_items(1, seed)]
            if self.seen_keys:
                return self.seen_keys
            raise DataError(
                f"The {type(self.given).__name__} has no items left. An iterator is read once: let it loop, or pass "
                "something that can be iterated again for each epoch."
            )
        parts = self.dataset.datasets if self.part_names() else [self.dataset]
        saved = self.saved_keys or [[] for _ in parts]
        with seeding(generators_of(self.dataset).values()):  # Reading a sample leaves no mark on them.
            self.seen_keys = [keys_of(dataset, keys) for dataset, keys in zip(parts, saved, strict=True)]
        return self.seen_keys

    def release(self) -> None:
        """After a run: forget the saved keys, and let the next run read a stream from its start, if it can."""
        self.saved_keys = self.carried = self._codes = None
        for stream in self.streams:
            if stream.consumed:
                stream.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The state of the data set or stream."""
        holder = self._stateful()
        state = {} if holder is None else holder.state_dict()
        return {**state, "carried": self.carried} if self.carried else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        self.carried, self._codes = state.get("carried"), None
        if (holder := self._stateful()) is None:
            return
        # An evaluation keeps the first items of a generator, so a resumed one needs those too.
        kept = [stream for stream, outer in self._streams.items() if outer is not stream]
        for stream in kept:
            stream.ignores_state = True
        try:
            holder.load_state_dict({name: value for name, value in state.items() if name != "carried"})
        finally:
            for stream in kept:
                stream.ignores_state = False

    def _stateful(self) -> FEDataset | Stream | None:
        return self.given if isinstance(self.given, FEDataset) else self.stream


def _check_data(data: Any, name: str) -> None:
    if isinstance(data, str | bytes | Mapping | np.ndarray) or not (is_indexed(data) or isinstance(data, Iterable)):
        raise TypeError(
            f"{name} takes a data set, a table, a dict of columns such as {{'x': images, 'y': labels}}, a torch "
            f"DataLoader or a tf.data.Dataset, but got a {type(data).__name__}."
        )
    if isinstance(data, tuple) and all(hasattr(item, "shape") for item in data):
        raise TypeError(f"{name} is a tuple of arrays. Give them keys, as in {{'x': images, 'y': labels}}.")
    if is_indexed(data) and not len(data):
        raise DataError(f"{name} is empty: a data set needs at least one sample.")


def _check_test_data(data: Any, name: str) -> None:
    check_scored_once(data, name)
    batches = data.batch_sampler if is_data_loader(data) else None
    if batches is not None and getattr(batches, "drop_last", False):
        left = None
        with suppress(TypeError, AttributeError):  # A stream's length is not known.
            left = len(batches.sampler if is_indexed(data.dataset) else data.dataset) % batches.batch_size
        if left != 0:
            raise DataError(
                f"{name} is a DataLoader with drop_last=True, so a test would leave out the samples of a short last "
                "batch. Pass drop_last=False."
            )


def rows_in_order(source: Source, size: int, skip: bool = False) -> Generator[dict[str, Any], None, None]:
    """The rows of an unshuffled pass, read `size` at a time. A damaged one raises, or with `skip` is left out."""
    reader = source.open(Order(), Shard(batch_size=size))
    try:
        while (samples := reader.read(size)) is not None:
            columns, rows = columns_of(samples, type(source).__name__, None)
            if samples.failed and not skip:
                raise samples.failed[min(samples.failed)]
            yield from SampleBlock(columns, np.arange(rows)).samples()
    finally:
        close_reader(reader)


def columns_of(samples: Samples, name: str, keys: Set[str] | None) -> tuple[dict[str, Column], int]:
    """The columns among `keys` that the reader of a `name` gave, in memory of their own, and the number of rows."""
    if not isinstance(samples, Samples):
        raise TypeError(f"The reader of a {name} gave a {type(samples).__name__}. Return Samples(columns), or None.")
    lengths = {key: len(column) for key, column in samples.columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The reader of a {name} gave columns of unequal length: {lengths}.")
    columns = {key: _own_column(column) for key, column in samples.columns.items() if keys is None or key in keys}
    return columns, max(lengths.values(), default=0)


def _own_column(column: Any) -> Column:
    """A copy, as a reader may hand out the array that it holds, or fill the same one again."""
    column = to_plain(column)
    return column.copy() if isinstance(column, np.ndarray) else list(map(own, column))


def close_reader(reader: Reader | None) -> None:
    """Call the `close` of a source's reader, if it has one."""
    if close := getattr(reader, "close", None):
        close()


def to_sources(data: Any, name: str, named: bool = False) -> Any:
    """`data`, with the same schedulers and names, and a DataEntry in place of each data set."""
    if data is None:
        return None
    if isinstance(data, Scheduler):
        return _Schedule(data, lambda value: to_sources(value, name, named))
    data = as_dataset(data)
    if not isinstance(data, Mapping) or not data or named:
        return DataEntry(data, name)
    check_not_splits(data, name)
    for ds_id in data:
        if not isinstance(ds_id, str) or ds_id.startswith("!") or "|" in ds_id:
            raise ValueError(f"{name} names a data set {ds_id!r}. A ds_id is a string with no '|' or leading '!'.")
    return {ds_id: to_sources(item, f"{name}[{ds_id!r}]", True) for ds_id, item in data.items()}


class _Schedule(Scheduler[Any]):
    """A scheduler of data whose values were each converted once. It never looks inside a value, which may be a list."""

    def __init__(self, source: Scheduler[Any], convert: Any) -> None:
        self._source = source
        self._pairs = [(value, convert(value)) for value in {id(v): v for v in source.get_all_values()}.values()]

    def get_current_value(self, epoch: int) -> Any:
        current = self._source.get_current_value(epoch)
        for value, converted in [(None, None), *self._pairs]:
            if value is current:
                return converted
        raise ValueError(f"{type(self._source).__name__} gave a data set that its get_all_values() does not list.")

    def get_all_values(self) -> list[Any]:
        return [converted for _, converted in self._pairs]


def split_side(data: Any, share: float, held_out: bool) -> Any:
    """One side of the validation split of each DataEntry in `data`."""
    if isinstance(data, dict):
        return {name: split_side(item, share, held_out) for name, item in data.items()}
    if isinstance(data, Scheduler):
        return _Schedule(data, lambda value: split_side(value, share, held_out))
    return None if data is None else data.side(share, held_out)


def named_sources(data: Any, name: str = "") -> list[tuple[str, DataEntry]]:
    """Each DataEntry in `data`, with its ds_id."""
    if isinstance(data, dict):
        return [pair for key, item in data.items() for pair in named_sources(item, key)]
    if isinstance(data, Scheduler):
        return [pair for item in data.get_all_values() for pair in named_sources(item, name)]
    return [] if data is None else [(name, data)]


def all_sources(data: Any) -> list[DataEntry]:
    """Each DataEntry in `data`."""
    return [source for _, source in named_sources(data)]
