"""The gloo and NCCL backends of all of this process's groups. torch has only private names for reaching those."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import distributed_c10d

SPARE_SECONDS = {"gloo": 2, "nccl": 60}
"""How much longer than `timeout` a backend waits. Then gloo raises, whereas NCCL ends the process and names nobody."""


def entered() -> dict[str, int]:
    """How many collectives this process has entered on each backend."""
    return {name: backend._get_sequence_number_for_group() for name, backend in _backends().items()}


def uses_nccl() -> bool:
    return any(backend.name() == "nccl" for backend in _backends().values())


def set_timeouts(timeout: float) -> None:
    """Make each backend wait a little longer than `timeout`, so that the one to blame is known by then."""
    for backend in _backends().values():
        backend.set_timeout(datetime.timedelta(seconds=timeout + SPARE_SECONDS[backend.name()]))


@contextmanager
def waiting(timeout: float) -> Iterator[None]:
    """`set_timeouts` for the length of the block."""
    before = {name: backend.options._timeout for name, backend in _backends().items()}
    set_timeouts(timeout)
    try:
        yield
    finally:
        for name, backend in _backends().items():
            if name in before:
                backend.set_timeout(before[name])


def _backends() -> dict[str, Any]:
    """They have the same names in all of a group's processes."""
    found = {
        f"{name} {device.type}": group._get_backend(device)
        for group, name in list(distributed_c10d._world.pg_names.items())
        for device in group._device_types
    }
    return {name: each for name, each in found.items() if type(each).__name__ in _WATCHED}


_WATCHED = ("ProcessGroupGloo", "ProcessGroupNCCL")
