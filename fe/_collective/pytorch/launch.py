"""Form the default process group of `torch.distributed`, and leave it."""

import atexit
import datetime
import importlib
import os
import secrets
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Self

import torch
import torch.distributed as dist

from fe._collective.group import WorkerLost
from fe._collective.pytorch import backends
from fe._collective.pytorch.group import TorchGroup
from fe._collective.pytorch.watchdog import Watchdog, is_loss
from fe._collective.variables import Seat, seat
from fe._collective.watch import Counts, kept_waiting

_formed: "weakref.WeakKeyDictionary[Any, LaunchedGroup]" = weakref.WeakKeyDictionary()
"""By default process group, since a script may destroy one and set up another."""


class LaunchedGroup(TorchGroup):
    """The processes that a launcher has started. Make it after `init_process_group`."""

    def __init__(self, timeout: float) -> None:
        # Objects are on the host, and sending them through NCCL would wait for the device.
        has_gloo = "gloo" in dist.get_backend() or dist.get_backend() == "fake"
        super().__init__(None if has_gloo else dist.new_group(backend="gloo", timeout=_patience(timeout)))
        self._watchdog: Watchdog | None = None

    @classmethod
    def from_environment(cls, timeout: float) -> "LaunchedGroup":
        """The group that the script has set up, or else the one that the launcher's variables describe."""
        if dist.is_initialized() and dist.group.WORLD in _formed:
            return _formed[dist.group.WORLD]
        if dist.is_initialized() and dist.get_backend() == "fake":  # torch's stand-in for any number of others.
            return _formed.setdefault(dist.group.WORLD, cls(timeout))
        if dist.is_initialized():
            store, rank, size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
        else:
            own = seat()
            store, rank, size = _open_store(own, timeout), own.rank, own.size
        with _roll_call(store, rank, size, timeout):
            if not dist.is_initialized():
                _join(dist.PrefixStore(_name_of_start(store, rank, size, timeout), store), rank, size, timeout)
                atexit.register(_leave_at_exit)
            group = cls(timeout)
            with backends.waiting(timeout):
                start = group.gather(secrets.token_hex(8))[0]  # torchrun keeps its store when it starts workers anew.
        if size > 1:
            group._watchdog = Watchdog(dist.PrefixStore(f"fe/{start}", store.clone()), rank, size)
        _formed[dist.group.WORLD] = group
        return group

    @classmethod
    def meeting(
        cls, rank: int, size: int, host: str, file: str, meet: Callable[[Any], list[Any]], timeout: float
    ) -> Self:
        """Form a group of processes that can `meet`, which gives each the values of all.

        On one machine they find each other through rank 0's `file`, since torch's TCP store listens on all interfaces.
        """
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        hosts, files = zip(*meet((host, file)), strict=True)
        try:
            if len(set(hosts)) == 1:
                store = dist.FileStore(files[0], size)
            elif rank:
                store = dist.TCPStore(hosts[0], meet(None)[0], size)
            else:
                store = dist.TCPStore(host, 0, size, is_master=True, wait_for_workers=False)
                meet(store.port)
            _join(store, rank, size, timeout)
        except RuntimeError as error:
            raise WorkerLost(f"Another worker died or raised before the group was formed: {error}") from error
        backends.set_timeouts(timeout)
        return cls(timeout)

    def watching(self, timeout: float) -> AbstractContextManager[None]:
        """During the block, a worker that raises, or that keeps the others waiting for `timeout`, ends the job."""
        return self._watchdog.watching(timeout) if self._watchdog else nullcontext()

    def entered(self) -> Counts:
        """How many collectives this process has entered, on each process group."""
        return backends.entered()

    def is_loss(self, error: BaseException) -> bool:
        return is_loss(error)

    def leave(self, failed: bool) -> None:
        """Leave the group, but after a failure not through NCCL, which would wait for workers that wait for this."""
        self.close()
        if dist.is_initialized() and not (failed and backends.uses_nccl()):
            dist.destroy_process_group()


def follow(models: Iterable[torch.nn.Module]) -> None:
    """Make the models' GPU the current one, which NCCL takes for a barrier or an object."""
    for weight in (weight for model in models for weight in model.parameters() if weight.is_cuda):
        return torch.cuda.set_device(weight.device)


def _patience(timeout: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=timeout + backends.SPARE_SECONDS["gloo"])


def _open_store(own: Seat, timeout: float) -> dist.Store:
    """As `env://` does, except that it does not wait for the others, whose absence could then not be named."""
    hosts = not own.rank and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(
            own.host, own.port, own.size, hosts, _patience(timeout), wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError as error:
        advice = "MASTER_PORT chooses another port." if hosts else "Worker 0 has not got this far, or is out of reach."
        error.add_note(f"The workers were to meet at {own.host}:{own.port}. {advice}")
        raise


@contextmanager
def _roll_call(store: dist.Store, rank: int, size: int, timeout: float) -> Iterator[None]:
    """If the block fails after `timeout`, name the workers that have not reached it."""
    began, missing = time.monotonic(), []
    store.set(f"fe/present/{rank}", "")
    try:
        yield
    except (RuntimeError, WorkerLost) as error:
        with suppress(RuntimeError):
            missing = [other for other in range(size) if not store.check([f"fe/present/{other}"])]
        if missing and time.monotonic() - began >= timeout:
            raise TimeoutError(f"{kept_waiting(missing, timeout)} The group was never formed.") from error
        raise


def _name_of_start(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """A name that no earlier start has had, whose dead workers' addresses may still be in torchrun's store."""
    own, deadline = secrets.token_hex(8), time.monotonic() + timeout
    if rank:
        store.set(f"fe/asks/{rank}", own)
        name = store.get(f"fe/answer/{own}").decode()
        store.set(f"fe/{name}/{rank}", "")
        return name
    while waiting := [other for other in range(1, size) if not store.check([f"fe/{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise WorkerLost(f"Workers {waiting} have not joined the group.")
        for question in filter(lambda key: store.check([key]), (f"fe/asks/{other}" for other in waiting)):
            store.set(f"fe/answer/{store.get(question).decode()}", own)
        time.sleep(0.02)
    return own


def _join(store: dist.Store, rank: int, size: int, timeout: float) -> None:
    # Any optimizer imports this. Later, its default arguments would hold the group, and keep the sockets open for ever.
    importlib.import_module("torch._dynamo")
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_patience(timeout))


def _leave_at_exit() -> None:
    if dist.is_initialized() and (group := _formed.pop(dist.group.WORLD, None)):
        has_raised = hasattr(sys, "last_value")  # The script ends with an exception, perhaps from between two calls.
        group.leave(has_raised or bool(group._watchdog and group._watchdog.failed))
