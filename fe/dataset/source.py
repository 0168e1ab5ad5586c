"""The interface of a data source: what a Pipeline asks of data that it reads in order."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from fe._collective import rows_to_load

__all__ = ["Order", "Reader", "Samples", "Shard", "Source"]


@dataclass(frozen=True)
class Order:
    """What decides the order of one pass over a source. It is the same on every rank.

    Attributes:
        seed: Seeds the shuffle. It follows from the run's seed, and differs for each pass and each data set.
        epoch: The epoch in which the pass began, from 1.
        shuffle: Whether to shuffle. If not, give the rows in the same order each time.
    """

    seed: int = 0
    epoch: int = 1
    shuffle: bool = False


@dataclass(frozen=True)
class Shard:
    """The part of each global batch that one rank needs.

    Attributes:
        rank: Which of the ranks that train together this is, from 0.
        ranks: How many there are.
        batch_size: The rows of a full global batch, over all ranks.
        keys: The keys that are needed, which may include some that ops write. None means all.
    """

    rank: int = 0
    ranks: int = 1
    batch_size: int = 1
    keys: Set[str] | None = None

    def rows(self, count: int) -> range:
        """This rank's rows of a global batch of `count`. One that is left with none takes the first rank's."""
        return rows_to_load(count, self.rank, self.ranks, self.batch_size)


@dataclass(slots=True)
class Samples:
    """Some rows, by key.

    Attributes:
        columns: For each key, an array or a list with an entry for each row that did not fail.
        count: The number of global rows that were read, if `columns` holds only the `Shard.rows(count)` of them. None
            means that it holds all, and the loader picks the rank's.
        failed: The error of each row that could not be read, by its place among the rows given. Such a row keeps its
            place and has no entry in `columns`. The Pipeline's `on_error` says what becomes of it.
        locate: Takes a place among the rows given, and returns that row's index and file, for errors.
    """

    columns: Mapping[str, np.ndarray | Sequence[Any]]
    count: int | None = None
    failed: Mapping[int, Exception] = field(default_factory=dict)
    locate: Callable[[int], tuple[int, str]] | None = None


class Reader(Protocol):
    """One pass over a source. If it has a `close()`, the loader calls that when it has done with it.

    A resume may come to lie some batches after a saved state. Those are read and dropped, unless the reader has a
    `skip(batches)`, which passes over up to that many, but never the last, and returns how many rows that was.
    """

    def read(self, count: int) -> Samples | None:
        """The next `count` global rows, or fewer if they are the last. None once the pass is over.

        `count` is the shard's `batch_size`. With one rank it may be a multiple of that, and must give the same rows.
        """

    def state_dict(self) -> dict[str, Any]:
        """The place after the last read, as new plain data that is the same on every rank. It follows every read."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before the first read: go to the place that `state_dict` returned, under the same order, on any shard."""


class Source(Protocol):
    """Data that is read in order, can be resumed anywhere, and lets each rank read only its own rows.

    It may also define `__len__`, the rows of a pass, and `fingerprint()`, a dict of short texts that change when its
    rows do, by which a resume tells that it has the data that the run began with.
    """

    def open(self, order: Order, shard: Shard) -> Reader:
        """A new reader at the start of a pass. Several may be open at once."""
