"""Taking the steps of a phase: one for each batch, or several in one call that are then told to the traces in turn."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from fe._core.errors import GraphError, warn
from fe._core.part import is_ours, made_at
from fe._engine.at_once import AtOnce
from fe._engine.order import hooks
from fe._engine.settings import Settings
from fe._plan.run import PhasePlan
from fe._plan.spec import Every, StepRates
from fe._step.protocol import StepResult
from fe._step.step import Batch, PhaseStep
from fe._step.taken import Taken
from fe.summary import System
from fe.trace import Trace

StepFor = Callable[[Batch], PhaseStep]


class Calls:
    """One step for each call.

    Attributes:
        announced: The traces whose `on_batch_begin` is called.
    """

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace]) -> None:
        self._system, self._progress, self._step_for = system, system.engine.progress, step_for
        self.announced = traces

    def batches(self, loader: Iterable[Batch]) -> Iterable[tuple[Batch, int]]:
        """The batches to pass to `take`, each with the steps that it stands for: itself, and those told at once."""
        return zip(loader, itertools.repeat(1))

    def take(self, batch: Batch) -> tuple[StepResult, int]:
        """The result of its step, and how many later steps have been taken already."""
        return self._step_for(batch).take(batch, self._progress.step), 0


class CompiledCalls(Calls):
    """One step for each call, inside whose graph EMA moves too."""

    def __init__(self, system: System, step_for: StepFor, traces: Sequence[Trace]) -> None:
        super().__init__(system, step_for, traces)
        self._afters = [after for trace in traces if (after := trace.__fe_spec__().in_step.after)]

    def take(self, batch: Batch) -> tuple[StepResult, int]:
        step, afterwards = self._step_for(batch), [action for after in self._afters if (action := after())]
        return step.take_many([batch], 1, self._progress.step, (), afterwards)[0].result(0), 0


class LongCalls(Calls):
    """Up to `most` steps for each call. A call ends at the next step that is logged, or at which weights are read.

    A user's `on_batch_end` may change a setting, which the call's later steps would have missed. So where there is one,
    a mode begins with a single step, and goes on with single steps if any setting changes between two calls.
    """

    def __init__(self, planner: "CallPlanner", step_for: StepFor, traces: Sequence[Trace]) -> None:
        super().__init__(planner.system, step_for, ())
        specs = [trace.__fe_spec__() for trace in traces]
        self._planner, self._in_step = planner, [spec.in_step for spec in specs]
        self._stops = [Every(steps=planner.system.log_steps or 0), *(spec.every for spec in specs)]
        self._users = [trace for trace, _ in hooks(traces, "on_batch_end") if not is_ours(type(trace))]
        self._at_once = AtOnce(planner.system, traces)
        self._next: tuple[StepResult, int]
        self._settings: Settings | None = None
        """As they were after the present call, if they are watched."""

    def batches(self, loader: Iterable[Batch]) -> Iterator[tuple[Batch, int]]:
        left, changing = iter(loader), self._planner.changing
        while batches := list(itertools.islice(left, self._room())):
            taken, rates = self._call(batches)
            watches = bool(self._users) and not changing.get(self._progress.mode)
            self._settings = Settings(self._system.network.runtime, rates) if watches else None
            told = self._told(taken, len(batches))
            while (pair := next(told)) and self._next[1]:
                yield pair
            if len(batches) > 1 and (changed := self._changed()):
                raise GraphError(
                    f"A trace has changed {changed} in on_batch_end, but the steps up to {self._progress.step + 1} had "
                    "been taken in one call, without that change. Use steps_per_execution=1, make the change in "
                    f"on_epoch_begin, or set a rate with LRScheduler.\n{self._suspects()}"
                )
            yield pair
            if watches and (changed := self._changed()):
                warn(
                    f"A trace changes {changed} in on_batch_end, so {self._system.mode} mode takes one step for each "
                    f"call, not steps_per_execution={self._planner.most}.\n{self._suspects()}"
                )
            if watches:
                changing[self._progress.mode] = bool(changed)

    def take(self, batch: Batch) -> tuple[StepResult, int]:
        return self._next

    def _call(self, batches: Sequence[Batch]) -> tuple[list[Taken], Sequence[StepRates]]:
        """Take the steps. Returns them, and the rates that they set."""
        progress, step, most = self._progress, self._step_for(batches[0]), self._planner.most
        room = max(len(batches), min(most, self._system.engine.latest.total or most))
        if progress.mode != "train":
            with self._calling():
                return step.take_many(batches, room, None), ()
        room = min([room, *(stop.steps for stop in self._stops if stop.steps)])
        numbers = range(progress.step + 1, progress.step + 1 + len(batches))
        rates = [found for work in self._in_step if work.rates and (found := work.rates(numbers))]
        afterwards = [action for work in self._in_step if work.after and (action := work.after())]
        with self._calling():
            return step.take_many(batches, room, numbers.start, rates, afterwards), rates

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._system.engine.calling = threading.get_ident()
        try:
            yield
        finally:
            self._system.engine.calling = None

    def _told(self, taken: Sequence[Taken], left: int) -> Iterator[tuple[Batch, int]]:
        """What `batches` gives for a call of `left` steps. With each, `take` has its result."""
        for part in taken:
            count = len(part.batches)
            stride = count if self._at_once.tell(part) else 1
            for at in range(stride - 1, count, stride):
                left -= stride
                self._next = part.result(at), left
                yield part.batches[at], stride

    def _changed(self) -> str | None:
        """A setting that has changed since the call, on any worker."""
        if self._settings is None:
            return None
        return next(filter(None, self._system.engine.group.gather(self._settings.changed())), None)

    def _suspects(self) -> str:
        return "\n".join(map(made_at, self._users))

    def _room(self) -> int:
        mode, most = self._progress.mode, self._planner.most
        if self._users and self._planner.changing.get(mode, True):
            return 1
        if mode != "train":
            return most
        if self._system.log_steps and not self._progress.step:  # The first step is logged too.
            return 1
        return min([most, *filter(None, (stop.steps_left(self._progress.step) for stop in self._stops))])


class CallPlanner:
    """Chooses the calls of each phase of a run.

    Attributes:
        most: The Estimator's `steps_per_execution`.
        changing: For each mode in which it has been tried, whether a trace changes a setting between steps.
    """

    def __init__(self, system: System, most: int) -> None:
        self.system, self.most = system, most
        self.changing: dict[str, bool] = {}

    def of(self, plan: PhasePlan, step_for: StepFor) -> Calls:
        """The calls of a phase, each of `most` steps if nothing has to run between them."""
        mode, most = self.system.mode, self.most
        if most > 1 and not plan.step.slicers:
            obstacles = ((trace, _obstacle(trace)) for trace, _ in hooks(plan.traces, "on_batch_begin"))
            blocking = next((pair for pair in obstacles if pair[1]), None)
            if not blocking:
                return LongCalls(self, step_for, plan.traces)
            warn(
                f"{blocking[1]}, so {mode} mode takes one step for each call, not steps_per_execution={most}.\n"
                f"{made_at(blocking[0])}"
            )
        elif most > 1:
            warn(f"Slicers run between steps, so {mode} mode takes one step for each call, not {most}.")
        averages = mode == "train" and any(trace.__fe_spec__().in_step.after for trace in plan.traces)
        inside = averages and not plan.step.slicers and self.system.network.runtime.captures()
        return (CompiledCalls if inside else Calls)(self.system, step_for, plan.traces)


def _obstacle(trace: Trace) -> str:
    """Why its `on_batch_begin` rules out calls of several steps. Empty if it does not."""
    work = trace.__fe_spec__().in_step
    return work.obstacle() if work.rates else f"{type(trace).__name__}.on_batch_begin must run before each step"
