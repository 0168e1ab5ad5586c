"""Moving a model to another device, with all that belongs to it."""

import operator
from typing import Any

import torch

from fe._core.errors import GraphError
from fe.backend._handle import ModelHandle
from fe.backend._torch import devices, groups
from fe.backend._torch.optimizer import match_layout
from fe.backend._update import LossScaler


def move_model(handle: ModelHandle, device: Any) -> None:
    """Move the weights, the optimizers' state and what fe counts for the model. The weights stay the same objects."""
    model, record, framework = handle.model, handle.record, handle.framework
    if device is None:
        return _put(handle, framework.device)
    if device == framework.device:
        return framework.go_to(device)
    if record.users:
        raise GraphError(
            f"Model {handle.name!r} is in a run on {framework.device}, so it cannot move to {device}. Leave `device` "
            "out of this Network, which then runs where the model is, or give it a copy of the model."
        )
    _put(handle, device)
    other_kind = device.type != framework.device.type
    framework.go_to(device)
    for optimizer in handle.optimizers():
        if any(optimizer.state.values()):  # Loading puts each part where its weight is, or leaves a count on the host.
            groups.load_state(optimizer, groups.state_with_starts(optimizer))
            match_layout(optimizer)
    if other_kind:
        record.channels_last, record.endings = None, {}
    if other_kind and getattr(model, "mixed_precision", None) is True:
        record.precision = framework.half_precision()
        record.scaler = (record.scaler or LossScaler(framework)) if record.precision == "float16" else None
    record.revision += 1


def _put(handle: ModelHandle, device: Any) -> None:
    """Move the model alone."""
    model, weights = handle.model, list(handle.model.parameters())
    if device.type in devices.UNIFIED:
        for name, tensor in handle.variables().items():
            if tensor.dtype is torch.float64:
                raise GraphError(
                    f"Model {handle.name!r} holds {name} as float64, which the device {device.type!r} does not have. "
                    "Return `model.float()` from model_fn, or use device='cpu'."
                )
    model.to(device)
    if handle.optimizers() and not all(map(operator.is_, weights, model.parameters())):
        raise GraphError(
            f"torch made new weights as it moved model {handle.name!r} to {device}, and its optimizer holds the old "
            "ones. First call torch.__future__.set_swap_module_params_on_conversion(True)."
        )
