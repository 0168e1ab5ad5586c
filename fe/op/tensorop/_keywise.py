"""The base of built-in ops that write one key for each key that they read."""

from collections.abc import Mapping
from typing import Any

from fe._core.keys import Keys
from fe.backend._math import Tensor
from fe.op.tensorop.tensorop import TensorOp


class KeywiseOp(TensorOp):
    """Its `forward` takes and returns a list, even for one key."""

    def __init__(self, inputs: Keys, outputs: Keys, mode: Keys, ds_id: Keys) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        if not self.inputs or len(self.inputs) != len(self.outputs):
            raise ValueError(
                f"{type(self).__name__} takes at least one input, and one output for each, "
                f"but got inputs {self.inputs} and outputs {self.outputs}."
            )
        self.in_list = self.out_list = True

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Tensor]:
        return [self._apply(tensor) for tensor in as_list(data)]

    def _apply(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError


def as_list(data: Any) -> list[Tensor]:
    """The inputs of a `forward` as a list. A bare tensor is one input, rather than a list of its rows."""
    return list(data) if isinstance(data, list | tuple) else [data]
