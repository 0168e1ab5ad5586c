"""Tensors on their way to a process that has other devices. A pickled tensor would keep its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fe._core.nest import leaves
from fe._core.part import is_ours
from fe.backend._dispatch import get_framework
from fe.op.tensorop import TensorOp


class Moving:
    """Is shown each object of one pickle.

    Args:
        device: That of the Network in this process.

    Attributes:
        tensors: Those that belong on the device over there. It is to be pickled last, and given to `arrive`.
    """

    def __init__(self, device: torch.device) -> None:
        self.tensors: list[torch.Tensor] = []
        self._on_host, self._slot = device.type == "cpu", type(get_framework("torch").slot(0))
        self._seen: dict[int, tuple[Any, Any]] = {}

    def stand_in(self, item: Any) -> torch.Tensor | None:
        """What to pickle in place of `item`, if anything."""
        if _has_values(item) and not item.is_cpu:
            if id(item) not in self._seen:
                copy = item.detach().cpu()
                copy = torch.nn.Parameter(copy, False) if isinstance(item, torch.nn.Parameter) else copy
                self._seen[id(item)] = item, copy.requires_grad_(item.requires_grad)
                self.tensors.append(copy)
            return self._seen[id(item)][1]
        if self._on_host and isinstance(item, TensorOp | self._slot):  # Only its holder shows where a tensor belongs.
            holds_own = isinstance(item, self._slot) or not is_ours(type(item))
            for value in leaves(vars(item)):
                if isinstance(value, torch.nn.Module):
                    self.tensors += [*value.parameters(), *value.buffers()]
                elif holds_own and isinstance(value, torch.Tensor):
                    self.tensors.append(value)
        return None


def _has_values(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item) and not item.is_meta


def arrive(tensors: Iterable[Any], device: torch.device) -> None:
    """Move unpickled `tensors` to `device` in place, since anything may refer to them."""
    for tensor in tensors:
        if _has_values(tensor) and tensor.is_cpu and device.type != "cpu":
            moved = tensor.detach().to(device)
            moved = torch.nn.Parameter(moved, False) if isinstance(tensor, torch.nn.Parameter) else moved
            torch.utils.swap_tensors(tensor, moved.requires_grad_(tensor.requires_grad))


@contextmanager
def staying(parts: Iterable[Any], device: torch.device) -> Iterator[None]:
    """An attribute whose tensors are all on `device` has them there after the block, which may load a CPU's."""
    places = [
        (part, name)
        for part in parts
        for name, value in vars(part).items()
        if {tensor.device for tensor in leaves(value) if isinstance(tensor, torch.Tensor)} == {device}
    ]
    yield
    arrive((leaf for part, name in places for leaf in leaves(getattr(part, name, None))), device)


def redirect(ops: Iterable[object], old: str, new: torch.device) -> None:
    """Ops that have kept the device which they were built for get the new one."""
    for op in ops:
        vars(op).update(
            {name: new for name, value in vars(op).items() if type(value) is torch.device and str(value) == old}
        )
