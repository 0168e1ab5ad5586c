"""Form the default process group of `torch.distributed`, and leave it."""

import atexit
import datetime
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist

from fe._collective.group import WorkerLost
from fe._collective.pytorch.group import TorchGroup


class LaunchedGroup(TorchGroup):
    """The processes that a launcher has started. Make it after `init_process_group`."""

    def __init__(self, timeout: float) -> None:
        # Objects are on the host, and sending them through NCCL would wait for the device.
        patience = datetime.timedelta(seconds=timeout)
        super().__init__(None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=patience))

    @classmethod
    @functools.cache
    def from_environment(cls, timeout: float) -> Self:
        """The group that the script has set up, or else the one that the launcher's variables describe."""
        if not dist.is_initialized():
            _join(timeout)
            atexit.register(_leave)
        return cls(timeout)

    @classmethod
    def meeting(
        cls, rank: int, size: int, host: str, file: str, meet: Callable[[Any], list[Any]], timeout: float
    ) -> Self:
        """Form a group of processes that can `meet`, which gives each the values of all.

        On one machine they find each other through rank 0's `file`, since torch's TCP store listens on all interfaces.
        """
        hosts, files = zip(*meet((host, file)), strict=True)
        try:
            if len(set(hosts)) == 1:
                store = dist.FileStore(files[0], size)
            elif rank:
                store = dist.TCPStore(hosts[0], meet(None)[0], size)
            else:
                store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False)
                meet(store.port)
            _join(timeout, store=store, rank=rank, world_size=size)
        except RuntimeError as error:
            raise WorkerLost(f"Another worker died or raised before the group was formed: {error}") from error
        return cls(timeout)

    def close(self) -> None:
        super().close()
        _leave()


def _join(timeout: float, **where: Any) -> None:
    # Any optimizer imports this. Later, its default arguments would hold the group, and keep the sockets open for ever.
    importlib.import_module("torch._dynamo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **where)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
