"""What a user's data set is to the loader."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fe._core.errors import DataError, warn
from fe._core.seeds import derive, get_seed
from fe.backend._dispatch import framework_name
from fe.dataset._adapt import as_dataset
from fe.dataset._composed import BatchDataset, ExtendDataset, Grouped, InterleaveDataset
from fe.dataset._samples import is_indexed, keys_of
from fe.dataset._stream import GeneratorDataset, Stream
from fe.dataset.dataset import FEDataset
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import generators_of
from fe.schedule.schedule import Scheduler


class DataEntry:
    """A data set, or one side of its validation split.

    Attributes:
        name: The argument that it came from, such as "eval_data".
        given: What the user passed.
        dataset: The data set behind it, without any ExtendDataset.
        length: The length of an epoch, if an ExtendDataset sets one.
        stream: The reader, if the data can only be read in order.
        in_batches: The data set forms its own batches.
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
        self.stream: Stream | None = None
        self.in_batches = isinstance(self.dataset, BatchDataset)
        self.seen_keys: list[list[str]] | None = None
        self.saved_keys: list[list[str]] | None = None
        self.saved_split_seed: int | None = None
        self._held_out: tuple[float, bool] | None = None
        data = self.dataset
        if isinstance(data, str | bytes | Mapping | np.ndarray) or not (is_indexed(data) or isinstance(data, Iterable)):
            raise TypeError(
                f"{name} takes a data set, a table, a dict of columns such as {{'x': images, 'y': labels}}, a torch "
                f"DataLoader or a tf.data.Dataset, but got a {type(data).__name__}."
            )
        if isinstance(data, GeneratorDataset):
            self.stream = data._stream
        elif not is_indexed(data):
            self.stream = Stream(data)
            self.in_batches = hasattr(data, "collate_fn") or framework_name(data) == "tf"
        elif isinstance(data, tuple) and all(hasattr(item, "shape") for item in data):
            raise TypeError(f"{name} is a tuple of arrays. Give them keys, as in {{'x': images, 'y': labels}}.")
        elif not len(data):
            raise DataError(f"{name} is empty: a data set needs at least one sample.")
        if self.stream:
            self.stream.name = self.stream.name or name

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
        if self.stream or self.length or isinstance(self.dataset, Grouped):
            raise TypeError(
                f"validation_split picks samples by index, which a {type(self.given).__name__} does not allow. "
                "Split the data yourself, and pass eval_data."
            )
        source = DataEntry(self.given, "train_data")
        source._held_out = (share, held_out)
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
        if not isinstance(self.dataset, InterleaveDataset):
            return []
        return self.dataset._names or [""] * len(self.dataset.datasets)

    def keys(self, seed: int) -> list[list[str]]:
        """The keys of a sample, for each part of the data."""
        if self.stream:
            for item in self.stream.peek(self.stream.consumed, 1, seed):
                return [list(item)]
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
        self.saved_keys = None
        if self.stream and self.stream.consumed:
            self.stream.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The state of the data set or stream."""
        holder = self._stateful()
        return {} if holder is None else holder.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` returned."""
        if (holder := self._stateful()) is not None:
            holder.load_state_dict(state)

    def _stateful(self) -> FEDataset | Stream | None:
        return self.given if isinstance(self.given, FEDataset) else self.stream


def to_sources(data: Any, name: str, named: bool = False) -> Any:
    """`data`, with the same schedulers and names, and a DataEntry in place of each data set."""
    if data is None:
        return None
    if isinstance(data, Scheduler):
        return _Schedule(data, lambda value: to_sources(value, name, named))
    data = as_dataset(data)
    if not isinstance(data, Mapping) or not data or named:
        return DataEntry(data, name)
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
