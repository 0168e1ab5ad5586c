"""What every form of a step takes and gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fe.backend._framework import Invoke, Tensor, Values, invoke_directly
from fe.op.tensorop._tallies import Tallies


class Controls(NamedTuple):
    """The numbers that steer one step. They are inputs of a traced step, so that new ones need no new trace.

    Attributes:
        rates: One for each model whose learning rate the step sets.
        samples: The size of the batch, or of this worker's shard. None if no op needs it.
    """

    rates: Sequence[float | Tensor] = ()
    samples: float | Tensor | None = None


class Faults(NamedTuple):
    """What a step found wrong, as numbers that may still be on the device.

    Attributes:
        nonfinite: For each UpdateOp that raises, how many batches it has had to leave out.
        alarm: The code of the rule that a value broke, or 0. None if no op has such a rule.
    """

    nonfinite: Sequence[Tensor] = ()
    alarm: Tensor | None = None


class StepResult(NamedTuple):
    """The keys that a step writes, its faults, and the tallies of those keys that have a count."""

    outputs: Values
    faults: Faults
    tallies: Tallies


class Step(Protocol):
    """Takes one batch through the TensorOps, without reading the device."""

    def __call__(self, inputs: Values, controls: Controls) -> StepResult: ...


class Traceable(Protocol):
    """A Step that a framework can trace. It calls the user's code through `invoke`."""

    def __call__(self, inputs: Values, controls: Controls, invoke: Invoke = invoke_directly) -> StepResult: ...
