"""The math primitives on torch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fe.backend._dispatch import framework_name
from fe.backend._math import DTYPES, Generator, Math, Tensor
from fe.backend._numpy import HostGenerator
from fe.backend._torch import devices
from fe.backend._torch.tracing import NOW

_DTYPES = {name: getattr(torch, name) for name in DTYPES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_TINY = {dtype: torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)}
_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax, "all": torch.all}

_FEW = 128
"""Python compares this many labels sooner than torch has started a kernel and read its results."""

_REARRANGING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "Clone", "ToCopy")
"""How the names of autograd's nodes begin if they leave the values as they are."""


class _Generator(HostGenerator):
    """Its draws are inputs of a graph."""

    def uniform(self, shape: Sequence[Any]) -> Tensor:
        return _drawn(super().uniform, shape)

    def beta(self, shape: Sequence[Any], alpha: float) -> Tensor:
        return _drawn(super().beta, shape, alpha)


def _drawn(draw: Callable[..., Tensor], shape: Sequence[Any], *arguments: Any) -> Tensor:
    if not NOW.recorder:
        return draw(shape, *arguments)
    shape = tuple(map(int, shape))
    return NOW.recorder.draw(functools.partial(draw, shape, *arguments), shape)


class TorchMath(Math):
    """torch tensors. Images have their channels on axis 1."""

    channel_axis = 1

    abs = staticmethod(torch.abs)
    exp = staticmethod(torch.exp)
    floor = staticmethod(torch.floor)
    isfinite = staticmethod(torch.isfinite)
    log = staticmethod(torch.log)
    round = staticmethod(torch.round)
    sigmoid = staticmethod(torch.sigmoid)
    sign = staticmethod(torch.sign)
    sqrt = staticmethod(torch.sqrt)
    stop_gradient = staticmethod(torch.detach)
    zeros_like = staticmethod(torch.zeros_like)
    ones_like = staticmethod(torch.ones_like)
    matmul = staticmethod(torch.matmul)
    maximum = staticmethod(torch.maximum)
    minimum = staticmethod(torch.minimum)
    where = staticmethod(torch.where)
    reshape = staticmethod(torch.reshape)
    permute = staticmethod(torch.permute)
    expand_dims = staticmethod(torch.unsqueeze)
    squeeze = staticmethod(torch.squeeze)
    flip = staticmethod(torch.flip)
    roll = staticmethod(torch.roll)
    concat = staticmethod(torch.cat)
    argmax = staticmethod(torch.argmax)
    log_softmax = staticmethod(torch.log_softmax)

    def sort(self, x: Tensor) -> Tensor:
        return torch.sort(x).values

    def convert(self, value: Any, dtype: str | None = None, like: Tensor = None) -> Tensor:
        native = _DTYPES[dtype] if dtype else None
        if isinstance(value, torch.Tensor):
            return value if native is None or value.dtype is native else value.to(native)
        if isinstance(value, list | tuple) and framework_name(value):
            return torch.stack([self.convert(item, dtype, like) for item in value])
        device = like.device if isinstance(like, torch.Tensor) else None
        if isinstance(value, bool | int | float) and native and native.is_floating_point:
            return torch.full((), value, dtype=native, device=device)  # Filled on the device: no copy to wait for.
        if isinstance(value, np.ndarray):
            # torch takes no negative strides, foreign byte order or read-only memory.
            value = np.require(value, value.dtype.newbyteorder("="), "W")
            value = value.copy() if min(value.strides, default=0) < 0 else value
        if device is None or device.type == "cpu":
            return torch.as_tensor(value, device=device, dtype=native)
        return devices.send(torch.as_tensor(value, device="cpu", dtype=native), device)

    def dtype(self, x: Tensor) -> str:
        return _NAMES.get(x.dtype) or str(x.dtype).removeprefix("torch.")

    def precise(self, value: Any) -> Tensor:
        return value if isinstance(value, torch.Tensor) and value.dtype in _TINY else super().precise(value)

    def to_device(self, x: Tensor, like: Tensor) -> Tensor:
        return devices.send(x, like.device)

    def at_hand(self, x: Tensor) -> bool:
        return x.is_cpu and not NOW.recorder

    def bounds(self, x: Tensor) -> tuple[float, float]:
        if x.dtype is torch.int64 and x.ndim == 1 and x.numel() <= _FEW:
            values = x.tolist()
            return min(values), max(values)
        least, most = torch.aminmax(x.detach() if x.requires_grad else x)
        return least.item(), most.item()

    def shared(self, x: Tensor) -> Tensor:
        return x.share_memory_()

    def compute_dtype(self, x: Tensor) -> str:
        kind = x.device.type
        return _NAMES[torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else "float32"

    def arange(self, size: Any, like: Tensor) -> Tensor:
        return torch.arange(size, device=like.device)

    def bincount(self, x: Tensor, size: int) -> Tensor:
        return torch.bincount(x, minlength=size)

    def reduce(self, kind: str, x: Tensor, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        if axis is None and not keepdims:
            return _REDUCTIONS[kind](x)
        axis = tuple(range(x.ndim)) if axis is None else axis
        return _REDUCTIONS[kind](x, axis, keepdims) if axis else x

    def take(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        axis %= x.ndim
        taken = x.index_select(axis, devices.send(indices.reshape(-1), x.device))
        return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def take_from_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[self.arange(len(x), x).reshape(-1, *[1] * (indices.ndim - 1)), indices]

    def random_like(self, kind: str, x: Tensor, dtype: str) -> Tensor:
        return (torch.rand if kind == "uniform" else torch.randn)(x.shape, dtype=_DTYPES[dtype], device=x.device)

    def generator(self, seed: int) -> Generator:
        return _Generator(seed, torch.from_numpy)

    def sparse_entropy(self, y_pred: Tensor, indices: Tensor, axis: int, from_logits: bool) -> Tensor:
        log_probabilities = self.log_probabilities(y_pred, axis, from_logits)
        if axis == y_pred.ndim - 1 > 1:  # As rows, since moving the classes to axis 1 would copy them twice.
            rows = log_probabilities.flatten(0, -2)
            return functional.nll_loss(rows, indices.flatten(), reduction="none").view_as(indices)
        if axis != 1:
            log_probabilities = log_probabilities.movedim(axis, 1)
        return functional.nll_loss(log_probabilities, indices, reduction="none")

    def mean_sparse_entropy(self, y_pred: Tensor, indices: Tensor, from_logits: bool) -> Tensor:
        if from_logits:
            return functional.cross_entropy(y_pred, indices)
        return functional.nll_loss(self.safe_log(y_pred), indices)

    def sigmoid_entropy(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, y_true, reduction="none")

    def activation_behind(self, y_pred: Tensor) -> str | None:
        node = y_pred.grad_fn
        while node is not None and node.name().startswith(_REARRANGING):
            node = node.next_functions[0][0]
        return node and {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}.get(node.name())

    def safe_log(self, x: Tensor) -> Tensor:
        return x.clamp_min(_TINY[x.dtype]).log()


MATH = TorchMath()
