"""Checking indices and probabilities before compiled code uses them on a CPU.

Inductor checks no probability, and its check of an index ends the process if it fails in a thread.
"""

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
    """Those of the tensors that `call` takes. What only a backward pass calls gets none that is unchecked."""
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
    elif name == "binary_cross_entropy":
        yield from (Bounds(probabilities.number, 0, 1, 0) for probabilities in args[:2])
    elif name in ("index", "index_put"):
        axis = 0
        for index in args[1]:
            layout = index and tape.layouts[index.number]
            is_mask = layout and layout.dtype in (torch.bool, torch.uint8)
            if index and not is_mask:
                yield Bounds(index.number, -shape[axis], shape[axis] - 1, 0)
            axis += len(layout.shape) if is_mask else 1


def are_within(bounds: Bounds, tape: Tape, calls: Sequence[Call]) -> bool:
    """Whether they are indices from an operator that can give no others, such as the `%` of the built-in losses."""
    base = tape.base_of(bounds.number)
    makers = [call for call in calls if (base, None) in call.gives]
    if not makers or base in tape.changed:
        return False
    op, args = makers[0][:2]
    end = args[0] if op is _aten.arange.default else args[1] if op is _aten.remainder.Scalar else 0
    return 0 < end <= bounds.high + 1 and not tape.layouts[base].dtype.is_floating_point


def checked(graph: torch.fx.Graph, tensor: torch.fx.Node, bounds: Bounds, name: str) -> torch.fx.Node:
    """The same values, which cannot be used before they have been checked for the operator `name`."""
    zero = graph.call_function(torch.ops.fe.check_range.default, (tensor, *bounds[1:], name))
    return graph.call_function(_aten.add.Tensor, (tensor, zero))


def explained(error: Exception) -> Exception:
    """What a check has raised, if that is behind `error`. Compiled code passes on only that something failed."""
    return vars(_LATEST).pop("error", None) or error


def _check(tensor: Tensor, low: int, high: int, ignored: int, name: str) -> Tensor:
    floats = tensor.is_floating_point()
    values = (tensor.double() if floats else tensor).numpy(force=True)
    if values.size and (values.min() < low or values.max() > high):
        for wrong in values[((values < low) | (values > high)) & (values != ignored)][:1]:
            _LATEST.error = (ValueError if floats else IndexError)(
                f"In a compiled step, {name} got the {'value' if floats else 'index'} {wrong}, but takes {low} to "
                f"{high}. Without compile=True, the error names the op."
            )
            raise _LATEST.error
    return tensor.new_zeros(())


_LIBRARY.define("check_range(Tensor tensor, int low, int high, int ignored, str name) -> Tensor")
_LIBRARY.impl("check_range", _check, "CPU")
torch.library.register_fake("fe::check_range", lambda tensor, *_: tensor.new_zeros(()), lib=_LIBRARY)
