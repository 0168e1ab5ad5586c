"""A second torch device, "gpu", for machines that have none. `pytest --device=second` makes it fe's default.

Its tensors are ordinary ones whose memory the CPU can reach, and each of its kernels is the CPU's. Like CUDA, it
refuses tensors of two devices in one call and has a generator of its own, and `WAITS` lists what would make the host
wait for it. It has no sparse tensors, and nothing runs ahead, so it shows no race between streams. An exception from
a hook in a backward pass ends the process.

Importing this changes torch for good, through experimental functions. So it is for a process of its own.
"""

import contextlib
import functools
import sys
from pathlib import Path

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import fe
from fe.backend._torch import devices, optimizer

WAITS = []
"""For each wait, its cause and the innermost line of fe that led to it."""

_FE, _CPU, aten = str(Path(fe.__file__).parent), torch.device("cpu"), torch.ops.aten
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_INDEXING = {"index", "_index_put_impl_"}
_HALVED = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d")
_generator = torch.Generator()


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class _Module(_DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    Stream = current_stream = _Stream
    stream = staticmethod(contextlib.nullcontext)
    like_mps = False

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1 & 2**63 - 1)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def synchronize(self, device=None):
        _wait("synchronize")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("gpu", _Module())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("gpu", 0)


def _wait(cause):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_FE):
        frame = frame.f_back
    WAITS.append((cause, frame and f"{frame.f_code.co_filename[len(_FE) + 1 :]}:{frame.f_lineno}"))


def _relabelled(storage, device):
    """The same memory, as a storage of `device`."""
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    return alias


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, storage, *place)


def _as_host(tensor):
    return _point(torch.empty(0, dtype=tensor.dtype), _relabelled(tensor.untyped_storage(), _CPU), tensor)


def _as_device(tensor):
    if tensor.dtype is torch.float64 and torch.gpu.like_mps:
        raise TypeError("This device has no float64.")
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(empty, _relabelled(tensor.untyped_storage(), DEVICE), tensor)


def _each(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _own_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _compute(op, *args, **kwargs):
    """Run the CPU's kernel on the same memory."""
    name, given = op.overloadpacket.__name__, {}

    def to_host(tensor):
        if tensor.is_cpu:
            if tensor.ndim and not (name in _INDEXING and not args[0].is_cpu and not tensor.is_floating_point()):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu.")
            if tensor.ndim:
                _wait("copy in")
            return tensor
        if name in _INDEXING and args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if name == "index" and tensor.dtype is torch.bool and tensor is not args[0]:
            _wait("mask")
        host = _as_host(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)  # It may grow.
        given[id(host)] = tensor, host
        return host

    def to_device(result):
        if id(result) not in given:
            return _as_device(result)
        tensor = given[id(result)][0]
        if result.shape != tensor.shape:
            _point(tensor, _relabelled(result.untyped_storage(), DEVICE), result)
        return tensor

    if not torch._C._should_allow_numbers_as_tensors(name):  # The dispatcher has unwrapped the numbers.
        pairs = zip(args, op._schema.arguments, strict=False)
        args = [torch.tensor(x) if type(x) in (bool, int, float) and str(a.type) == "Tensor" else x for x, a in pairs]
    if name in _READ_BACK:
        _wait(name)
    options = {key: _CPU if key == "device" else _each(to_host, value) for key, value in kwargs.items()}
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        return _each(to_device, op(*_each(to_host, args), **options))


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        _wait("copy in" if source.is_cpu else "copy out")
    (target if target.is_cpu else _as_host(target)).copy_(source if source.is_cpu else _as_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    host = _as_host(tensor).clone().resize_(size, memory_format=memory_format)
    return tensor if tensor.shape == host.shape else _point(tensor, _relabelled(host.untyped_storage(), DEVICE), host)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _recurrent(op, *args):
    """As cuDNN does, it refuses a backward pass in eval mode."""
    before = len(WAITS)
    results = op(*_each(torch.Tensor.cpu, args))
    training = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))["train"]
    if torch.backends.cudnn.enabled and not training:
        results = _each(_NoBackward.apply, results)
    results = _each(lambda result: result.to(DEVICE), results)
    del WAITS[before:]
    return results


def _autocast(op, *args, **kwargs):
    half = torch.get_autocast_dtype("gpu")
    with torch.autocast("gpu", enabled=False):
        return op(*_each(lambda tensor: tensor.to(half) if tensor.dtype is torch.float32 else tensor, args), **kwargs)


def _pin(tensor):
    """As ATen does, it keeps the strides and then copies."""
    if torch.gpu.like_mps:
        raise RuntimeError("This device has no pinned memory.")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _kernels():
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")]
    for name in (*names, "aten::convolution", "aten::convolution_backward"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        only_shapes = op.is_view or packet in ("set_", "is_set_to")
        yield op, functools.partial(op.redispatch, _ON_CPU) if only_shapes else functools.partial(_compute, op)
    yield aten._copy_from.default, _copy
    yield aten.resize_.default, _resize
    yield aten.record_stream.default, lambda tensor, stream: None
    yield aten._has_compatible_shallow_copy_type.default, lambda old, new: True  # Module.to then keeps its weights.


_aten, _all = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _op, _kernel in dict(_kernels()).items():
    _aten.impl(_op, _kernel, "PrivateUse1")
for _layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
    _aten.impl(_layer.input, functools.partial(_recurrent, _layer.input), "AutogradPrivateUse1")
for _name in _HALVED:
    _op = getattr(aten, _name).default
    _aten.impl(_op, functools.partial(_autocast, _op), "AutocastPrivateUse1")
_all.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

# These would need an allocator, or a stream, written in C++.
torch.Tensor.pin_memory = _pin
torch.Tensor.record_stream = lambda tensor, stream: None
torch.UntypedStorage.clone = lambda it: _relabelled(torch.UntypedStorage(it.nbytes()).copy_(it), it.device)
torch.serialization.register_package(
    0, lambda storage: None, lambda storage, place: _relabelled(storage, DEVICE) if place.startswith("gpu") else None
)

devices.STREAMING.add("gpu")
optimizer.FUSING.add("gpu")


@contextlib.contextmanager
def like_mps():
    """During the block it has the limits of Apple's MPS, and fe knows it for that kind of device."""
    with contextlib.ExitStack() as undo:
        for kinds in (devices.STREAMING, optimizer.FUSING):
            kinds.remove("gpu")
            undo.callback(kinds.add, "gpu")
        devices.UNIFIED.add("gpu")
        undo.callback(devices.UNIFIED.remove, "gpu")
        torch.gpu.like_mps = True
        undo.callback(setattr, torch.gpu, "like_mps", False)
        yield
