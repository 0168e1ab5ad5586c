"""Follow which keys hold values in [0, 1], so that Normalize does not divide them by 255 again."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fe._core.errors import GraphError
from fe._core.part import is_ours, made_at
from fe._plan.node import AnOp, Node
from fe._plan.spec import ControlFlow
from fe.op.op import Op

Ranges = Mapping[str, str]
"""The keys that an op scaled to [0, 1]. Each has the label of a later op that may have undone that, or else ""."""

_Own = TypeVar("_Own", bound=Op)
_FIX = "Pass max_pixel_value=1 for values in [0, 1], or max_pixel_value=255"


class Rescaling:
    """An op that sets the range of its outputs."""

    def gives_unit_range(self) -> bool | None:
        """Whether its outputs are fractions of white. None if they keep the range of its inputs."""
        raise NotImplementedError


class Normalizing(Rescaling):
    """An op that must know the value of white. With a `max_pixel_value` of None, that is up to the plan, or 255."""

    max_pixel_value: float | None

    def gives_unit_range(self) -> bool:
        return False

    def check_range(self, values: np.ndarray) -> None:
        """Refuse values that belie the white which this op was not told, but takes. It is for warm-up."""
        if values.dtype == np.uint16 and self.max_pixel_value is None and (values > 255).any():
            raise GraphError(
                f"Normalize would take white to be 255, but gets 16-bit values up to {values.max()}. Pass the value "
                "of white as max_pixel_value, such as 65535 or 4095."
            )
        if values.dtype.kind != "f" or not values.size:
            return
        low, high = values.min(), values.max()
        if self.max_pixel_value is None:
            belied = low >= -0.5 and 0.1 < high <= 1.5 and bool((values % 1).any())
        else:
            belied = high > 32 and self in _copies.values()
        if belied:
            raise GraphError(
                f"Normalize would take white to be {self.max_pixel_value or 255:g}, but gets values from {low:.3g} to "
                f"{high:.3g}. {_FIX}."
            )


_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""For each Normalize, its copy for [0, 1]. It is made once, so that equal plans stay equal."""


def follow_ranges(nodes: Sequence[Node[AnOp]], ranges: Ranges) -> tuple[tuple[Node[AnOp], ...], Ranges]:
    """`nodes`, with `max_pixel_value=1` in each Normalize that has none and reads [0, 1]; and the ranges after them."""
    settled = []
    for node in nodes:
        if node.body:
            node, ranges = _follow_control(node, ranges)
        else:
            node, ranges = _settle(node, ranges), _after(node, ranges)
        settled.append(node)
    return tuple(settled), ranges


def _follow_control(node: Node[AnOp], ranges: Ranges) -> tuple[Node[AnOp], Ranges]:
    flow = node.spec.flow
    if flow == ControlFlow():
        body, ranges = follow_ranges(node.body, ranges)
        return replace(node, body=body), ranges
    ends = [ranges] if flow.may_skip else []
    for branch in [(inner,) for inner in node.body] if flow.picks_one else [node.body]:
        body, end = follow_ranges(branch, ranges)
        if body != branch:
            raise GraphError(f"A Normalize in {node.label} reads values in [0, 1]. {_FIX}.\n{made_at(node.op)}")
        ends.append(end)
    return node, {key: max(other.get(key, node.label) for other in ends) for end in ends for key in end}


def _settle(node: Node[AnOp], ranges: Ranges) -> Node[AnOp]:
    op = node.op
    if not isinstance(op, Normalizing) or op.max_pixel_value is not None or ranges.keys().isdisjoint(op.inputs):
        return node
    key = next(key for key in op.inputs if key in ranges)
    if doubt := max(ranges.get(name, "") for name in op.inputs):
        cause = f"an op scaled {key!r} to [0, 1], but that may not hold after {doubt}"
    elif others := [name for name in op.inputs if name not in ranges]:
        cause = f"an op scaled {key!r} to [0, 1], but not {others[0]!r}"
    elif not is_ours(type(op)):
        cause = f"an op scaled {key!r} to [0, 1], and this subclass would divide it by 255 again"
    else:
        return replace(node, op=_for_unit_range(op))
    raise GraphError(f"{node.label} cannot tell which value is white: {cause}. {_FIX}.\n{made_at(op)}")


def _for_unit_range(op: _Own) -> _Own:
    args, kwargs = op.__fe_arguments__
    _, *named = inspect.signature(type(op).__init__).bind(op, *args, **kwargs).arguments.items()
    twin = _copies.setdefault(op, object.__new__(type(op)))
    vars(twin).update(vars(op), max_pixel_value=1.0, __fe_arguments__=((), {**dict(named), "max_pixel_value": 1.0}))
    return twin


def _after(node: Node, ranges: Ranges) -> Ranges:
    op = node.op
    unit = op.gives_unit_range() if isinstance(op, Rescaling) else None
    if not (ranges or unit):
        return ranges
    kept = {key: doubt for key, doubt in ranges.items() if key not in op.outputs and key not in node.spec.removes}
    if unit is not None and is_ours(type(op)):
        return kept | dict.fromkeys(op.outputs if unit else (), "")
    if getattr(op, "get_fe_models", set)():
        return kept
    if is_ours(type(op)) and not node.spec.calls_user_code:
        return kept | {new: ranges[old] for old, new in zip(op.inputs, op.outputs, strict=False) if old in ranges}
    return kept | dict.fromkeys(op.outputs if unit or ranges.keys() & op.inputs else (), node.label)
