"""Control ops that choose at random, once for each batch."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fe._core.keys import to_list
from fe._plan.sequence import Instruction, OpSequence
from fe._plan.spec import ControlFlow, OpSpec
from fe.backend._framework import Values
from fe.backend._random import Stream
from fe.op._control import active_shares, check_probability, check_shares
from fe.op.tensorop._scope import Scope
from fe.op.tensorop.meta.control import TensorControlOp
from fe.op.tensorop.tensorop import TensorOp
from fe.schedule.schedule import OneOrMany, all_values


class _Choice(TensorControlOp):
    def __init__(self, ops: OneOrMany[TensorOp]) -> None:
        super().__init__(ops)
        self._stream = Stream()

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def _build_own(self, framework: str) -> None:
        self._stream.build(framework)

    def _choose(self, bodies: Sequence[OpSequence | None], shares: Sequence[float], data: Values, scope: Scope) -> None:
        """Run one of `bodies`, where None does nothing, changing `data`."""
        framework = scope.call.framework
        self._stream.build(framework.name)
        draw = self._stream.uniform() * sum(shares)
        index = sum(framework.where(draw >= edge, 1, 0) for edge in itertools.accumulate(shares[:-1]))
        sequences = [body for body in bodies if body]
        keys = [
            key
            for key in dict.fromkeys(key for sequence in sequences for key in sequence.gives)
            if key in data or all(body and key in body.surely_gives for body in bodies)
        ]
        entered = set()

        def run(body: OpSequence | None) -> Values:
            entered.add(id(body))
            values = {**data, **(scope.run_branch(body, data) if body else {})}
            return {key: values[key] for key in keys}

        carrier = scope.carrier(sequences)

        def carried(body: OpSequence | None) -> Values:
            return carrier.around(lambda _: run(body))({}) if carrier else run(body)

        result = framework.switch(index, [functools.partial(carried, body) for body in bodies])
        result = carrier.unpack(result) if carrier else result
        for sequence in sequences:
            if id(sequence) not in entered:
                scope.pass_over(sequence, data, loops=False)
        data.update(result)
        for key in set().union(*(sequence.removes for sequence in sequences)):
            data.pop(key, None)

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), has_generator=True)


class Sometimes(_Choice):
    """Runs its body on a random share of the batches. A key that is read afterwards needs a value before it.

    Args:
        tensor_op: An op or a list of them.
        prob: The chance that it runs.
    """

    def __init__(self, tensor_op: OneOrMany[TensorOp], prob: float = 0.5) -> None:
        self.prob = check_probability(prob)
        super().__init__(tensor_op)
        # When the body does not run, its outputs keep the values that they had.
        self.inputs += [key for key in self.outputs if key not in self.inputs]

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(may_skip=True)

    def _control(self, instruction: Instruction, data: Values, scope: Scope) -> None:
        self._choose([instruction.bodies[0], None], [self.prob, 1 - self.prob], data, scope)

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), draws="always" if 0 < self.prob < 1 else "never")


class OneOf(_Choice):
    """Runs one of several ops on each batch. Those that are not active in a phase are left out of the draw.

    Args:
        *tensor_ops: The alternatives. Use `Fuse` for one that is several ops.
        probs: The chance of each, summing to 1. By default they are equal.
    """

    def __init__(self, *tensor_ops: OneOrMany[TensorOp], probs: Sequence[float] | None = None) -> None:
        ops = to_list(tensor_ops[0] if len(tensor_ops) == 1 else tensor_ops)
        self.probs = check_shares(probs, len(ops)) if ops else []
        super().__init__(ops)

    def _control_flow(self) -> ControlFlow:
        return ControlFlow(picks_one=True)

    def _control(self, instruction: Instruction, data: Values, scope: Scope) -> None:
        listed, active = [list(all_values([item])) for item in self.ops], [node.op for node in instruction.node.body]
        self._choose(instruction.bodies, active_shares(listed, self.probs, active), data, scope)

    def __fe_spec__(self) -> OpSpec:
        return replace(super().__fe_spec__(), draws="always", chances=self.probs)
