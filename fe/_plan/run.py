"""The plan of a whole run: which spans it has, and what each phase of them does."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from fe._core.errors import DataError, GraphError
from fe._core.keys import WILDCARD
from fe._core.modes import Phase, selects
from fe._core.part import made_at
from fe._plan.duration import Duration
from fe._plan.network import NetworkPlan
from fe._plan.node import flatten
from fe._plan.pipeline import PipelinePlan
from fe.schedule.schedule import current_value

if TYPE_CHECKING:
    from fe._data.runtime import PipelineRuntime
    from fe._engine.traces import TraceSet
    from fe._state.progress import Progress
    from fe._step.runtime import NetworkRuntime
    from fe.trace import Trace

_HORIZON = 1000
"""A run by steps is checked beforehand for this many passes at most."""


class Stage(Enum):
    """The parts of an epoch, in order."""

    TRAINING = "training"
    TRAINED = "trained"
    EVALUATING = "evaluating"
    EVALUATED = "evaluated"


class Span(NamedTuple):
    """One mode's part of an epoch. It has `begun` if the run was resumed inside it."""

    mode: str
    epoch: int
    begun: bool = False


@dataclass(frozen=True)
class PhasePlan:
    """What happens to the batches of one phase, with its keys checked from the data set to the last trace.

    Attributes:
        phase: Its `epoch` is the pass over the training data, by which schedulers and seeds go.
        traces: Those that see its batches, in order.
        keys: Every key that is there at the end.
    """

    phase: Phase
    data: PipelinePlan
    step: NetworkPlan
    traces: tuple["Trace", ...]
    keys: frozenset[str]


@dataclass(frozen=True)
class RunPlan:
    """One call of `fit`, `evaluate` or `test`. The loop, the warm-up, checkpoints and reports all read it.

    Attributes:
        modes: ("train", "eval") in a `fit`, and else the one mode.
        first_pass: Where it starts, unless it is resumed. `evaluate` and `test` take the schedulers' values there.
    """

    pipeline: "PipelineRuntime"
    network: "NetworkRuntime"
    traces: "TraceSet"
    duration: Duration
    modes: tuple[str, ...]
    first_pass: int = 1

    @property
    def fits(self) -> bool:
        return "train" in self.modes

    def spans(self, progress: "Progress") -> Iterator[Span]:
        """What is left to do. The caller keeps `progress` up to date meanwhile."""
        if not self.fits:
            yield Span(self.modes[0], progress.epoch or self.first_pass)
        while self.fits and not self.is_finished(progress):
            yield {
                Stage.TRAINING: Span("train", progress.epoch, begun=True),
                Stage.TRAINED: Span("eval", progress.epoch),
                Stage.EVALUATING: Span("eval", progress.epoch, begun=True),
                Stage.EVALUATED: Span("train", progress.epoch + 1),
            }[progress.stage]

    def is_finished(self, progress: "Progress") -> bool:
        """Whether nothing is left to train or to evaluate."""
        passes = self.duration.passes
        if passes is not None and progress.data_pass > passes:
            return True
        at_last_pass = progress.data_pass == passes and "train" not in progress.cursors
        return progress.stage is Stage.EVALUATED and (at_last_pass or self._at_last_step(progress))

    def trains_on(self, progress: "Progress") -> bool:
        """Whether any train step follows."""
        passes = self.duration.passes
        if passes is None or self._at_last_step(progress):
            return not self._at_last_step(progress)
        first = progress.data_pass + ("train" not in progress.cursors)
        return any(self.pipeline.sources("train", number) for number in range(first, passes + 1))

    def runs_again(self, op: object, data_pass: int) -> bool:
        """Whether a later pass trains with `op`, or would in a longer run."""
        later = range(data_pass + 1, data_pass + _HORIZON)
        phases = (Phase("train", number, ds_id) for number in later for ds_id in self.pipeline.sources("train", number))
        return any(node.op is op for phase in phases for node in flatten(self.network.nodes(phase)))

    def _at_last_step(self, progress: "Progress") -> bool:
        return self.duration.steps is not None and progress.step >= self.duration.steps

    def ds_ids(self, mode: str, data_pass: int) -> list[str]:
        """The data sets that `mode` reads in a pass, in order."""
        names = list(self.pipeline.sources(mode, data_pass))
        if not names and mode == self.modes[0] and (self.duration.by_steps or not self.fits):
            raise no_data((mode,), data_pass)
        if not names and mode == "train" and not self.pipeline.sources("eval", data_pass):
            raise no_data(self.modes, data_pass)
        return names

    def traces_of(self, mode: str, data_pass: int) -> list["Trace"]:
        """The traces of a span that begins in this pass, in order."""
        spans_passes = self.duration.eval_every and mode == "train"
        names = self.pipeline.names(mode) if spans_passes else list(self.pipeline.sources(mode, data_pass))
        return self.traces.of_span(mode, data_pass, names)

    def phase(self, phase: Phase) -> PhasePlan:
        """The plan of `phase`. A key that is read before anything writes it raises a GraphError."""
        ds_ids = list(self.pipeline.sources(phase.mode, phase.epoch))
        traces = self.traces_of(phase.mode, phase.epoch)
        readers = [trace for trace in traces if selects(trace.ds_id, phase.ds_id)]
        read = {key for trace in readers for key in trace.inputs} - {WILDCARD}
        step = self.network.plan(phase, read | set(self.traces.means.keys), tallies=True)
        if askers := [ask for trace in readers if (ask := trace.__fe_spec__().also_reads)]:
            nodes = [*flatten(self.pipeline.plan(phase).nodes), *flatten(step.nodes), *flatten(step.pops)]
            ops = [node.op for node in nodes if not node.body]
            if more := {key for ask in askers for key in ask(phase, ops)} - read:
                step = self.network.plan(phase, read | more | set(self.traces.means.keys), tallies=True)
        absent = [trace for trace in self.traces.all if not _holds(traces, trace)]
        listed = [*self.pipeline.all_ops(), *self.network.all_ops(), *absent]
        flow = step.check(self.pipeline.keys(phase), phase, listed, read)
        flow.keys.update(self.traces.means.split_keys(flow.keys, ds_ids))
        for index, trace in enumerate(traces):
            if _holds(readers, trace):
                inputs = [key for key in trace.inputs if key != WILDCARD]
                _refuse_cycle(trace, set(inputs) - flow.keys, traces[index + 1 :], ds_ids)
                flow.need(inputs, trace, f"The trace {type(trace).__name__}")
            flow.keys.update(trace.get_outputs(ds_ids))
        return PhasePlan(phase, self.pipeline.plan(phase), step, tuple(readers), frozenset(flow.keys))

    def distinct(self) -> dict[Phase, list[int]]:
        """The first phase with each combination of data, ops, optimizers and traces, and the passes that have it."""
        optimizers = [getattr(model, "optimizer", None) for model in self.network.models()]
        found: dict[object, tuple[Phase, list[int]]] = {}
        for number in self.passes:
            others = [*self.traces.scheduled(number), *(current_value(item, number) for item in optimizers)]
            for mode in self.modes:
                ds_ids = tuple(self.pipeline.sources(mode, number))
                for phase in (Phase(mode, number, ds_id) for ds_id in ds_ids):
                    parts = (self.pipeline.plan(phase), self.network.parts(phase), *map(id, others))
                    found.setdefault((mode, phase.ds_id, ds_ids, *parts), (phase, []))[1].append(number)
        return dict(found.values())

    @property
    def passes(self) -> range:
        """The passes that the run is expected to make, as far as they are checked beforehand."""
        if not self.fits:
            return range(self.first_pass, self.first_pass + 1)
        return range(self.first_pass, (self._outlook[0] if self.duration.by_steps else self.duration.passes or 0) + 1)

    @property
    def total_epochs(self) -> int | None:
        """The last epoch of a `fit`. In a run by steps it is what the data's length suggests, or None."""
        duration = self.duration
        if not duration.by_steps:
            return duration.passes
        last_pass, steps = self._outlook
        if not duration.eval_every:
            return duration.passes if steps is None else last_pass
        steps = min(filter(None, (steps, duration.steps)), default=None)
        return steps and math.ceil(steps / duration.eval_every)

    @functools.cached_property
    def _outlook(self) -> tuple[int, int | None]:
        """The last pass within the horizon, and the steps up to its end if those are known and the run ends there."""
        duration, number, steps, known = self.duration, 0, 0, True
        while number != duration.passes and steps < (duration.steps or math.inf):
            if number >= self.first_pass + _HORIZON:
                return number, None
            number += 1
            expected = self.pipeline.expected_steps(number, duration.train)
            steps, known = steps + (1 if expected is None else expected), known and expected is not None
        return number, steps if known else None


def no_data(modes: Sequence[str], epoch: int) -> DataError:
    """The error for an epoch in which none of `modes` has data."""
    return DataError(
        f"The Pipeline has no {' or '.join(modes)} data in epoch {epoch}. Give it {modes[0]}_data; "
        "if that is a scheduler, it needs a value for this epoch."
    )


def _holds(traces: Sequence["Trace"], trace: "Trace") -> bool:
    return any(trace is other for other in traces)


def _refuse_cycle(trace: "Trace", missing: set[str], later: Sequence["Trace"], ds_ids: Sequence[str]) -> None:
    for other in later:
        if keys := sorted(missing & set(other.get_outputs(ds_ids))):
            raise GraphError(
                f"The trace {type(trace).__name__} reads {keys[0]!r} from {type(other).__name__}, which in turn waits "
                f"for one of its outputs, so neither can run first. Break the cycle.\n"
                f"{made_at(trace)}\n{made_at(other)}"
            )
