"""What the control ops of Pipelines and of Networks share."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fe._core.keys import to_list
from fe._core.modes import Phase
from fe._core.part import check_part
from fe._plan.node import Node, reads, resolve, writes
from fe._plan.spec import ControlFlow, OpSpec
from fe.op.op import Op
from fe.schedule.schedule import OneOrMany, Scheduled, all_values


class Predicate:
    """A function whose parameter names are keys. Parameters that have a default keep it."""

    def __init__(self, fn: Callable[..., Any], argument: str) -> None:
        if not callable(fn):
            raise TypeError(f"{argument} must be a function of keys, such as `lambda error: error > 0.1`; got {fn!r}.")
        parameters = inspect.signature(fn).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"{argument} must name each key that it reads as a parameter, without *args or **kwargs.")
        self.fn = fn
        self.keys = [p.name for p in parameters if p.default is p.empty]
        self._positional = [p.name for p in parameters if p.name in self.keys and p.kind is p.POSITIONAL_ONLY]

    def __call__(self, data: Mapping[str, Any]) -> Any:
        named = {key: data[key] for key in self.keys if key not in self._positional}
        return self.fn(*[data[key] for key in self._positional], **named)


class ControlOp(Op):
    """An op that holds other ops. It is active whenever one of them is.

    A subclass sets what its `_control_flow` needs before it calls this constructor.
    """

    def __init__(self, ops: OneOrMany[Op], kind: type[Op]) -> None:
        self.ops = to_list(ops)
        inner = all_values(self.ops)
        if not inner:
            raise ValueError(f"{type(self).__name__} needs at least one op.")
        for op in inner:
            check_part(op, kind, type(self).__name__)
        whole = [Node(self, "", _all_nodes(self.ops))]
        modes = [op.mode for op in inner]
        super().__init__(
            reads(whole),
            writes(whole),
            set().union(*modes) if all(modes) else None,
            inner[0].ds_id if all(op.ds_id == inner[0].ds_id for op in inner) else None,
        )

    def __fe_spec__(self) -> OpSpec:
        return OpSpec(body=self.ops, flow=self._control_flow())

    def _control_flow(self) -> ControlFlow:
        return ControlFlow()

    def _direct_body(self, state: Mapping[str, Any]) -> tuple[Node, ...]:
        """The body for a direct call of `forward`. A `state` without a mode runs every inner op."""
        if "mode" not in state:
            return _all_nodes(self.ops)
        return resolve(self.ops, Phase(state["mode"], state.get("epoch", 1), state.get("ds_id", "")), "inner op ")


def _all_nodes(items: Sequence[Scheduled[Op]]) -> tuple[Node, ...]:
    return tuple(
        Node(op, f"inner op {n}", _all_nodes(op.__fe_spec__().body)) for n, op in enumerate(all_values(items), 1)
    )


def check_probability(prob: float) -> float:
    """Return `prob`, or explain that it is not a chance."""
    if not isinstance(prob, numbers.Real) or not 0 <= prob <= 1:
        raise ValueError(f"prob must lie between 0 and 1, but got {prob!r}.")
    return float(prob)


def check_shares(probs: Sequence[float] | None, count: int) -> list[float]:
    """The chance of each of `count` alternatives: `probs` if those fit, and equal chances for None."""
    if probs is None:
        return [1 / count] * count
    if len(probs) != count or min(probs) < 0 or not abs(sum(probs) - 1) < 1e-3:
        raise ValueError(f"probs needs {count} chances, one for each op, that sum to 1, but got {list(probs)}.")
    return [float(prob) for prob in probs]


def active_shares(listed: Sequence[Sequence[Op]], probs: Sequence[float], active: Sequence[Op]) -> list[float]:
    """The chance of each `active` op, where `listed` has the ops that each of `probs` is for. One may recur."""
    shares = [
        sum(prob for ops, prob in zip(listed, probs, strict=True) if any(other is op for other in ops))
        / sum(other is op for other in active)
        for op in active
    ]
    if not any(shares):
        raise ValueError("Every op of this OneOf that is active in this mode has a chance of 0. Change its probs.")
    return shares
