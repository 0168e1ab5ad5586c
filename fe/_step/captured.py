"""A step under `compile=True`, on a framework that otherwise runs it op by op."""

import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext

from fe._plan.spec import StepRates
from fe._step.forms import EagerStep, SteeredStep
from fe._step.protocol import Controls, StepResult, Traceable
from fe.backend._capture import Captured, Captures, Capturing, Ledgers, Uncapturable
from fe.backend._framework import StepFunction, Values, invoke_directly
from fe.backend._stacks import Stack


class CapturedFunction(StepFunction[Controls, StepResult]):
    """Runs the step as graphs. If it cannot be captured, Python runs the ops, and the models are graphs of their own.

    Args:
        rates: Their setters are called before the graphs, which read the optimizers' settings anew each time.
        afterwards: What to do at the end of the step, inside it.
    """

    def __init__(
        self,
        eager: EagerStep,
        capturing: Capturing,
        ledgers: Ledgers,
        rates: Sequence[StepRates] = (),
        afterwards: Sequence[Callable[[], None]] = (),
    ) -> None:
        step: Traceable = SteeredStep(eager, (), afterwards) if afterwards else eager
        super().__init__(step)
        self._eager, self._capturing, self._rates = eager, capturing, rates
        self._in_turn: dict[str, None] = {}
        """Why Python has taken the steps of a call."""
        sequence = eager.plan.sequence
        self._nodes = nodes = list(sequence.nodes())
        name = f"{eager.phase.mode} {zlib.crc32(repr([node.label for node in nodes]).encode()):x}"
        self._captures = Captures[Captured](ledgers[name], f"The {eager.phase.mode} step")
        # An op that takes gradients for itself may differentiate them again, which a model's own graphs do not allow.
        differentiates = any(node.op.needs_gradients and not node.spec.update for node in nodes if not node.body)
        self._models = None if differentiates else capturing.for_models(ledgers, name, sequence.models)

    def __call__(self, inputs: Values, numbers: Controls) -> StepResult:
        if self._rates:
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
        if graphs is None or self._waits_for_rates(graphs):
            return None
        rates = [column.tolist() for column in numbers.rates]  # type: ignore[union-attr]

        def set_rates(step: int) -> None:
            self._set_rates(Controls([column[step] for column in rates]))

        results = graphs.loop(self._capturing.split(feed(stack.arrays()))[1], set_rates if rates else None)
        self._captures.ledger.age += count * (results is not None)
        return results

    def interruptions(self) -> list[str]:
        of_models = self._models.interruptions() if self._models else ()
        return [*self._captures.interruptions(), *of_models, *self._in_turn]

    def _waits_for_rates(self, graphs: Captured) -> bool:
        """Whether each step must have its rates set just before it, and then be checked as a single one is."""
        for each in self._rates:
            if not each.ahead or graphs.reads_rates(each.handle):
                reason = "an op reads it" if each.ahead else "it follows the count of updates"
                self._in_turn[f"The rate of model {each.handle.name!r} is set between the steps, as {reason}"] = None
                return True
        return False

    def _set_rates(self, controls: Controls) -> Controls:
        for each, rate in zip(self._rates, controls.rates, strict=True):
            each.setter(rate)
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
