"""The default process group of `torch.distributed` behind the group protocol."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from fe._collective.group import WorkerLost
from fe._collective.processes import Processes, buckets


class TorchGroup(Processes):
    """Make it after `init_process_group`.

    Args:
        host: The same processes on gloo, for what is on the host. None if the default group takes that.
    """

    is_torchs = True

    def __init__(self, host: "dist.ProcessGroup | None" = None) -> None:
        self.rank = dist.get_rank()
        self.size = self.replicas = dist.get_world_size()
        self._host = host
        self._solo: dist.ProcessGroup | None = None
        self._side: dist.ProcessGroup | None = None
        self._world: dist.ProcessGroup | None = None

    def close(self) -> None:
        self._host = self._solo = self._world = self._side = None

    def all_reduce(self, tensors: Sequence[Any]) -> list[Any]:
        totals: list[Any] = [None] * len(tensors)
        with torch.no_grad():
            sent = []
            # One travels while the next is packed.
            for bucket in buckets([tensor.dtype for tensor in tensors], [tensor.nbytes for tensor in tensors]):
                flat = torch.cat([tensors[index].reshape(-1) for index in bucket])
                with _exchanging():
                    sent.append((bucket, flat, dist.all_reduce(flat, async_op=True)))
            for bucket, flat, work in sent:
                with _exchanging():
                    work.wait()
                for index, part in zip(bucket, flat.split([tensors[i].numel() for i in bucket]), strict=True):
                    totals[index] = part.view(tensors[index].shape)
        return totals

    def total(self, numbers: ArrayLike) -> np.ndarray:
        return self._reduce(numbers, dist.ReduceOp.SUM)

    def most(self, numbers: ArrayLike) -> np.ndarray:
        return self._reduce(numbers, dist.ReduceOp.MAX)

    def _reduce(self, numbers: ArrayLike, op: dist.ReduceOp) -> np.ndarray:
        row = np.array(numbers, np.float64)
        with _exchanging():
            dist.all_reduce(torch.from_numpy(row), op, self._host)
        return row

    def exchange(self, values: Mapping[int, Any]) -> dict[int, Any]:
        others = values.keys() - {self.rank}
        messages = [pickle.dumps(values[rank], protocol=5) if rank in others else b"" for rank in range(self.size)]
        lengths, coming = list(map(len, messages)), torch.zeros(self.size, dtype=torch.int64)
        with _exchanging():
            dist.all_to_all_single(coming, torch.tensor(lengths), group=self._host)
            sent = torch.from_numpy(np.frombuffer(bytearray().join(messages), np.uint8))
            received = torch.zeros(int(coming.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, coming.tolist(), lengths, group=self._host)
        parts = enumerate(received.split(coming.tolist()))
        found = {rank: pickle.loads(part.numpy().data) for rank, part in parts if len(part)}
        return dict(sorted([*found.items(), *([(self.rank, values[self.rank])] if self.rank in values else [])]))

    def holding(self, handles: Sequence[object]) -> AbstractContextManager[None]:
        if self._solo is None:  # All ranks must make a group, even those that are not in it.
            self._solo = dist.new_group([0])
        return nullcontext()

    def side_channel(self) -> Any:
        if self._side is None:
            self._side = dist.new_group(backend=None if dist.get_backend() == "fake" else "gloo")
        return self._side

    @contextmanager
    def hidden(self, hide: bool = True) -> Iterator[None]:
        before = dist.group.WORLD
        self._world = self._world if before is self._solo else before
        dist.group.WORLD = self._solo if hide else self._world
        try:
            yield
        finally:
            dist.group.WORLD = before

    def _gather_bytes(self, own: np.ndarray) -> Sequence[np.ndarray]:
        parts = [np.empty_like(own) for _ in range(self.size)]
        with _exchanging():
            dist.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(own), self._host)
        return parts

    def _broadcast_bytes(self, own: np.ndarray) -> np.ndarray:
        with _exchanging():
            dist.broadcast(torch.from_numpy(own), 0, self._host)
        return own


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(f"Another worker has died or raised, so this one cannot go on: {error}") from error
