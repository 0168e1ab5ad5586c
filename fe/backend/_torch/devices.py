"""torch's devices: which one is meant, what it can do, and how tensors get there."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fe.backend._framework import Tensor
from fe.backend._torch.tracing import NOW

HOST = torch.device("cpu")
STREAMING = {"cuda", "xpu"}
"""The kinds of device that have streams, and copy from pinned memory while they compute."""
UNIFIED = {"mps"}
"""Those that share the host's memory, from which a copy must be waited for. They also have no float64."""


class ChosenGPU:
    """The CUDA device of this process: the one last given to `torch.cuda.set_device`, or else its launcher's.

    torch starts each thread at GPU 0, so only a change shows a choice.
    """

    def __init__(self) -> None:
        self._index: int | None = None
        self._seen = threading.local()

    def __call__(self) -> torch.device:
        now = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        if now != getattr(self._seen, "index", 0):
            self._index = self._seen.index = now
        return torch.device("cuda", _local_rank() % torch.cuda.device_count() if self._index is None else self._index)


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def find(given: Any, usual: torch.device) -> torch.device:
    """The device, with its index, that a name or a `torch.device` means. Without an index, `usual` if of that kind."""
    examples = "such as 'cpu', 'cuda', 'cuda:1' or 'mps', or a torch.device"
    if not isinstance(given, str | torch.device):
        raise TypeError(f"device must be a name {examples}, but got {given!r}.")
    try:
        device = torch.device(given)
        module = torch.get_device_module(device.type)
    except RuntimeError:
        raise ValueError(f"device must be a name {examples}, but got {given!r}.") from None
    if device.type == "cpu":
        return HOST
    if device.index is None and device.type == usual.type:
        return usual
    count, index = module.device_count() if module.is_available() else 0, device.index
    if (index or 0) >= count:
        raise ValueError(
            f"device is {str(given)!r}, but torch {torch.__version__} finds {count} {device.type} device(s) here. "
            "Choose one that exists, or leave `device` out."
        )
    if index is None:
        index = module.current_device() if count > 1 else 0
    return torch.device(device.type, index)


def move(tensor: Tensor, kind: str, index: int | None) -> Any:
    """`tensor` on a device of this `kind`: "cpu", "gpu", or another that torch knows."""
    return tensor.to(torch.device("cuda" if kind == "gpu" else kind, None if kind == "cpu" else index))


def copy(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, once the device has done its other work. float64 is narrowed where it must be."""
    if tensor.dtype is torch.float64 and device.type in UNIFIED:
        tensor = tensor.float()
    return tensor.to(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `copy`, but the host does not wait for a device that can spare it that."""
    if tensor.device == device:
        return tensor
    if device.type in UNIFIED or not _is_plain(tensor) or torch.compiler.is_compiling() or NOW.recorder:
        return copy(tensor, device)
    if device.type in STREAMING:  # Pinning keeps the strides, and cannot write into those of an expanded tensor.
        tensor = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
    return tensor.to(device, non_blocking=True)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `send`, but on a stream of its own, beside the work that the device still has to do."""
    if not (device.type in STREAMING and _is_plain(tensor)):
        return copy(tensor, device)
    module, copies = torch.get_device_module(device), _stream_for_copies(device)
    with module.stream(copies):
        tensor = send(tensor, device)
    work = module.current_stream(device)
    work.wait_stream(copies)
    tensor.record_stream(work)
    return tensor


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)


@functools.cache
def _stream_for_copies(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """During the block, a GPU does not round float32 to TF32, as from Ampere on it does in convolutions."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with ExitStack() as undo:
        kinds = (cudnn.conv, cudnn.rnn, matmul, torch.backends.mkldnn.matmul)
        for kind in kinds:
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # torch has older switches too. It refuses to read them if they disagree with these, as a script may have it.
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For a recurrent layer in eval mode, for which cuDNN has no backward pass."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
