"""Taking the steps of a phase: one for each batch, or several in one call that are then told to the traces in turn."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fe._core.errors import warn
from fe._core.part import made_at
from fe._plan.network import NetworkPlan
from fe._step import Step
from fe.backend._framework import Values
from fe.summary import System
from fe.trace import Trace

Batch = Mapping[str, Any]
StepFor = Callable[[Batch], Step]


class Steps:
    """One step for each call.

    Attributes:
        announced: The traces whose `on_batch_begin` is called.
    """

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace]) -> None:
        self._system, self._step_for, self._traces = system, step_for, traces
        self.announced = traces

    def batches(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        """The batches, each of which is to be passed to `take`."""
        return loader

    def take(self, batch: Batch) -> Values:
        """The batch with the outputs of its step."""
        return self._step_for(batch)(batch, self._system.global_step)


class StepsAhead(Steps):
    """Up to `most` steps for each call. A call ends at the next step that is logged, or at which weights are read."""

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace], most: int) -> None:
        super().__init__(system, step_for, traces)
        self.announced = ()
        self._most = most
        self._outputs: collections.deque[Values] = collections.deque()

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        system, left = self._system, iter(loader)
        while batches := list(itertools.islice(left, self._room())):
            step = self._step_for(batches[0])
            if system.mode == "train":
                numbers = range(system.global_step + 1, system.global_step + 1 + len(batches))
                rates = [pair for trace in self._traces for pair in trace._rates(numbers)]
                afterwards = [action for trace in self._traces if (action := trace._inside_step())]
                self._outputs.extend(step.many(batches, numbers.start, rates, afterwards))
            else:
                self._outputs.extend(step.many(batches, None))
            yield from batches

    def take(self, batch: Batch) -> Values:
        self._system._ahead = len(self._outputs) - 1
        return self._outputs.popleft()

    def _room(self) -> int:
        system = self._system
        if system.mode != "train":
            return self._most
        first = system.global_step + 1
        gaps = [trace._steps_to_next(first) for trace in self._traces]
        if system.log_steps:
            gaps.append(0 if first == 1 else -first % system.log_steps)
        return min([self._most, *(gap + 1 for gap in gaps if gap is not None)])


def steps_of(system: System, plan: NetworkPlan, step_for: StepFor, traces: Sequence[Trace], most: int) -> Steps:
    """The steps of a phase, `most` to a call if nothing has to run between them."""
    if most > 1 and not plan.slicers:
        blocking = next((trace for trace in traces if not trace._looks_ahead()), None)
        if blocking is None:
            return StepsAhead(system, step_for, traces, most)
        warn(
            f"{type(blocking).__name__}.on_batch_begin must run before each step, so {system.mode} mode takes one "
            f"step for each call, not steps_per_execution={most}.\n{made_at(blocking)}"
        )
    elif most > 1:
        warn(f"Slicers run between steps, so {system.mode} mode takes one step for each call, not {most}.")
    return Steps(system, step_for, traces)
