"""The default process group of `torch.distributed` behind the group protocol."""

import atexit
import datetime
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from fe._collective.group import WorkerLost
from fe._collective.processes import Processes, buckets

_PATIENCE = datetime.timedelta(hours=12)
"""The others wait while rank 0 runs its traces, however slow. A worker that dies is noticed by its closed sockets."""


class TorchGroup(Processes):
    """Make it after `init_process_group`."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = self.replicas = dist.get_world_size()
        # Objects are on the host, and sending them through NCCL would wait for the device.
        self._host = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=_PATIENCE)

    @classmethod
    @functools.cache
    def from_environment(cls) -> Self:
        """The group that the script has set up, or else the one that the launcher's variables describe."""
        if not dist.is_initialized():
            _join()
            atexit.register(_leave)
        return cls()

    @classmethod
    def meeting(cls, rank: int, size: int, host: str, file: str, meet: Callable[[Any], list[Any]]) -> Self:
        """Form a group of processes that can `meet`, which gives each the values of all.

        On one machine they find each other through rank 0's `file`, since torch's TCP store listens on all interfaces.
        """
        hosts, files = zip(*meet((host, file)), strict=True)
        with _exchanging():
            if len(set(hosts)) == 1:
                store = dist.FileStore(files[0], size)
            elif rank:
                store = dist.TCPStore(hosts[0], meet(None)[0], size)
            else:
                store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False)
                meet(store.port)
            _join(store=store, rank=rank, world_size=size)
        return cls()

    def close(self) -> None:
        self._host = None
        _leave()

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


def _join(**where: Any) -> None:
    # Any optimizer imports this. Later, its default arguments would hold the group, and keep the sockets open for ever.
    importlib.import_module("torch._dynamo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE, **where)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(f"Another worker has died or raised, so this one cannot go on: {error}") from error
