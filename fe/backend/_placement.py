"""Where a model's weights are in a group of workers, and so how its gradients come about."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from fe._collective import Group
from fe.backend._dispatch import framework_name, get_framework, to_number
from fe.backend._framework import Framework, Tensor
from fe.backend._handle import ModelHandle
from fe.backend._math import get_math

Gradients = list[Tensor | None]
"""One for each weight, and None for a weight that the loss does not reach."""


class Share(NamedTuple):
    """How much of the whole batch's loss is that of this replica's shard.

    Attributes:
        of: Gives this replica's term of the whole loss, from its own loss.
        counts: The condition that its shard counted anything, if its loss may otherwise be 0 / 0.
    """

    of: Callable[[Tensor], Tensor]
    counts: Tensor | None = None


class Plain(NamedTuple):
    """A backward pass that is nothing but `(loss * scale).backward(retain_graph=retain)` through `models`."""

    scale: Tensor | None
    retain: bool
    models: Sequence[Any]


class Backward(NamedTuple):
    """This replica's backward pass: `run` gives the weights' gradients of a scalar that `tape` has recorded.

    A placement may run a `plain` one itself.
    """

    run: Callable[[Tensor], Gradients]
    tape: Any
    plain: Plain | None = None


class Request(IntEnum):
    """What the first worker wants of a sharded model: its weights or optimizer state, or to send changed weights."""

    WEIGHTS, STATE, CHANGED = range(3)


class Placement:
    """A whole replica of the model on each member of `group`. Its gradients are all-reduced after the backward pass."""

    is_sharded = False

    def __init__(self, model: Any, group: Group) -> None:
        self.group, self._model = group, model

    @property
    def _framework(self) -> Framework:
        return get_framework(framework_name(self._model))

    def holding(self) -> AbstractContextManager[None]:
        """The block is the work of a job."""
        return nullcontext()

    def whole(self, ask: Callable[[Request], None]) -> AbstractContextManager[None]:
        """During the block, a sharded model looks whole to the first worker. `ask` has all workers `serve`."""
        return nullcontext()

    def as_if_whole(self) -> AbstractContextManager[None]:
        """During the block, which all workers enter, code for ordinary tensors works on their parts of the weights."""
        return nullcontext()

    def mended(self) -> AbstractContextManager[None]:
        """Likewise, but their own tensors, such as their shards of a batch, do not mix with those parts."""
        return nullcontext()

    def serve(self, request: Request) -> None:
        """Do this worker's part of what the first one has asked for."""

    def gradients(
        self, loss: Tensor, weights: Sequence[Tensor], share: Share | None, backward: Backward
    ) -> tuple[Tensor, Gradients]:
        """The whole batch's loss and its gradients, from this replica's `loss`. A lone replica has no `share`."""
        if share is None:
            return loss, backward.run(loss)
        # It is weighted before the backward pass, which synchronized batch norm takes across replicas.
        loss = share.of(loss)
        found = backward.run(loss)
        with self._framework.paused(backward.tape):
            if share.counts is not None:
                loss, *found = (tensor if tensor is None else self._no_nan(tensor, share) for tensor in (loss, *found))
            return self._all_reduce(loss, weights, found)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """The L2 norm of the whole model's gradients, from what `gradients` gave on this replica."""
        return self._framework.global_norm(gradients)

    def _no_nan(self, tensor: Tensor, share: Share) -> Tensor:
        tensor = self._framework.dense(tensor)
        return self._framework.where(share.counts | (tensor == tensor), tensor, 0.0)

    def _all_reduce(self, loss: Tensor, weights: Sequence[Tensor], gradients: Gradients) -> tuple[Tensor, Gradients]:
        framework, reshape = self._framework, get_math(self._framework.name).reshape
        found = [gradient is not None for gradient in gradients]
        pairs = zip(weights, gradients, strict=True)
        dense = [framework.zeros_like(w) if g is None else framework.dense(g) for w, g in pairs]
        # Buckets go by size, of which a graph may have lost track.
        dense = [g if g.shape == w.shape else reshape(g, w.shape) for w, g in zip(weights, dense, strict=True)]
        flags = framework.to_tensor(np.array(found, np.float32))
        flags, loss, *sums = self.group.all_reduce([flags, framework.detach(loss), *dense])
        if not (all(found) or framework.is_traced(flags)):  # Another worker's data may have reached other weights.
            found = list(to_number(flags) > 0)
        return loss, [total if present else None for total, present in zip(sums, found, strict=True)]


def placement_of(handle: ModelHandle, group: Group) -> Placement:
    """The placement that a run's strategy has given the model in `group`, and otherwise a replica.

    Sharded weights stay so in a dry run, which has a group of one.
    """
    placement = handle.record.placement
    if placement is not None and (placement.group is group or placement.is_sharded):
        return placement
    return Placement(handle.model, group)
