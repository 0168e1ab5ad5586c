"""Operators that Inductor would run slowly on a CPU. It leaves torch's own kernels alone under other names."""

from typing import Any

import torch

_aten = torch.ops.aten
_POOLING = "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_LIBRARY = torch.library.Library("fe", "FRAGMENT")


def _keep(op: Any, signature: str) -> Any:
    name = _LIBRARY.define(op.overloadpacket.__name__ + signature, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, op, "CPU")
    torch.library.register_fake(f"fe::{name}", lambda *args: op(*args), lib=_LIBRARY)
    return getattr(torch.ops.fe, name).default


_POOL, _UNPOOL = _aten.max_pool2d_with_indices.default, _aten.max_pool2d_with_indices_backward.default
_UNEMBED = _aten.embedding_dense_backward.default
_KEPT = {
    _POOL: _keep(_POOL, f"(Tensor x, {_POOLING}) -> (Tensor, Tensor)"),
    _UNPOOL: _keep(_UNPOOL, f"(Tensor gradient, Tensor x, {_POOLING}, Tensor indices) -> Tensor"),
    _UNEMBED: _keep(_UNEMBED, "(Tensor gradient, Tensor indices, int rows, int padding, bool scale) -> Tensor"),
}


def kept(op: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The operator to put into a graph on the CPU, and its arguments."""
    if op is _POOL:
        args = (*args, *([], [0], [1], False)[len(args) - 2 :])
    if op in (_POOL, _UNPOOL):  # An empty stride stands for the kernel's size, but compiled code would pass on None.
        at = 2 if op is _POOL else 3
        args = (*args[:at], args[at] or args[at - 1], *args[at + 1 :])
    return _KEPT.get(op, op), args


def product_with_bias(graph: torch.fx.Graph, bias: Any, left: Any, right: Any) -> torch.fx.Node:
    """In place of `addmm`, which first copies the bias into each row. This way it joins the next op's loop."""
    add = graph.call_function
    # Inductor would turn a sum back into `addmm`.
    return add(_aten.sub.Tensor, (add(_aten.mm.default, (left, right)), add(_aten.neg.default, (bias,))))
