"""A whole replica on each worker, whose gradients DistributedDataParallel reduces during the backward pass."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fe._collective import Group
from fe._core.errors import GraphError
from fe.backend._framework import Tensor
from fe.backend._placement import Backward, Gradients, Placement, Share
from fe.backend._torch.backward import has_inner_backward, whole_backward, without_nan


class _Weights(torch.nn.Module):
    """Stands in for the model, which a step may call any number of times, or never through its `forward`.

    It is called on the loss. The gradient of `anchor` carries that loss to the other workers.
    """

    def __init__(self, weights: Sequence[Tensor], like: Tensor) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(weights)
        self.idle = torch.nn.Parameter(torch.zeros_like(like))  # Without one, torch warns of the search for such.
        self.anchor = torch.nn.ParameterList([torch.nn.Parameter(torch.zeros_like(like))])

    def forward(self, target: Tensor, loss: Tensor) -> Tensor:
        return target + self.anchor[0] * loss


def _add_up(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """In place of the average, since each worker has weighted its loss by its share."""
    gradients = bucket.buffer()

    def summed(done: torch.futures.Future[Any]) -> torch.Tensor:
        done.wait()
        return gradients

    return dist.all_reduce(gradients, async_op=True).get_future().then(summed)


class Replicated(Placement):
    """Gradients that DistributedDataParallel cannot follow are reduced after the backward pass instead."""

    def __init__(self, model: Any, group: Group) -> None:
        super().__init__(model, group)
        if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            raise GraphError(
                f"Model {getattr(model, 'model_name', '')!r} is wrapped in DistributedDataParallel, which fe applies "
                "itself. Have model_fn return the bare model."
            )
        self._weights: Sequence[Tensor] = ()
        self._reducer: DistributedDataParallel | None = None

    def gradients(
        self, loss: Tensor, weights: Sequence[Tensor], share: Share | None, backward: Backward
    ) -> tuple[Tensor, Gradients]:
        if share is None or backward.plain is None or (reducer := self._reducer_of(weights, loss)) is None:
            return super().gradients(loss, weights, share, backward)
        scale, retain, _ = backward.plain
        loss, empty = share.of(loss), share.counts is not None and not share.counts
        value = loss.detach().nan_to_num(0.0) if empty else loss.detach()
        target = reducer(loss if scale is None else loss * scale, value)
        with without_nan(target if empty else None):
            *found, total = whole_backward(target, [*weights, *reducer.module.anchor], retain, alone=True)
        return total, found

    def _reducer_of(self, weights: Sequence[Tensor], loss: Tensor) -> DistributedDataParallel | None:
        if len(weights) != len(self._weights) or not all(map(operator.is_, weights, self._weights)):
            self._weights, self._reducer = list(weights), None
            is_sparse = any(getattr(module, "sparse", False) is True for module in self._model.modules())
            if not self.group.total([is_sparse or has_inner_backward(loss, weights)])[0]:
                self._reducer = DistributedDataParallel(
                    _Weights(weights, loss.detach()), init_sync=False, find_unused_parameters=True
                )
                self._reducer.register_comm_hook(None, _add_up)
        return self._reducer

    @contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._weights, self._reducer = (), None
