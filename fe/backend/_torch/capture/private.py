"""Every private name of torch that capturing uses. A new release of torch may move any of them."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn.modules import module
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fe.backend._framework import Tensor

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode"]

no_dispatch_modes, no_function_modes = _disable_current_modes, torch._C.DisableTorchFunction
NEEDS_VALUES = DataDependentOutputException, DynamicOutputShapeException
read_scalar = torch.ops.aten._local_scalar_dense.default

MODULE_HOOKS = [hooks for name, hooks in vars(module).items() if name.startswith("_global") and isinstance(hooks, dict)]
"""The dicts of the hooks that are called for every module."""

TENSOR_HOOKS = operator.attrgetter("_backward_hooks"), operator.attrgetter("_post_accumulate_grad_hooks")


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata


def address_of(tensor: Tensor) -> int:
    """That of its `TensorImpl`, for C++."""
    return tensor._cdata


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def arguments_of(op: Any) -> Sequence[Any]:
    return op._schema.arguments


def is_compiled(layer: torch.nn.Module) -> bool:
    """Whether TorchScript or `torch.compile` runs it."""
    wrapped = type(layer).__module__.startswith(("torch._dynamo", "torch.jit"))
    return wrapped or layer._compiled_call_impl is not None


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """What tells whether tensors have the class, shape, strides, dtype, device and `requires_grad` of these now."""
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def settings_guard() -> Callable[[], bool]:
    """What tells whether autocast, the default dtype, the threads and the like are as they are now."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


def compile_to_file(
    graph: torch.fx.GraphModule, examples: Sequence[Tensor], path: str, options: dict[str, Any]
) -> None:
    """Make a shared library of a graph on the CPU. Other files come to lie beside it."""
    from torch._inductor import aot_compile

    aot_compile(graph, tuple(examples), options={**options, "aot_inductor.output_path": path})


def compile_source(source: Path, folder: Path) -> Path:
    """Make a shared library in `folder` of C++ that uses torch, with the compiler and the options of Inductor."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchOptions

    builder = CppBuilder(source.stem, [str(source)], CppTorchOptions(include_pytorch=True, aot_mode=True), str(folder))
    builder.build()
    return Path(builder.get_target_file_path())


def load_from_file(path: str) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1).run


def compile_here(graph: torch.fx.GraphModule, examples: Sequence[Tensor], options: dict[str, Any]) -> Any:
    """A function of a graph on any device, whose kernels Inductor caches."""
    from torch._inductor import compile

    return compile(graph, list(examples), {**options, "deterministic": True})  # No sum's order is chosen by timing.
