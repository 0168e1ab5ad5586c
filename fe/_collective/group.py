"""The protocol of a group, and how a batch is sharded in one."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fe._core.nest import get_batch_size

if TYPE_CHECKING:
    from fe.backend._handle import ModelHandle

Extra = TypeVar("Extra")
Result = TypeVar("Result")
OnReplica = Callable[[dict[str, Any], Any, Any], tuple[dict[str, Any], Extra]]
"""A step on one shard. From its inputs, its number of samples and an `Invoke`, it gives its outputs and an extra."""


class Shard(dict[str, Any]):
    """One worker's part of a batch.

    Attributes:
        samples: How many of its samples count. An empty part is stood in for by another, with 0 here.
    """

    def __init__(self, values: Mapping[str, Any], samples: int) -> None:
        super().__init__(values)
        self.samples = samples


def samples_in(batch: Mapping[str, Any]) -> int:
    """How many samples of a batch, or of a shard, count."""
    return batch.samples if isinstance(batch, Shard) else get_batch_size(batch)


class WorkerLost(ConnectionError):
    """A collective failed, because another worker died or raised."""


class Group:
    """A group of one. Every member of a larger one must make the same calls in the same order.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        replicas: The number of shards of a batch. It exceeds `size` where one process drives several devices.
        is_torchs: It is the default process group of `torch.distributed`, so DDP and FSDP2 can run on it.
    """

    is_torchs = False
    rank = 0
    size = 1
    replicas = 1

    def all_reduce(self, tensors: Sequence[Any]) -> list[Any]:
        """Each dense tensor added up over all replicas. It works inside a compiled step."""
        return list(tensors)

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each process, by rank, in every process."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """The `value` of rank 0, in every process."""
        return value

    def exchange(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Send each of `values` to the process of its rank. Returns what this one was sent, by the sender's rank."""
        return {rank: sent[self.rank] for rank, sent in enumerate(self.gather(values)) if self.rank in sent}

    def total(self, numbers: ArrayLike) -> np.ndarray:
        """A row of numbers on the host, added up over all processes."""
        return np.sum(self._rows(numbers), 0)

    def most(self, numbers: ArrayLike) -> np.ndarray:
        """Like `total`, but the largest of each."""
        return np.max(self._rows(numbers), 0)

    def _rows(self, numbers: ArrayLike) -> list[np.ndarray]:
        return self.gather(np.asarray(numbers, np.float64))

    def from_first(self, work: Callable[[], Result]) -> Result:
        """What `work` returns or raises on rank 0, in every process."""
        if self.rank:
            raised, value = self.broadcast(None)
            if raised:
                raise value
            return value
        try:
            value = work()
        except Exception as error:
            if self.size > 1:
                self.broadcast((True, _portable(error)))
            raise
        return self.broadcast((False, value))[1]

    def side_channel(self) -> Any:
        """A group of the same processes for `torch.distributed.checkpoint` in a thread, if they have one."""
        return None

    def hidden(self, hide: bool = True) -> AbstractContextManager[None]:
        """During the block, which rank 0 enters alone, the framework tells other code that it has one process.

        Within it, the group itself can be used only in an inner block with `hide=False`.
        """
        return nullcontext()

    def spread(
        self, step: OnReplica[Extra], add: Callable[[Sequence[Extra], Sequence[int]], Extra]
    ) -> OnReplica[Extra]:
        """`step`, made to run on each of this process's replicas. `add` joins their extras, given their samples."""
        return step

    def holding(self, handles: Sequence["ModelHandle"]) -> AbstractContextManager[None]:
        """During the block, these models are on all of this process's replicas."""
        return nullcontext()

    def once(self, action: Callable[[], None]) -> None:
        """From inside a step, run `action` once for all of this process's replicas."""
        action()


ALONE = Group()


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return WorkerLost(f"Worker 0 has raised {type(error).__name__}: {error}")


def shard_of(count: int, rank: int, size: int, full: int = 0) -> range:
    """The rows of `count` that belong to `rank`. Earlier ranks get the remainder, so rank 0 has the most.

    If a `full` batch gives each rank two rows, a short one goes to fewer ranks, since batch norm cannot take one.
    """
    if count < 2 * size <= full:
        size = max(count // 2, 1)
    each, extra = divmod(count, size)
    start = min(rank * each + min(rank, extra), count)
    return range(start, min(start + each + (rank < extra), count))


def rows_to_load(count: int, rank: int, size: int, full: int = 0) -> range:
    """Like `shard_of`, but a rank that is left with no row takes the first rank's, to keep in step."""
    return shard_of(count, rank, size, full) or shard_of(count, 0, size, full)
