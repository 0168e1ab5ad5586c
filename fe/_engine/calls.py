"""Taking the steps of a phase: one for each batch, or several in one call that are then told to the traces in turn."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fe._core.errors import warn
from fe._core.part import made_at
from fe._engine.order import hooks
from fe._plan.run import PhasePlan
from fe._plan.spec import Every
from fe._step.step import Step
from fe.backend._framework import Values
from fe.summary import System
from fe.trace import Trace

Batch = Mapping[str, Any]
StepFor = Callable[[Batch], Step]


class Calls:
    """One step for each call.

    Attributes:
        announced: The traces whose `on_batch_begin` is called.
    """

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace]) -> None:
        self._system, self._progress, self._step_for = system, system.engine.progress, step_for
        self.announced = traces

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The batches, each of which is to be passed to `take`."""
        return loader

    def take(self, batch: Batch) -> tuple[Values, int]:
        """The batch with the outputs of its step, and how many later steps have been taken already."""
        return self._step_for(batch)(batch, self._progress.step), 0


class LongCalls(Calls):
    """Up to `most` steps for each call. A call ends at the next step that is logged, or at which weights are read."""

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace], most: int) -> None:
        super().__init__(system, step_for, ())
        specs = [trace.__fe_spec__() for trace in traces]
        self._most, self._in_step = most, [spec.in_step for spec in specs]
        self._stops = [Every(steps=system.log_steps or 0), *(spec.every for spec in specs)]
        self._outputs: collections.deque[Values] = collections.deque()

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        progress, left = self._progress, iter(loader)
        while batches := list(itertools.islice(left, self._room())):
            step = self._step_for(batches[0])
            if progress.mode == "train":
                numbers = range(progress.step + 1, progress.step + 1 + len(batches))
                rates = [pair for work in self._in_step if work.rates for pair in work.rates(numbers)]
                afterwards = [action for work in self._in_step if work.after and (action := work.after())]
                self._outputs.extend(step.many(batches, numbers.start, rates, afterwards))
            else:
                self._outputs.extend(step.many(batches, None))
            yield from batches

    def take(self, batch: Batch) -> tuple[Values, int]:
        return self._outputs.popleft(), len(self._outputs)

    def _room(self) -> int:
        if self._progress.mode != "train":
            return self._most
        if self._system.log_steps and not self._progress.step:  # The first step is logged too.
            return 1
        return min([self._most, *filter(None, (stop.steps_left(self._progress.step) for stop in self._stops))])


def calls_of(system: System, plan: PhasePlan, step_for: StepFor, most: int) -> Calls:
    """The calls of a phase, each of `most` steps if nothing has to run between them."""
    if most > 1 and not plan.step.slicers:
        blocking = [trace for trace, _ in hooks(plan.traces, "on_batch_begin") if not trace.__fe_spec__().in_step.rates]
        if not blocking:
            return LongCalls(system, step_for, plan.traces, most)
        warn(
            f"{type(blocking[0]).__name__}.on_batch_begin must run before each step, so {system.mode} mode takes one "
            f"step for each call, not steps_per_execution={most}.\n{made_at(blocking[0])}"
        )
    elif most > 1:
        warn(f"Slicers run between steps, so {system.mode} mode takes one step for each call, not {most}.")
    return Calls(system, step_for, plan.traces)
