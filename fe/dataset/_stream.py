"""Data that can only be read in order."""

import bisect
import copy
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn, Self

from fe._core.errors import DataError, check_count, warn
from fe._core.seeds import derive
from fe._state.codec import NotPlain, encode
from fe.dataset._foreign import can_resume, has_state, is_data_loader, set_epoch
from fe.dataset._recording import Recording
from fe.dataset._samples import to_sample
from fe.dataset._summary import DatasetSummary
from fe.dataset.dataset import FEDataset, InMemoryDataset
from fe.op.numpyop._block import own
from fe.op.numpyop._draws import seeding
from fe.op.numpyop._generators import OwnGenerator, Salts, generators_of, salts_of

_CHEAP_SECONDS = 2e-3
"""A state that takes longer than this to copy is taken less often, so that it costs a twentieth of the time."""


class _Pass(NamedTuple):
    """One time through an iterable: the number of its first item, and how many passes came before."""

    first: int
    before: int


class _Mark(NamedTuple):
    """The iterable's own state just before it gave the item `number`, which lies in the pass `within`."""

    number: int
    within: _Pass
    state: Any


class Stream:
    """Numbers the items of an iterable, and keeps those that were looked at until they are consumed.

    The numbers go on from one pass into the next, until `end_epoch` starts them from 0 again.

    Attributes:
        restarts: It can be iterated afresh. An iterator goes on from where it stood instead.
        repeats: Every pass is seeded as the first one is, as an evaluation needs.
        has_state: A resume uses the iterable's own `state_dict`, and need not read it again from its start.
        ignores_state: For the time being, `load_state_dict` does nothing.
        consumed: The number of the first item that is still to be used.
        name: The Pipeline's argument that it came from, which sets its draws apart from those of other streams.
    """

    def __init__(
        self, items: Iterable[Any], make: Callable[[], Iterable[Any]] | None = None, repeats: bool = False
    ) -> None:
        self._items: Any = Recording(items) if repeats and isinstance(items, Iterator) else items
        self._factory = make
        self.restarts = not isinstance(self._items, Iterator)
        self.repeats = repeats
        self.has_state = can_resume(self._items)
        self.ignores_state = False
        self.consumed = 0
        self.name = ""
        self._salts: Salts = {}
        self._own: list[OwnGenerator] = []
        self._iterator: Iterator[Any] | None = None
        self._ahead: deque[dict[str, Any]] = deque()
        self._read = 0
        self._passes = [_Pass(0, 0)]
        self._marks: deque[_Mark] = deque()
        self._next_mark = 0.0
        self._first_state: Any = None
        self._ended = self._begun = self._cut_short = self._replaying = False

    def __getstate__(self) -> dict[str, Any]:
        """A running generator cannot be pickled, so a copy reads its way to the same place if it can."""
        if not (self.restarts or self._factory):
            return vars(self)
        twin = object.__new__(Stream)
        vars(twin).update(vars(self), _items=None if self._factory else self._items, _own=[])
        twin._start_from(self._place())
        return vars(twin)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        """Use up the next item."""
        for item in self.peek(self.consumed, 1):
            self.seek(self.consumed + 1)
            return item
        raise StopIteration

    @property
    def is_recorded(self) -> bool:
        """Whether its passes repeat because the items of an iterator are kept."""
        return isinstance(self._items, Recording)

    def peek(self, start: int, count: int, seed: int | None = None, origin: int | None = None) -> list[dict[str, Any]]:
        """The `count` items from number `start` on, or as many as there are. `seed` seeds the code that makes each.

        They end with the first pass that begins at or after `origin`, which is by default the first item to be used.
        """
        origin = self.consumed if origin is None else origin
        stop = start + count
        if self._read < stop:
            self._read_to(stop, seed, origin)
        ending = bisect.bisect_left(self._passes, (origin,)) + 1
        if ending < len(self._passes):
            stop = max(start, min(stop, self._passes[ending].first))
        return list(itertools.islice(self._ahead, start - self.consumed, stop - self.consumed))

    def take(self, start: int, count: int, seed: int | None = None) -> list[dict[str, Any]]:
        """Like `peek`, for a generator that must not end."""
        if len(items := self.peek(start, count, seed, 0)) < count:
            raise DataError(f"The generator ended after {self._read} samples. Let it loop, with `while True:`.")
        return items

    def index_of(self, number: int) -> int:
        """The place of an item in its pass."""
        return number - self._pass_of(number).first

    def seek(self, number: int) -> None:
        """Make `number` the next item to be used."""
        if number < self.consumed and self._read:
            if not self.restarts:
                raise DataError(
                    f"A generator cannot go back from item {self.consumed} to item {number}. Make a new one to resume."
                )
            self._start_from(_Mark(0, _Pass(0, self._passes[0].before), None))
        for _ in range(min(number - self.consumed, len(self._ahead))):
            self._ahead.popleft()
        while len(self._marks) > 1 and self._marks[1].number < number:
            self._marks.popleft()
        self.consumed = number

    def resume(self, number: int) -> None:
        """Like `seek`, for a saved position."""
        self.seek(number)
        self._replaying = number > self._read and not self._marks

    def end_epoch(self) -> None:
        """Let the next epoch start with a new pass, if the stream can."""
        if not self.restarts:
            self._ended = False  # Some iterators go on after they have stopped once.
            return
        current = self._pass_of(self.consumed - 1)
        ends = [later.first for later in self._passes if later > current] + [self._read] * self._ended
        if self._marks and ends and not self.repeats:  # Its state may tell of earlier passes, so the mark is kept.
            self.seek(ends[0])
        else:
            self._start_from(_Mark(0, _Pass(0, 0 if self.repeats else current.before + 1), None))
            self.consumed = 0
            self._take_back(self._items)

    def read_afresh(self) -> None:
        """Forget the items that were looked at but not used, if they can be read again."""
        if self.restarts:
            self._start_from(self._place())

    @contextmanager
    def lent(self) -> Iterator[None]:
        """During the block, another reader may go through the iterable. Its own state is then made true again."""
        self._take_back(self._items)
        try:
            yield
        finally:
            if self.has_state or self._first_state is not None:
                self._start_from(self._place())
                self._cut_short = True

    def state_dict(self) -> dict[str, Any]:
        """The next item to be used, and the nearest place before it from which the iterable can be read."""
        number, within, state = self._place()
        saved: dict[str, Any] = {"passes": within.before, "consumed": self.consumed}
        if number:
            saved |= {"first": within.first, "number": number, "state": state}
        if self._salts:
            saved["salts"] = dict(self._salts)
        return saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to what `state_dict` returned. Nothing is read until an item is asked for."""
        if self.ignores_state:
            return
        within = _Pass(state.get("first", 0), 0 if self.repeats else state["passes"])
        mark = _Mark(state.get("number", 0), within, state.get("state"))
        same_salts = state.get("salts", {}).items() <= self._salts.items()
        self._salts.update(state.get("salts", {}))
        if state["consumed"] == self.consumed and within in self._passes and same_salts:
            return
        if self.restarts or (self.has_state and mark.state is not None):
            self._start_from(mark)
            self.consumed = mark.number
        self.resume(state["consumed"])

    def _pass_of(self, number: int) -> _Pass:
        return self._passes[max(bisect.bisect_left(self._passes, (number + 1,)) - 1, 0)]

    def _place(self) -> _Mark:
        if self._marks and self._marks[0].number < self.consumed:
            return self._marks[0]
        within = self._pass_of(self.consumed - 1)
        return _Mark(within.first, within, None)

    def _start_from(self, mark: _Mark) -> None:
        resumes = self.has_state and mark.state is not None
        self._cut_short |= self._iterator is not None and (self.repeats or not self._ended)
        self._iterator, self._ended, self._replaying, self._ahead = None, False, False, deque()
        self._passes, self._marks = [mark.within], deque([mark] if resumes else [])
        self._read = mark.number if resumes else mark.within.first

    def _read_to(self, stop: int, seed: int | None, origin: int) -> None:
        if self._replaying:
            self._replaying = False
            warn(
                f"Resuming a stream reads its first {self.consumed - self._read} items again and discards them. The "
                "run goes on exactly only if the stream gives the same items every time."
            )
        if self.restarts and self._iterator is None and not self.is_recorded:
            salts = salts_of({"": self._items}, self._salts)  # An iterator's own generators go on, and are replayed.
            self._own = list(generators_of(self._items, salts[""]).values()) if salts else []
        apart = () if self.name in ("", "train_data") else (self.name,)
        with nullcontext() if seed is None else seeding(self._own) as reseed:
            while self._read < stop and (not self._ended or self._begin_pass(origin)):
                within, opens = self._passes[-1], self._iterator is None
                if reseed and seed is not None:
                    # What opens a pass draws as it did at its start, as for a shuffle, also when it goes on from a
                    # mark. The item that it then gives has other draws, which is why a mark lies before a used one.
                    reseed(derive(seed, "stream", within.before, 0 if opens else self._read - within.first, *apart))
                state = self._own_state() if self.has_state and self._read == stop - 1 and not opens else None
                if self._iterator is None:
                    self._iterator = self._open()
                try:
                    item = next(self._iterator)
                except StopIteration:
                    self._ended = True
                    continue
                if state is not None:
                    self._marks.append(_Mark(self._read, within, state))
                if self._read >= self.consumed:
                    self._ahead.append(own(to_sample(item)))  # A generator may fill one array again and again.
                self._read += 1

    def _begin_pass(self, origin: int) -> bool:
        last = self._passes[-1]
        if not self.restarts or self.repeats or last.first >= min(origin, self._read):
            return False
        self._passes.append(_Pass(self._read, last.before + 1))
        self._iterator, self._ended = None, False
        return True

    def _take_back(self, items: Any) -> None:
        """Note the iterable's first state, or go back to that if a pass was left midway: it might go on from there."""
        holder = items.dataset if is_data_loader(items) else items
        if not self._begun and self.restarts and has_state(holder):
            with suppress(AttributeError):  # Some have no state until they are iterated, and then start afresh.
                self._first_state = copy.deepcopy(holder.state_dict())
        elif self._cut_short and self._first_state is not None:
            holder.load_state_dict(copy.deepcopy(self._first_state))
        self._begun, self._cut_short = True, False

    def _open(self) -> Iterator[Any]:
        items: Any = self._factory() if self._factory and self._items is None else self._items
        self._take_back(items)
        if self.restarts and not self.repeats:
            set_epoch(items, self._passes[-1].before)
        if self._read > self._passes[-1].first:
            items.load_state_dict(copy.deepcopy(self._marks[0].state))
        return iter(items)

    def _own_state(self) -> Any:
        if time.monotonic() < self._next_mark:
            return None
        started = time.thread_time()
        state = copy.deepcopy(self._items.state_dict())
        if not self._marks:
            try:
                encode(state, {})
            except NotPlain:  # No checkpoint could hold it.
                self.has_state, state = False, None
        elif (cost := time.thread_time() - started) > _CHEAP_SECONDS:
            self._next_mark = time.monotonic() + 20 * cost
        return state


class GeneratorDataset(FEDataset):
    """Samples from a generator. Each epoch goes on where the last one stopped, and nothing is shuffled.

    As `eval_data`, the samples of the first evaluation are kept, and every later one scores those.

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

    def __fe_keys__(self) -> list[str]:
        return list(self._upcoming())

    def _upcoming(self) -> dict[str, Any]:
        return self._stream.take(self._stream.consumed, 1)[0]
