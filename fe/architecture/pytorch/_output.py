"""What the last layer of every torch architecture shares."""

import torch


def full_precision(x: torch.Tensor) -> torch.Tensor:
    """`x` in at least float32. In half precision, a softmax or a sigmoid rounds to exactly 0 or 1."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
