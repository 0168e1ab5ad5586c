"""What a CUDA graph does, on the CPU: capturing runs nothing, and a replay repeats the kernels on the same memory."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "A capture cannot read a value."
        if op._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.kernels.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for op, args, kwargs, result in self.kernels:
            for place, value in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                place.copy_(value)

    def pool(self):
        return id(self)


def install(monkeypatch):
    """Have compiled steps take the way of a GPU, uncompiled. Returns the list of the graphs that are captured."""
    graphs, capture = [], "fe.backend._torch.capture.inductor"

    @contextlib.contextmanager
    def capturing(graph, pool, capture_error_mode):
        graphs.append(graph)
        graph.given_pool, generator = pool, torch.get_rng_state()
        with graph:
            yield
        torch.set_rng_state(generator)
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(f"{capture}._is_on_the_host", lambda devices: False)
    monkeypatch.setattr(f"{capture}._is_on_one_gpu", lambda graph, devices: True)
    monkeypatch.setattr(f"{capture}.private.compile_here", lambda graph, *_: graph.forward)
    monkeypatch.setattr("fe.backend._torch.capture.check_compiler", lambda: None)
    return graphs
