"""An error-correcting output layer on torch."""

from collections.abc import Sequence

import torch
from torch import nn

from fe._core.errors import check_count
from fe._core.keys import to_list
from fe.layers._hadamard import distance_offset, hadamard_codes
from fe.layers._settings import head_widths


class HadamardCode(nn.Module):
    """A replacement for a dense layer with softmax, which predicts each class as an error-correcting code.

    Dense layers with tanh predict the code. A class's probability falls with the L1 distance to its own code.

    Args:
        in_features: The size of the flattened input. A list takes a list of inputs, and each predicts a part of the
            code.
        n_classes: The number of classes.
        code_length: A power of 2 that is at least `n_classes`. None takes the smallest.
        max_prob: The highest probability that a class can get.
        power: How steeply a probability falls with the distance.
    """

    def __init__(
        self,
        in_features: int | Sequence[int],
        n_classes: int,
        code_length: int | None = None,
        max_prob: float = 0.95,
        power: float = 1.0,
    ) -> None:
        super().__init__()
        codes = hadamard_codes(n_classes, code_length)
        sizes = [check_count("in_features", size) for size in to_list(in_features)]
        self.heads = nn.ModuleList(map(nn.Linear, sizes, head_widths(codes.shape[1], len(sizes))))
        self.register_buffer("_codes", torch.from_numpy(codes), persistent=False)
        self._offset, self._power = distance_offset(codes, max_prob, power), power

    def forward(self, x: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
        inputs = [x] if isinstance(x, torch.Tensor) else x
        if len(inputs) != len(self.heads):
            raise ValueError(f"HadamardCode has in_features for {len(self.heads)} inputs, but got {len(inputs)}.")
        code = torch.cat([head(part.flatten(1)) for head, part in zip(self.heads, inputs, strict=True)], 1)
        with torch.autocast(code.device.type, enabled=False):
            code = code.to(torch.promote_types(code.dtype, torch.float32)).tanh()
            # Between values in [-1, 1] and codes of -1 and 1, the L1 distance is linear.
            distance = (code.shape[1] - code @ self._codes.T.to(code.dtype)).clamp(min=0)
            return (-self._power * (distance + self._offset).log()).softmax(1)
