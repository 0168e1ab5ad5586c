"""Feed convolutions channels-last images, on which they are faster, if the model proves to take them.

Only the activations change their layout. The weights keep theirs, and so does whatever the model returns, so no code
outside the model can tell.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fe._core.nest import leaves, map_leaves
from fe.backend._framework import Tensor

_TOLERANCE = 0.02
"""A model that reads raw strides is wrong by far more than this share, and rounding in half precision by less."""


def is_image(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 4 and value.is_floating_point() and not value.is_sparse


def to_channels_last(value: Any) -> Any:
    return value.to(memory_format=torch.channels_last) if is_image(value) else value


def map_output(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    """A model's output with `change` applied to its tensors."""
    if isinstance(output, torch.Tensor):
        return change(output)
    if isinstance(output, dict):  # In place, as a structured output has a class of its own.
        for key in list(output):
            output[key] = map_output(change, output[key])
        return output
    return map_leaves(lambda leaf: map_output(change, leaf), output) if isinstance(output, list | tuple) else output


def to_usual(output: Any) -> Any:
    """A model's output with its images contiguous."""
    return map_output(lambda tensor: tensor.contiguous() if is_image(tensor) else tensor, output)


def takes_channels_last(run: Callable[[bool, bool], Any], weights: Sequence[Tensor], training: bool) -> bool:
    """Whether `run(channels_last, training)` gives the same in both layouts, and works in the other mode too."""
    try:
        with torch.no_grad():
            usual = _floats(run(False, False))
            pairs = list(zip(usual, _floats(run(True, False)), strict=True))
        if not pairs or any((a - b).norm() > _TOLERANCE * a.norm() for a, b in pairs):
            return False
        if training:
            with torch.enable_grad():
                outputs = [output.sum() for output in _floats(run(True, True)) if output.requires_grad]
                if outputs and weights:
                    torch.autograd.grad(outputs, weights, allow_unused=True)
    except Exception:  # If the layout is not the cause, the real call meets the fault again.
        return False
    return True


def _floats(output: Any) -> list[Tensor]:
    return [leaf.float() for leaf in leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
