"""The step of one phase, as the engine takes it: from a batch to that batch with the outputs added."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fe._collective import samples_in
from fe._core.modes import Phase
from fe._core.nest import map_leaves
from fe._data import run_on_batch
from fe._plan.node import reads
from fe._plan.spec import StepRates
from fe._step.cache import CompiledPlan
from fe._step.faults import FaultLog
from fe._step.forms import FedStep, SlicedStep
from fe._step.protocol import Controls, Faults, Step, StepResult
from fe._step.taken import Taken, TakenInLoop
from fe._step.values import convert
from fe.backend._dispatch import has_mask, to_number
from fe.backend._framework import StepFunction, Values
from fe.backend._stacks import Stack, Stacked, stacks_of

Batch = Mapping[str, Any]

_NO_CONTROLS = Controls()


class PhaseStep:
    """Takes a batch through the slicers, the TensorOps and the pops, and hands its faults to the log."""

    def __init__(self, compiled: CompiledPlan, phase: Phase, narrow: bool, faults: FaultLog) -> None:
        self.compiled, self._phase, self._narrow, self._faults = compiled, phase, narrow, faults
        self._eager, self._overlap = compiled.eager, compiled.tuning.overlap
        plan, framework, group = self._eager.plan, self._eager.framework, self._eager.group
        self._plan, self._framework, self._counts_samples = plan, framework, group.size > 1 or plan.counts_samples
        fed = self._fed(compiled.function)
        self._step: Step = SlicedStep(fed, plan.slicers, framework, group) if plan.slicers else fed
        self._pop_keys = {*reads(plan.pops)}
        # A batch's value is stale once the Network has written or deleted its key, whether or not that is wanted.
        sequence = plan.sequence
        self._stale = {key for node in sequence.nodes() if not node.body for key in node.op.outputs} | sequence.removes

    def __call__(self, batch: Batch) -> Values:
        """The batch with the outputs added, as arrays or as tensors on the device."""
        return self.take(batch).outputs

    def take(self, batch: Batch, number: int | None = None) -> StepResult:
        """The result of a step, whose outputs hold the rest of the batch too. `number` is the global step."""
        self._eager.phase = self._phase
        return self._finish(batch, self._step(batch, self._controls(batch)), number)  # type: ignore[arg-type]

    def take_many(
        self,
        batches: Sequence[Batch],
        room: int,
        first: int | None,
        rates: Sequence[StepRates] = (),
        afterwards: Sequence[Callable[[], None]] = (),
    ) -> list[Taken]:
        """`take` each of `batches`, in one call if the framework can. The plan must have no slicers.

        Args:
            batches: The batches.
            room: The most batches that a call of this phase has.
            first: The global step of the first, in training.
            rates: The learning rates to set in each step.
            afterwards: What to do at the end of each step, inside it.
        """
        self._eager.phase = self._phase
        step = self._fed(self.compiled.steered(rates, afterwards))
        taken, done = [], 0
        for stack in stacks_of(batches, self._plan.sequence.needs, room):
            theirs = [each.values[done : done + len(stack.batches)] for each in rates]
            taken.append(self._take_stack(step, stack, first and first + done, theirs))
            done += len(stack.batches)
        return taken

    def prepare(self, batch: Batch) -> None:
        """Compile for such a batch, without running."""
        if isinstance(self._step, FedStep):
            self._step.prepare(dict(batch), self._controls(batch))

    def _fed(self, function: StepFunction[Controls, StepResult]) -> FedStep:
        upload = self._framework.upload if self._overlap else self._framework.to_tensor
        return FedStep(function, self._framework, self._plan.sequence.needs, upload, self._narrow)

    def _take_stack(self, step: FedStep, stack: Stack, first: int | None, rates: Sequence[Sequence[float]]) -> Taken:
        batches = stack.batches
        samples = np.array([*map(samples_in, batches)], float) if self._counts_samples else None
        results = step.loop(stack, Controls(tuple(np.array(values, float) for values in rates), samples))
        if isinstance(results, Stacked) and not (self._plan.pops or _any_fault(results.whole().faults)):
            finish, fed = self._with_batch, {key for key, _, _ in stack.kind or ()}
            return TakenInLoop(batches, results, finish, self._stale, fed)
        if results is None:
            controls = (self._controls(batch, [values[at] for values in rates]) for at, batch in enumerate(batches))
            results = map(step, batches, controls)  # type: ignore[arg-type]
        return Taken(batches, [self._finish(batches[at], one, first and first + at) for at, one in enumerate(results)])

    def _controls(self, batch: Batch, rates: Sequence[float] = ()) -> Controls:
        if not (rates or self._counts_samples):
            return _NO_CONTROLS
        return Controls(tuple(rates), float(samples_in(batch)) if self._counts_samples else None)

    def _finish(self, batch: Batch, result: StepResult, number: int | None = None) -> StepResult:
        faults = result.faults
        if faults.nonfinite or faults.alarm is not None:
            in_run = number is not None or self._phase.mode in ("eval", "test")
            wait = in_run and self._overlap and self._framework.asynchronous
            self._faults.add(self._phase, number, self._eager, faults, wait)
        return self._with_batch(batch, result)

    def _with_batch(self, batch: Batch, result: StepResult) -> StepResult:
        outputs, faults, tallies = result
        data = {**batch, **outputs}
        for key in self._stale.difference(outputs):
            data.pop(key, None)
        if not self._overlap:
            self._framework.wait()
        return StepResult(self._run_pops(data) if self._plan.pops else data, faults, tallies)

    def _run_pops(self, data: Values) -> Values:
        def to_array(value: Any) -> Any:  # A copy, since a pop may write in place.
            return np.array(to_number(value)) if hasattr(value, "shape") else value

        masked = {key: data[key] for key in self._pop_keys if has_mask(data.get(key))}
        phase, arrays = self._phase, {key: map_leaves(to_array, data.pop(key)) for key in self._pop_keys if key in data}
        state = {**phase._asdict(), "warmup": self._eager.dry_run is not None}
        results = run_on_batch(self._plan.pops, arrays, state, phase)
        for key in masked.keys() & results.keys():  # An array cannot hold a Keras mask.
            tensor = convert(results[key], self._framework, self._framework.to_host)
            results.update(self._framework.carry_masks(masked[key], {key: tensor}))
        return {**data, **results}


def _any_fault(faults: Faults) -> bool:
    """Whether any row of stacked `faults` has one."""
    return any(to_number(column).any() for column in (*faults.nonfinite, faults.alarm) if column is not None)
