"""Running again the ops that led to a loss, as an optimizer's closure does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fe._core.nest import leaves
from fe.backend._framework import Values
from fe.op.tensorop.tensorop import TensorOp


class Ran(NamedTuple):
    """One call of an op, with what it read and wrote by key."""

    op: TensorOp
    inputs: Values
    outputs: Values


def replay(trail: Sequence[Ran], wanted: Sequence[Any], run: Callable[[TensorOp, Values], Values]) -> list[Any]:
    """The values `wanted` at the present weights. Ops that no weight bears on keep their results, and so their draws.

    Values are followed by identity, so that overwritten keys and control ops need no thought: loops and branches go
    as they did the first time.
    """
    needed, chain = set(map(id, wanted)), []
    for ran in reversed(trail):
        if not needed.isdisjoint(map(id, ran.outputs.values())):
            needed.update(map(id, ran.inputs.values()))
            chain.append(ran)
    new: dict[int, Any] = {}
    for op, inputs, outputs in reversed(chain):
        differentiable = any(getattr(leaf, "requires_grad", False) for leaf in leaves(outputs))
        if differentiable or op.get_fe_models() or not new.keys().isdisjoint(map(id, inputs.values())):
            results = run(op, {key: new.get(id(value), value) for key, value in inputs.items()})
            new.update({id(value): results[key] for key, value in outputs.items()})
    return [new.get(id(value), value) for value in wanted]
