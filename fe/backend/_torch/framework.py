"""Running a step on PyTorch."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import CheckpointFunction

from fe._core.errors import GraphError
from fe._core.seeds import get_seed
from fe.backend._capture import Capturing
from fe.backend._dispatch import backend_module, is_distributed, local_part
from fe.backend._framework import Framework, Tensor, Values
from fe.backend._handle import ModelHandle
from fe.backend._torch import devices, private
from fe.backend._torch.backward import python_functions, whole_backward
from fe.backend._torch.devices import HOST
from fe.backend._torch.handle import TorchHandle
from fe.backend._torch.ordered import OrderedSums
from fe.backend._torch.slot import TorchSlot
from fe.backend._torch.tracing import NOW

_SMALL = 10_000
"""Up to this many elements, NumPy is done sooner than torch has started a kernel, and wakes no threads."""

_IN_USE: ContextVar[Any] = ContextVar("device", default=None)


class Torch(Framework):
    name = "torch"

    def __init__(self) -> None:
        self.num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        self.asynchronous = self.num_gpus > 0
        self._current = devices.ChosenGPU() if self.num_gpus else lambda: HOST

    @property
    def device(self) -> Any:
        return _IN_USE.get() or self._current()

    @device.setter
    def device(self, device: Any) -> None:
        self._current = lambda: device

    def own(self) -> Framework:
        return _OnDevice(self.device)

    def find_device(self, device: Any) -> Any:
        return devices.find(device, self.device)

    @contextmanager
    def using(self, device: Any) -> Iterator[None]:
        before = _IN_USE.get()
        _IN_USE.set(device)
        try:
            yield
        finally:
            _IN_USE.set(before)

    def without_tf32(self) -> AbstractContextManager[None]:
        return devices.without_tf32()

    def ordered_sums(self) -> AbstractContextManager[None]:
        return OrderedSums(self.device is HOST)

    def threads(self) -> int:
        return torch.get_num_threads()

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def _ask_for_determinism(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True, warn_only=True)
        # With `warn_only`, attention's fused kernels stay as they are. Without it, many usual layers would raise.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)

    def rng_state(self) -> dict[str, np.ndarray]:
        state, device = {"cpu": torch.get_rng_state().numpy()}, self.device
        if device is not HOST:
            state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
        return state

    def set_rng_state(self, state: Mapping[str, np.ndarray]) -> None:
        torch.set_rng_state(torch.tensor(state["cpu"], device=HOST))
        if (device := self.device) is not HOST and device.type in state:
            torch.get_device_module(device).set_rng_state(torch.tensor(state[device.type], device=HOST), device)

    def is_model(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def handle(self, model: Any) -> ModelHandle:
        return TorchHandle(model, self)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def to_tensor(self, array: Any) -> Tensor:
        return self._put(array, devices.copy)

    def upload(self, array: Any) -> Tensor:
        return self._put(array, devices.upload)

    def _put(self, array: Any, move: Callable[[Tensor, Any], Tensor]) -> Tensor:
        tensor, device = array if isinstance(array, torch.Tensor) else self.to_host(array), self.device
        if not isinstance(tensor, torch.Tensor) or (device is HOST and (tensor.is_cpu or tensor.is_meta)):
            return tensor
        return move(tensor, device)

    def wait(self) -> None:
        if (device := self.device) is not HOST:
            module = torch.get_device_module(device)
            module.synchronize(device) if device.type in devices.STREAMING else module.synchronize()

    def is_traced(self, tensor: Tensor) -> bool:
        return NOW.recorder is not None

    @property
    def captures_steps(self) -> bool:
        return self.device.type in ("cpu", "cuda")

    def capturing(self) -> Capturing:
        return backend_module(self.name, "capture")

    def overwrite(self, tensor: Tensor, value: Any) -> bool:
        fits = isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype)
        if fits := fits and tensor.requires_grad and tensor.is_leaf:  # Any other may be a view of something else.
            tensor.data.copy_(value)
        return fits

    def to_host(self, value: Any) -> Tensor:
        if isinstance(value, torch.Tensor):
            return value.cpu()
        array = np.asarray(value)
        if (dtype := array.dtype).kind not in "biufc":
            return value
        if not (array.flags.carray and dtype.isnative):
            array = np.array(array, dtype.newbyteorder("="), order="C")
        try:
            return torch.from_numpy(array)
        except ValueError:  # A reversed axis of length one counts as contiguous, but torch refuses its stride.
            return torch.from_numpy(array.copy())

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)

    def describe(self, tensor: Tensor) -> tuple[tuple[int | None, ...], str]:
        return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")

    def ones(self, shape: Sequence[int], dtype: str) -> Tensor:
        if dtype == "string":
            return np.full(shape, "")
        return torch.ones(shape, dtype=getattr(torch, dtype), device=self.device)

    def recording(self, enabled: bool, overwritten: Sequence[ModelHandle] = ()) -> AbstractContextManager[Any]:
        return _recording_copies(overwritten) if enabled and overwritten else torch.set_grad_enabled(enabled)

    def paused(self, tape: Any) -> AbstractContextManager[Any]:
        return torch.set_grad_enabled(False)

    def detach(self, value: Any) -> Any:
        return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value

    def watch(self, tensor: Tensor, tape: Any) -> Tensor:
        return tensor if tensor.requires_grad else tensor.requires_grad_(True)

    def gradients(
        self, target: Tensor, sources: Sequence[Tensor], tape: Any, retain: bool, higher_order: bool = False
    ) -> list[Tensor | None]:
        if NOW.recorder:
            return self.pure_gradients(target, sources, retain, higher_order)
        weights = all(isinstance(source, torch.nn.Parameter) for source in sources)
        if not (weights and (functions := python_functions(target))):
            return self.pure_gradients(target, sources, retain, higher_order)
        if not higher_order:
            return whole_backward(target, sources, retain)
        if CheckpointFunction in functions:
            raise GraphError(
                "These gradients must be differentiable, which torch cannot do through a reentrant checkpoint. "
                "Pass use_reentrant=False to torch.utils.checkpoint, or let UpdateOp take the gradients itself."
            )
        return self.pure_gradients(target, sources, retain, higher_order)

    def pure_gradients(
        self, target: Tensor, sources: Sequence[Tensor], retain: bool, higher_order: bool = False
    ) -> list[Tensor | None]:
        """What `torch.autograd.grad` gives, which visits only the nodes between `target` and `sources`."""
        if NOW.recorder:
            return NOW.recorder.gradients(target, torch.ones_like(target), sources, retain, higher_order)
        tracked = [source for source in sources if source.requires_grad]
        if not (tracked and target.requires_grad):
            return [None] * len(sources)
        arguments = (target,), (torch.ones_like(target),), retain or higher_order, higher_order, tuple(tracked), True
        if target.is_floating_point() and not torch.overrides.has_torch_function((target, *tracked)):
            found = list(private.backward_engine(not target.is_cpu)(*arguments, accumulate_grad=False))
        else:
            found = list(torch.autograd.grad(target, tracked, *arguments[1:4], allow_unused=True))
        if len(found) == len(sources):
            return found
        return [found.pop(0) if source.requires_grad else None for source in sources]

    def slot(self, value: Any) -> TorchSlot:
        return TorchSlot(value)

    def zeros_slot(self, shape: Sequence[int], dtype: str) -> TorchSlot:
        with NOW.recorder.aside() if NOW.recorder else nullcontext():
            return self.slot(torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device=self.device))

    def switch(self, index: Any, branches: Sequence[Callable[[], Values]]) -> Values:
        if NOW.recorder:  # A graph can be left only by a yes or a no.
            index = next((at for at in range(len(branches) - 1) if index == at), len(branches) - 1)
        return branches[int(index)]()

    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        if isinstance(condition, bool):
            return yes if condition else no
        return torch.where(condition, yes, no)

    def mean(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in (torch.float32, torch.float64):
            tensor = tensor.float()
        return tensor.mean() if tensor.ndim else tensor

    def all_finite(self, tensors: Sequence[Tensor]) -> Any:
        if NOW.recorder:
            return functools.reduce(torch.logical_and, [tensor.detach().isfinite().all() for tensor in tensors])
        if self.asynchronous and not any(map(is_distributed, tensors)):
            values = [value for value in map(_elements, tensors) if value.numel()]  # Or it has no largest element.
            return torch.stack(private.foreach_norm(values, math.inf)).isfinite().all() if values else True
        return math.isfinite(sum(map(_magnitude, tensors))) or all(_elements(t).isfinite().all() for t in tensors)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def dense(self, gradient: Tensor) -> Tensor:
        return gradient.to_dense() if gradient.is_sparse else gradient

    def scaled(self, tensors: Sequence[Tensor], factor: Any) -> list[Tensor]:
        if NOW.recorder:
            return [(tensor * factor).to(tensor.dtype) for tensor in tensors]
        if any(map(is_distributed, tensors)):
            return [tensor * factor for tensor in tensors]
        return list(private.foreach_mul(list(tensors), factor))

    def global_norm(self, tensors: Sequence[Tensor]) -> Tensor:
        if NOW.recorder:
            return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(_elements(t)) for t in tensors]))
        return torch.linalg.vector_norm(torch.stack(private.foreach_norm([_elements(tensor) for tensor in tensors])))

    def clamped(self, tensors: Sequence[Tensor], bound: float) -> list[Tensor]:
        if NOW.recorder or any(map(is_distributed, tensors)):
            return [tensor.clamp(-bound, bound) for tensor in tensors]
        return list(private.foreach_clamp_max(private.foreach_clamp_min(list(tensors), -bound), bound))


class _OnDevice(Torch):
    """torch as one model or Network has it, on a device of its own. Seeds are the process's."""

    device: Any = None

    def __init__(self, device: Any) -> None:
        self._slots: weakref.WeakSet[TorchSlot] = weakref.WeakSet()
        self._asked_with: int | None = None
        self.go_to(device)

    def go_to(self, device: Any) -> None:
        if device != self.device:
            for slot in self._slots:
                slot.move_to(device)
        self.device = HOST if device == HOST else device
        if self.device is HOST:
            self.num_gpus, self.asynchronous = 0, FRAMEWORK.asynchronous and not FRAMEWORK.num_gpus
        else:
            self.num_gpus, self.asynchronous = max(FRAMEWORK.num_gpus, 1), True

    def stay(self) -> None:
        self.stays = True

    def follow_seed(self, again: bool = False) -> bool:
        seeded = FRAMEWORK.follow_seed(again)
        if self.num_gpus and not FRAMEWORK.num_gpus and get_seed() not in (None, self._asked_with):
            self._asked_with = get_seed()
            self._ask_for_determinism()
        return seeded

    def slot(self, value: Any) -> TorchSlot:
        self._slots.add(slot := TorchSlot(value))
        return slot


def _magnitude(tensor: Tensor) -> float:
    """A number that is finite only if all elements are, by the quickest pass over them. It may also overflow."""
    if not tensor.ndim:
        return abs(tensor.item())
    if tensor.is_sparse or tensor.requires_grad or type(tensor) is not torch.Tensor:
        tensor = _elements(tensor)
    if tensor.dtype is torch.float32 and tensor.numel() <= _SMALL and type(tensor) is torch.Tensor and tensor.is_cpu:
        return float(np.vdot(array := tensor.numpy(), array))
    return abs(tensor.sum().item())


def _elements(tensor: Tensor) -> Tensor:
    return (tensor.coalesce().values() if tensor.is_sparse else local_part(tensor)).detach()


@contextmanager
def _recording_copies(overwritten: Sequence[ModelHandle]) -> Iterator[None]:
    """Have autograd save copies of the weights that an optimizer will change in place before the last gradient."""
    memory_of = NOW.recorder.memory_of if NOW.recorder else lambda tensor: tensor.untyped_storage().data_ptr()
    weights = (weight for handle in overwritten for weight in handle.trainable() if not is_distributed(weight))
    storages = set(map(memory_of, weights))

    def pack(tensor: Tensor) -> Tensor:
        is_weight = not tensor.is_sparse and memory_of(tensor) in storages
        kept = tensor.detach().clone() if is_weight else tensor.detach()
        return kept, private.version(kept)

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        kept, version = packed
        if private.version(kept) != version:  # With hooks installed, autograd leaves this check to them.
            raise RuntimeError("A tensor that a gradient needs was changed in place. Use an out-of-place operation.")
        return kept

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


FRAMEWORK = Torch()
