"""Replaying compiled code as a CUDA graph, which starts all its kernels in one call."""

import itertools
from collections.abc import Callable, Sequence

import torch

from fe.backend._framework import Tensor


class Replay:
    """A CUDA graph holds addresses. So what outlasts a step is used where it lies, and all else is copied in and out.

    Args:
        run: The compiled code.
        lasting: For each of its inputs, whether that outlasts a step.
        beside: Another, whose memory it shares. That is safe, since they take turns and their outputs are copied out.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Tensor]], Sequence[Tensor]],
        lasting: Sequence[bool],
        beside: "Replay | None" = None,
    ) -> None:
        self.run, self.lasting, self._beside = run, lasting, beside
        self._passing = [at for at, lasts in enumerate(lasting) if not lasts]
        self._addresses: list[int] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses = list(map(torch.Tensor.data_ptr, itertools.compress(tensors, self.lasting)))
        if addresses != self._addresses:  # A plain run comes first, in which kernels are tuned and libraries start.
            self._addresses, self._graph = addresses, None
            return self.run(tensors)
        with torch.no_grad():
            if self._graph is None:
                self._inputs = [t if lasts else t.clone() for t, lasts in zip(tensors, self.lasting, strict=True)]
                self._graph, other = torch.cuda.CUDAGraph(), self._beside and self._beside._graph
                with torch.cuda.graph(self._graph, other.pool() if other else None, capture_error_mode="thread_local"):
                    self._outputs = self.run(self._inputs)
            for at in self._passing:
                self._inputs[at].copy_(tensors[at])
            self._graph.replay()
            return [output.clone() for output in self._outputs]
