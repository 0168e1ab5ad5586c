"""Values that follow a weight's layout, whether that is whole or a DTensor. The ranks call these together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fe._core.errors import GraphError
from fe._core.nest import map_leaves
from fe.backend._dispatch import is_distributed, local_part
from fe.backend._framework import Tensor
from fe.backend._torch import private


def whole(value: Any) -> Any:
    """All of a DTensor. Anything else as it is."""
    return value.detach().full_tensor() if is_distributed(value) else value


@contextmanager
def as_if_whole() -> Iterator[None]:
    """During the block, code that was written for ordinary tensors, such as an optimizer's, works on DTensors."""
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication(), Mended():
        yield


class Mended(torch.overrides.TorchFunctionMode):
    """Mends what DTensors get wrong without a word.

    `item` gives a sum or norm of one rank's part, and `x.data = y` does nothing. Rows are gathered where they would be
    a view, so a write to them is lost: `x[0] = y` is carried out, and any other is refused at the end of the block.
    """

    def __init__(self) -> None:
        super().__init__()
        self._gathered: list[tuple[Tensor, Tensor]] = []
        """What should have been views, each with its first values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__ and is_distributed(args[0]):  # type: ignore[attr-defined]
            args[0].detach().copy_(like(args[0], args[1].detach()))
            return None
        if function is torch.Tensor.__setitem__ and _is_sharded(args[0]):
            values = whole(args[0])
            values[map_leaves(whole, args[1])] = whole(args[2])
            args[0].detach().copy_(like(args[0], values.detach()))
            return None
        result = function(*args, **kwargs or {})
        several = type(result) in (list, tuple)
        if args and _is_sharded(args[0]):
            for part in result if several else [result]:
                if is_distributed(part) and private.is_view(part) and not _is_sharded(part):
                    self._gathered.append((values := local_part(part), values.clone()))
        if several and any(map(_is_partial, result)):
            return type(result)(map(_reduced, result))
        return _reduced(result)

    def __exit__(self, kind: Any, *error: Any) -> None:
        super().__exit__(kind, *error)
        if kind is None and not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in self._gathered):
            raise GraphError(
                "This writes to rows of a sharded weight, as in weight[0].zero_(), and torch would lose that. Assign "
                "them, as in weight.data[0] = 0, or make the change in a trace without every_worker."
            )


def _is_sharded(value: Any) -> bool:
    return is_distributed(value) and any(placement.is_shard() for placement in value.placements)


def _is_partial(value: Any) -> bool:
    return is_distributed(value) and any(placement.is_partial() for placement in value.placements)


def _reduced(value: Any) -> Any:
    if not _is_partial(value):
        return value
    from torch.distributed.tensor import Replicate

    return value.redistribute(placements=[Replicate() if old.is_partial() else old for old in value.placements])


def like(weight: Tensor, value: Any) -> Any:
    """`value`, which is the same on all ranks, sharded as `weight` is. What has another shape is not sharded."""
    if not (isinstance(value, torch.Tensor) and is_distributed(weight)):
        return whole(value)
    if is_distributed(value) and (value.shape != weight.shape or _layout(value) == _layout(weight)):
        return value
    if value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole(value).detach(), *_layout(weight), src_data_rank=None)


def _layout(tensor: Tensor) -> tuple[Any, Any]:
    return tensor.device_mesh, tensor.placements


def state_like(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict`, with the state of each weight sharded as the weight is."""
    if not {"state", "param_groups"} <= state.keys():
        return state
    numbers = (number for group in state["param_groups"] for number in group["params"])
    weights = dict(zip(numbers, (w for group in optimizer.param_groups for w in group["params"]), strict=False))
    each = {
        number: {name: like(weights[number], value) for name, value in own.items()}
        if number in weights and isinstance(own, dict)
        else own
        for number, own in state["state"].items()
    }
    return {**state, "state": each}
