"""Moving torch tensors."""

from typing import Any

import torch


def move(tensor: torch.Tensor, kind: str, index: int | None) -> Any:
    """`tensor` on a device of this `kind`: "cpu", "gpu", or another that torch knows."""
    return tensor.to(torch.device("cuda" if kind == "gpu" else kind, None if kind == "cpu" else index))
