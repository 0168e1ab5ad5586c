"""Well-known mistakes with a torch model, each in words with its fix."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fe.backend._handle import ModelHandle
from fe.backend._torch import private


def untrained(handle: ModelHandle, updated: Sequence[ModelHandle]) -> str | None:
    """See `ModelHandle.untrained`."""
    held = {id(weight) for o in handle.optimizers() for group in o.param_groups for weight in group["params"]}
    strays = held - {id(weight) for other in updated for weight in other.model.parameters()}
    left_out = [name for name, p in handle.model.named_parameters() if p.requires_grad and id(p) not in held]
    # An optimizer may leave weights out on purpose. Strays show that a layer was replaced under the same name.
    if new := [name for name in left_out if strays or name not in handle.record.offered]:
        return (
            f"Model {handle.name!r} seems to have gained {', '.join(new[:4])}{' and more' * (len(new) > 4)} after "
            "fe.build made its optimizer, which will not train them. Change the layers inside model_fn."
        )
    if strays:
        return (
            f"The optimizer of model {handle.name!r} holds {len(strays)} weight(s) of no model that has an UpdateOp. "
            "They get no gradient, and will not change. Make them part of this model, or of one with an UpdateOp."
        )
    return None


def explain(handle: ModelHandle, inputs: Mapping[str, Any]) -> str | None:
    """See `ModelHandle.explain`."""
    first = next((module for module in handle.model.modules() if list(module.parameters(recurse=False))), None)
    for key, value in inputs.items():
        if not isinstance(value, torch.Tensor):
            continue
        if isinstance(first, private.Convolution):
            rank, channels, shape = len(first.kernel_size) + 2, first.in_channels, tuple(value.shape)
            wanted = f"The model's first layer takes {channels} channel{'s' * (channels != 1)} on axis 1"
            if value.ndim == rank and shape[1] != channels and shape[-1] == channels:
                return (
                    f"{key!r} has shape {shape}, which is channels-last, but torch models are channels-first. "
                    f"{wanted}. In the Pipeline, use ExpandDims(axis=0) for gray images, or add ChannelTranspose."
                )
            if value.ndim == rank - 1 and channels == 1:
                return f"{key!r} has shape {shape}, with no channel axis. {wanted}. Add ExpandDims(axis=0)."
        if (
            isinstance(first, private.Convolution | torch.nn.Linear)
            and not value.is_floating_point()
            and len(inputs) == 1
        ):
            return (
                f"{key!r} is {handle.framework.describe(value)[1]}, but the model's weights are {handle.float_type()}. "
                "Convert it in the Pipeline, with Minmax, Normalize or ToArray(dtype='float32')."
            )
    return None
