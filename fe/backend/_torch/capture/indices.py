"""Checking indices before compiled code uses them on a CPU. Its own check ends the process if it runs in threads."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fe.backend._framework import Tensor
from fe.backend._torch.capture.tape import Call, Ref, Tape

_aten = torch.ops.aten
_ALONG_AN_AXIS = {"index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"}
_LIBRARY = torch.library.Library("fe", "FRAGMENT")
_LATEST = threading.local()


class Bounds(NamedTuple):
    """The tensor `number` may hold `ignored`, and what lies from `low` to `high`."""

    number: int
    low: int
    high: int
    ignored: int


def bounds_of(call: Call, tape: Tape) -> Iterator[Bounds]:
    """Those of the indices that `call` takes. A backward pass takes no others than its forward pass did."""
    name, args = call.op.overloadpacket.__name__.removesuffix("_"), call.args
    if not args or type(args[0]) is not Ref:
        return
    shape = tape.layouts[args[0].number].shape or (1,)
    if name == "embedding":
        yield Bounds(args[1].number, 0, shape[0] - 1, 0)
    elif name in _ALONG_AN_AXIS:
        yield Bounds(args[2].number, 0, shape[args[1]] - 1, 0)
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield Bounds(args[1].number, 0, shape[:2][-1] - 1, args[4])
    elif name in ("index", "index_put"):
        axis = 0
        for index in args[1]:
            layout = index and tape.layouts[index.number]
            is_mask = layout and layout.dtype in (torch.bool, torch.uint8)
            if index and not is_mask:
                yield Bounds(index.number, -shape[axis], shape[axis] - 1, 0)
            axis += len(layout.shape) if is_mask else 1


def are_within(bounds: Bounds, tape: Tape, calls: Sequence[Call]) -> bool:
    """Whether they come from an operator that can give no others, such as the `%` of the built-in losses."""
    base = tape.base_of(bounds.number)
    makers = [call for call in calls if (base, None) in call.gives]
    changed = (call.args[0] for call in calls if call.op.overloadpacket.__name__.endswith("_"))
    if not makers or any(type(ref) is Ref and tape.base_of(ref.number) == base for ref in changed):
        return False
    op, args = makers[0][:2]
    end = args[0] if op is _aten.arange.default else args[1] if op is _aten.remainder.Scalar else 0
    return 0 < end <= bounds.high + 1


def checked(graph: torch.fx.Graph, indices: torch.fx.Node, bounds: Bounds, name: str) -> torch.fx.Node:
    """The same indices, which cannot be used before they have been checked for the operator `name`."""
    zero = graph.call_function(torch.ops.fe.check_indices.default, (indices, *bounds[1:], name))
    return graph.call_function(_aten.add.Tensor, (indices, zero))


def explained(error: Exception) -> Exception:
    """What a check has raised, if that is behind `error`. Compiled code passes on only that something failed."""
    return vars(_LATEST).pop("error", None) or error


def _check(indices: Tensor, low: int, high: int, ignored: int, name: str) -> Tensor:
    values = indices.numpy()
    if values.size and (values.min() < low or values.max() > high):
        for wrong in values[((values < low) | (values > high)) & (values != ignored)][:1]:
            _LATEST.error = IndexError(
                f"In a compiled step, {name} got the index {wrong}, but takes {low} to {high}. "
                "Without compile=True, the error names the op."
            )
            raise _LATEST.error
    return indices.new_zeros(())


_LIBRARY.define("check_indices(Tensor indices, int low, int high, int ignored, str name) -> Tensor")
_LIBRARY.impl("check_indices", _check, "CPU")
torch.library.register_fake("fe::check_indices", lambda indices, *_: indices.new_zeros(()), lib=_LIBRARY)
