"""The default process group of `torch.distributed` behind the group protocol."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fe._collective.group import Group, WorkerLost

_BUCKET_BYTES = 8 << 20


class TorchGroup(Group):
    """Make it after `init_process_group`."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = self.replicas = dist.get_world_size()
        # Objects are on the host, and sending them through NCCL would wait for the device.
        self._host = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        totals: list[Any] = [None] * len(tensors)
        with torch.no_grad():
            sent = []
            for bucket in _buckets(tensors):  # One travels while the next is packed.
                flat = torch.cat([tensors[index].reshape(-1) for index in bucket])
                with _exchanging():
                    sent.append((bucket, flat, dist.all_reduce(flat, async_op=True)))
            for bucket, flat, work in sent:
                with _exchanging():
                    work.wait()
                for index, part in zip(bucket, flat.split([tensors[i].numel() for i in bucket]), strict=True):
                    totals[index] = part.view(tensors[index].shape)
        return totals

    def gather(self, value: Any) -> list[Any]:
        sent, parts = pickle.dumps(value), [b""] * self.size
        with _exchanging():
            dist.all_gather_object(parts, sent, self._host)
        return [value if rank == self.rank else pickle.loads(part) for rank, part in enumerate(parts)]

    def broadcast(self, value: Any) -> Any:
        box = [b"" if self.rank else pickle.dumps(value)]
        with _exchanging():
            dist.broadcast_object_list(box, 0, self._host)
        return pickle.loads(box[0]) if self.rank else value


def _buckets(tensors: Sequence[Any]) -> Iterator[list[int]]:
    """The indices of the tensors, in runs of one dtype that are worth a message each."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, held = [], 0
        for index, tensor in enumerate(tensors):
            if tensor.dtype is dtype:
                bucket.append(index)
                held += tensor.numel() * tensor.element_size()
                if held >= _BUCKET_BYTES:
                    yield bucket
                    bucket, held = [], 0
        if bucket:
            yield bucket


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(f"Another worker has died or raised, so this one cannot go on: {error}") from error
