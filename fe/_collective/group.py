"""The protocol of a group, and how a batch is sharded in one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from fe._core.nest import get_batch_size

if TYPE_CHECKING:
    from fe.backend._handle import ModelHandle

Extra = TypeVar("Extra")
OnReplica = Callable[[dict[str, Any], Any, Any], tuple[dict[str, Any], Extra]]
"""A step on one shard. From its inputs, its number of samples and an `Invoke`, it gives its outputs and an extra."""


class Shard(dict[str, Any]):
    """One worker's part of a batch.

    Attributes:
        samples: How many of its samples count. An empty part is stood in for by the whole batch, with 0 here.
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
    """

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


def shard_of(count: int, rank: int, size: int) -> range:
    """The rows of `count` that belong to `rank`. Earlier ranks get the remainder, so rank 0 has the most."""
    each, extra = divmod(count, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def take_shard(batch: Mapping[str, Any], rank: int, size: int) -> Shard:
    """One worker's part of a whole batch."""
    count = get_batch_size(batch)
    rows = shard_of(count, rank, size)

    def cut(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(item) for key, item in value.items()}
        has_rows = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
        return value[rows.start : rows.stop] if rows and has_rows and len(value) == count else value

    return Shard(cut(batch), len(rows))
