"""Data that can only be read in order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

from fe._core.errors import DataError, check_count, warn
from fe._core.seeds import derive
from fe.dataset._samples import to_sample
from fe.dataset._summary import DatasetSummary
from fe.dataset.dataset import FEDataset, InMemoryDataset
from fe.op.numpyop._block import own
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import OwnGenerator, Salts, generators_of, salts_of


class Stream:
    """Numbers the items of an iterable, and keeps those that were looked at until they are consumed.

    Attributes:
        restarts: Each epoch iterates afresh. An iterator goes on from where it stood instead.
        consumed: The number of the first item that is still to be used.
        name: The Pipeline's argument that it came from, which sets its draws apart from those of other streams.
    """

    def __init__(self, items: Iterable[Any], make: Callable[[], Iterable[Any]] | None = None) -> None:
        self._make = make
        self.restarts = not isinstance(items, Iterator)
        self.consumed = 0
        self.name = ""
        self._salts: Salts = {}
        self._own: list[OwnGenerator] = []
        self._items = items
        self._iterator: Iterator[Any] | None = None
        self._ahead: deque[dict[str, Any]] = deque()
        self._read = 0
        self._passes = 0

    def __getstate__(self) -> dict[str, Any]:
        """A running generator cannot be pickled, so a copy reads its way to the same place if it can."""
        if not (self.restarts or self._make):
            return vars(self)
        items = None if self._make else self._items
        return {**vars(self), "_items": items, "_iterator": None, "_ahead": deque(), "_read": 0, "_own": []}

    def peek(self, start: int, count: int, seed: int | None = None) -> list[dict[str, Any]]:
        """The `count` items from number `start` on, or as many as there are. `seed` seeds the code that makes each."""
        if self._read < start + count:
            if self.restarts and self._iterator is None:  # An iterator's own generators go on, and are replayed.
                salts = salts_of({"": self._items}, self._salts)
                self._own = list(generators_of(self._items, salts[""]).values()) if salts else []
            apart = () if self.name in ("", "train_data") else (self.name,)
            with nullcontext() if seed is None else seeding(self._own) as reseed:
                while self._read < start + count:
                    if reseed and seed is not None:
                        reseed(derive(seed, "stream", self._passes, self._read, *apart))
                    if self._iterator is None:
                        self._iterator = iter(self._make() if self._make and self._items is None else self._items)
                    try:
                        item = next(self._iterator)
                    except StopIteration:
                        break
                    if self._read >= self.consumed:
                        self._ahead.append(own(to_sample(item)))  # A generator may fill one array again and again.
                    self._read += 1
        return list(itertools.islice(self._ahead, start - self.consumed, start - self.consumed + count))

    def take(self, start: int, count: int, seed: int | None = None) -> list[dict[str, Any]]:
        """Like `peek`, for a generator that must not end."""
        if len(items := self.peek(start, count, seed)) < count:
            raise DataError(f"The generator ended after {self._read} samples. Let it loop, with `while True:`.")
        return items

    def seek(self, number: int) -> None:
        """Make `number` the next item to be used."""
        if number < self.consumed and self._read:
            if not self.restarts:
                raise DataError(
                    f"A generator cannot go back from item {self.consumed} to item {number}. Make a new one to resume."
                )
            self._rewind()
        for _ in range(min(number - self.consumed, len(self._ahead))):
            self._ahead.popleft()
        self.consumed = number

    def resume(self, number: int) -> None:
        """Like `seek`, for a saved position."""
        if number > self._read:
            warn(
                f"Resuming a stream reads its first {number} items again and discards them. The run goes on exactly "
                "only if the stream gives the same items every time."
            )
        self.seek(number)

    def end_epoch(self) -> None:
        """Let the next epoch start from the beginning, if the stream can."""
        if self.restarts:
            self._rewind()
            self._passes += 1

    def state_dict(self) -> dict[str, Any]:
        """How far the stream is at the level of epochs."""
        salts = {"salts": dict(self._salts)} if self._salts else {}
        return {"passes": self._passes, "consumed": 0 if self.restarts else self.consumed, **salts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to what `state_dict` returned."""
        if self.restarts:
            self._rewind()
            self._passes = state["passes"]
            self._salts.update(state.get("salts", {}))
        else:
            self.resume(state["consumed"])

    def _rewind(self) -> None:
        self._iterator = None
        self._ahead.clear()
        self._read = self.consumed = 0


class GeneratorDataset(FEDataset):
    """Samples from a generator. Each epoch goes on where the last one stopped, and nothing is shuffled.

    Args:
        generator: An iterator that yields one dict per sample, or a function that returns one.
        samples_per_epoch: How many samples make an epoch.
    """

    def __init__(self, generator: Iterable[Any] | Callable[[], Iterable[Any]], samples_per_epoch: int) -> None:
        items = generator() if callable(generator) else generator
        if not isinstance(items, Iterable):
            raise TypeError(f"GeneratorDataset takes a generator of samples, but got {generator!r}.")
        self.samples_per_epoch = check_count("samples_per_epoch", samples_per_epoch)
        self._stream = Stream(iter(items), generator if callable(generator) else None)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """The generator's next sample, whatever the index."""
        self._position(index)
        sample = self._upcoming()
        self._stream.seek(self._stream.consumed + 1)
        return sample

    def split(self, *fractions: Any, **options: Any) -> NoReturn:  # type: ignore[override]
        """Always raises, since a generator's samples have no indices."""
        raise TypeError("A GeneratorDataset cannot be split. Make one for each part, each with its own generator.")

    def summary(self) -> DatasetSummary:
        """The epoch's size, and the keys of the next sample, which is not used up."""
        return DatasetSummary(len(self), InMemoryDataset([self._upcoming()]).summary().keys, [], num_inspected=1)

    def state_dict(self) -> dict[str, Any]:
        """How many samples were used."""
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Pass over the samples that were used when `state_dict` was called."""
        self._stream.load_state_dict(state)

    def _keys(self) -> list[str]:
        return list(self._upcoming())

    def _upcoming(self) -> dict[str, Any]:
        return self._stream.take(self._stream.consumed, 1)[0]
