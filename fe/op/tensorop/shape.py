"""Ops that rearrange tensors."""

from collections.abc import Sequence

from fe._core.errors import check_count
from fe._core.keys import Keys, to_list
from fe.backend._arguments import parse_axes
from fe.backend._math import Tensor
from fe.backend.shape import permute, reshape
from fe.op.tensorop._keywise import KeywiseOp


class Reshape(KeywiseOp):
    """Gives each input another shape.

    Args:
        shape: The new shape, batch axis included. Use -1 for that axis, since the last batch may be short.
    """

    def __init__(
        self, inputs: Keys, outputs: Keys, shape: int | Sequence[int], mode: Keys = None, ds_id: Keys = None
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.shape = [check_count("Each size in shape", size, minimum=-1) for size in to_list(shape)]
        if self.shape.count(-1) > 1:
            raise ValueError(f"Only one size in shape can be -1, but got {shape}.")

    def _apply(self, tensor: Tensor) -> Tensor:
        return reshape(tensor, self.shape)


class Permute(KeywiseOp):
    """Reorders the axes of each input.

    Args:
        permutation: The new order, batch axis included. The default turns (N, H, W, C) into (N, C, H, W).
    """

    def __init__(
        self,
        inputs: Keys,
        outputs: Keys,
        permutation: Sequence[int] = (0, 3, 1, 2),
        mode: Keys = None,
        ds_id: Keys = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id)
        self.permutation = parse_axes(permutation, len(permutation), "permutation")

    def _apply(self, tensor: Tensor) -> Tensor:
        return permute(tensor, self.permutation)
