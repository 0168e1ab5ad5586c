"""The default process group of `torch.distributed` behind the group protocol."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fe._collective.group import WorkerLost
from fe._collective.processes import Processes, buckets


class TorchGroup(Processes):
    """Make it after `init_process_group`.

    Args:
        host: The same processes on gloo, for what is on the host. None if the default group takes that.
    """

    def __init__(self, host: "dist.ProcessGroup | None" = None) -> None:
        self.rank = dist.get_rank()
        self.size = self.replicas = dist.get_world_size()
        self._host = host

    def close(self) -> None:
        self._host = None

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
