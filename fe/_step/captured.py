"""A step under `compile=True`, on a framework that otherwise runs it op by op."""

import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext

from fe._step.forms import EagerStep, SteeredStep
from fe._step.protocol import Controls, StepResult, Traceable
from fe.backend._capture import Captured, Captures, Capturing, Ledgers, Uncapturable
from fe.backend._framework import StepFunction, Tensor, Values, invoke_directly
from fe.backend._stacks import Stack


class CapturedFunction(StepFunction[Controls, StepResult]):
    """Runs the step as graphs. If it cannot be captured, Python runs the ops, and the models are graphs of their own.

    Args:
        setters: Set the rates. They are called before the graphs, which read the optimizers' settings anew each time.
        afterwards: What to do at the end of the step, inside it.
    """

    def __init__(
        self,
        eager: EagerStep,
        capturing: Capturing,
        ledgers: Ledgers,
        setters: Sequence[Callable[[Tensor], None]] = (),
        afterwards: Sequence[Callable[[], None]] = (),
    ) -> None:
        step: Traceable = SteeredStep(eager, (), afterwards) if afterwards else eager
        super().__init__(step)
        self._eager, self._capturing, self._setters = eager, capturing, setters
        sequence = eager.plan.sequence
        self._nodes = nodes = list(sequence.nodes())
        name = f"{eager.phase.mode} {zlib.crc32(repr([node.label for node in nodes]).encode()):x}"
        self._captures = Captures[Captured](ledgers[name], f"The {eager.phase.mode} step")
        # An op that takes gradients for itself may differentiate them again, which a model's own graphs do not allow.
        differentiates = any(node.op.needs_gradients and not node.spec.update for node in nodes if not node.body)
        self._models = None if differentiates else capturing.for_models(ledgers, name, sequence.models)

    def __call__(self, inputs: Values, numbers: Controls) -> StepResult:
        if self._setters:
            numbers = self._set_rates(numbers)
        kind, tensors = self._capturing.split(inputs)
        graphs = self._find(kind, inputs, numbers)
        return graphs(tensors) if graphs else self._run_ops(inputs, numbers)

    def loop(self, stack: Stack, numbers: Controls, feed: Callable[[Values], Values]) -> Iterable[StepResult] | None:
        """Nothing of the user's runs between these steps, so what the graphs take for granted is looked at once."""
        count, samples = len(stack.batches), {None} if numbers.samples is None else {*numbers.samples.tolist()}  # type: ignore[union-attr]
        if count == 1 or len(samples) > 1:
            return None
        kind, _ = self._capturing.split(feed(dict(stack.batches[0])))
        graphs = self._captures.ready((kind, *samples))
        if graphs is None:
            return None
        rates = [column.tolist() for column in numbers.rates]  # type: ignore[union-attr]

        def set_rates(step: int) -> None:
            self._set_rates(Controls([column[step] for column in rates]))

        results = graphs.loop(self._capturing.split(feed(stack.arrays()))[1], set_rates if rates else None)
        self._captures.ledger.age += count * (results is not None)
        return results

    def interruptions(self) -> list[str]:
        return [*self._captures.interruptions(), *(self._models.interruptions() if self._models else ())]

    def _set_rates(self, controls: Controls) -> Controls:
        for set_rate, rate in zip(self._setters, controls.rates, strict=True):
            set_rate(rate)
        return Controls((), controls.samples)

    def _find(self, kind: Hashable, inputs: Values, controls: Controls) -> Captured | None:
        return self._captures.find((kind, controls.samples), lambda: self._capture(inputs, controls))

    def _capture(self, inputs: Values, controls: Controls) -> Captured:
        def code(stand_ins: Values, name: Callable[[str], None]) -> StepResult:
            with self._eager.being_captured(name):
                return self._step(stand_ins, controls, invoke_directly)

        for node in self._nodes:
            if node.spec.flow.asks and not node.spec.flow.capped:
                raise Uncapturable(f"{node.label} has a predicate and no max_iter")
        return self._capturing.capture(code, inputs, [node.op for node in self._nodes])

    def _run_ops(self, inputs: Values, controls: Controls) -> StepResult:
        with self._models or nullcontext():
            return self._step(inputs, controls, invoke_directly)
