"""A number or tensor that lasts between steps."""

from typing import Any

import torch

from fe.backend._framework import Tensor
from fe.backend._torch import devices
from fe.backend._torch.tracing import NOW


class TorchSlot:
    """Holds Python numbers for as long as no tensor flows in, so that counting costs nothing on a CPU.

    A graph needs a tensor to change in place. So once one has used the slot, its number lives in one for good.
    """

    def __init__(self, value: Any) -> None:
        self._value = value.detach().clone() if isinstance(value, torch.Tensor) else value
        self._dtype = None if isinstance(value, torch.Tensor) else torch.int64 if type(value) is int else torch.float64
        self._pinned = False

    def get(self) -> Any:
        value = self._in_graph() if NOW.recorder else self._value
        if not isinstance(value, torch.Tensor) or value.ndim:
            return value
        return value.item() if self._pinned and value.is_cpu and not NOW.recorder else value.clone()

    def set(self, value: Any) -> None:
        old, is_tensor = self._in_graph() if NOW.recorder else self._value, isinstance(value, torch.Tensor)
        if self._pinned or NOW.recorder:
            old.copy_(value.detach().reshape(old.shape)) if is_tensor else old.fill_(value)
        elif not is_tensor:
            self._value = value
        elif isinstance(old, torch.Tensor) and _layout(old) == _layout(value):
            old.copy_(value.detach())
        else:
            self._value = value.detach().clone()

    def add(self, value: Any) -> None:
        if self._pinned or NOW.recorder:
            self.set(self.get() + value)
        elif isinstance(total := self._value + value, int):
            self._value = total
        else:
            self.set(total)

    def move_to(self, device: Any) -> None:
        if self._pinned:
            self._value, self._pinned = self._value.item(), False
        elif isinstance(self._value, torch.Tensor):
            self._value = devices.copy(self._value, device)

    def _in_graph(self) -> Tensor:
        if recorder := NOW.recorder:
            if self._dtype and not self._pinned:
                with recorder.aside():
                    self._value = torch.as_tensor(self._value, dtype=self._dtype, device=recorder.device).clone()
                self._pinned = True
            recorder.reads.add_state(vars(self), "_value")
        return self._value


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device
