"""The base of a Network's control ops, and the plainest of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from fe._core.modes import Phase
from fe._plan.node import Node, walk
from fe._plan.sequence import Instruction, compile_sequence
from fe._plan.spec import OpSpec
from fe.backend._dispatch import default_framework
from fe.backend._framework import Values
from fe.op._control import ControlOp
from fe.op.tensorop._scope import Call, Scope
from fe.op.tensorop.tensorop import TensorOp
from fe.schedule.schedule import OneOrMany, all_values

__all__ = ["Fuse"]


class TensorControlOp(ControlOp, TensorOp):
    """A TensorOp that holds others. In a Network its plan calls `_control`; `forward` is for calling it directly."""

    def __init__(self, ops: OneOrMany[TensorOp]) -> None:
        super().__init__(ops, TensorOp)

    def build(self, framework: str, device: Any = None) -> None:
        for op in walk([self]):
            build_one(op, framework, device)

    def get_fe_models(self) -> set[Any]:
        return {model for op in all_values(self.ops) for model in op.get_fe_models()}

    def get_fe_loss_keys(self) -> set[str]:
        return {key for op in all_values(self.ops) for key in op.get_fe_loss_keys()}

    def forward(self, data: Any, state: Mapping[str, Any]) -> list[Any]:
        values = dict(zip(self.inputs, data, strict=True))
        outer = state.get("_scope")
        phase = Phase(state.get("mode", "infer"), state.get("epoch", 1), state.get("ds_id", ""))
        call = outer.call if outer else Call(default_framework(data), phase, state.get("warmup", False))
        scope = Scope(call, state.get("tape"))
        if body := self._direct_body(state):
            whole = Node(self, "called directly", cast(tuple[Node[TensorOp], ...], body))
            sequence = compile_sequence([whole], {*self.outputs}, ends_scope=False)
            values.update(scope.run_branch(sequence, values))
        return [values.get(key) for key in self.outputs]

    def _build_own(self, framework: str) -> None:
        """Like `build`, without the inner ops."""

    def _control(self, instruction: Instruction, data: Values, scope: Scope) -> None:
        """Run the instruction's bodies, changing `data`."""
        raise NotImplementedError

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), control=self._control)


def build_one(op: TensorOp, framework: str, device: Any) -> None:
    """Build `op`, but not the ops inside it."""
    if isinstance(op, TensorControlOp):
        op._build_own(framework)
    else:
        op.build(framework, device)


class Fuse(TensorControlOp):
    """Several ops as one, for a scheduler or another control op to hold.

    Its inputs are the keys that are read before an inner op writes them, and its outputs are all that they write.

    Args:
        ops: An op or a list of them. Their modes and ds_ids may differ.
    """

    def __init__(self, ops: OneOrMany[TensorOp]) -> None:
        super().__init__(ops)
