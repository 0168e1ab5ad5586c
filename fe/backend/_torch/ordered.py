"""Sums that repeat on a CPU. By default, threads race to add up the gradient of `x[rows]`, as in all compiled code."""

import warnings

import torch

from fe.backend._torch import private

# Its threads race only where they write the same value.
warnings.filterwarnings("ignore", r"max_unpooling\dd_forward_out does not have a deterministic implementation")


class OrderedSums:
    """During the block torch takes its deterministic kernels, if `wanted` and the script has not asked for them."""

    def __init__(self, wanted: bool = True) -> None:
        self._wanted, self._filled = wanted, False

    def __enter__(self) -> None:
        self._wanted = self._wanted and not torch.are_deterministic_algorithms_enabled()
        if self._wanted:
            self._filled = private.fills_empty()
            private.set_deterministic(True, fill_empty=False)  # Filling would cost a pass over each new tensor.

    def __exit__(self, *error: object) -> None:
        if self._wanted:
            private.set_deterministic(False, self._filled)
