"""The forms of a step, from the inside out: eager, steered, fed and sliced. A graph may wrap the first two."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from fe._collective import ALONE, Group
from fe._core.modes import Phase
from fe._core.nest import get_batch_size
from fe._plan.network import NetworkPlan
from fe._step.protocol import Controls, Faults, Step, StepResult, Traceable
from fe._step.values import convert
from fe.backend._alarm import Alarm
from fe.backend._framework import Framework, Invoke, StepFunction, Tensor, Values, invoke_directly
from fe.backend._placement import Placement
from fe.backend._stacks import Stack
from fe.op.tensorop._scope import Call, DryRun, run_scope
from fe.op.tensorop._tallies import Tallies, add_pieces, add_shards
from fe.slicer import Slicer

_DEAF = nullcontext()


class EagerStep:
    """Runs the ops of a plan one by one, on each of this process's replicas.

    Attributes:
        phase: What the ops find in `state`.
        consulted: The fields of `phase` that they have read.
        guards: The UpdateOps for which a batch that is not finite ends the run.
        watch: Is told each op's label as it starts, and "" at the end.
        reductions: See `Call`.
        placement: That of a sharded model, whose weights the user's ops may read and write.
    """

    def __init__(
        self,
        plan: NetworkPlan,
        phase: Phase,
        framework: Framework,
        group: Group = ALONE,
        summed: Set[int] = frozenset(),
        dry_run: DryRun | None = None,
    ) -> None:
        self.plan, self.phase, self.framework, self.group, self.dry_run = plan, phase, framework, group, dry_run
        self._summed = summed
        self.reductions: Mapping[int, Mapping[str, Any]] | None = None
        self.placement: Placement | None = None
        self.consulted: set[str] = set()
        self.watch: Callable[[str], None] | None = None
        updates = [(node, node.spec.update) for node in plan.sequence.updates if node.spec.update]
        self.guards = [] if dry_run else [(node, update) for node, update in updates if update.raises]
        self.alarm = Alarm(framework)
        self._faults = [update.faults for _, update in self.guards]
        self._listens = dry_run is None and (framework.compiles_steps or framework.asynchronous)
        """Whether a wrong value is to ring the alarm. Otherwise it is at hand, and raises at once."""
        self._on_replicas = group.spread(self._on_replica, add_shards)

    def __call__(self, inputs: Values, controls: Controls, invoke: Invoke = invoke_directly) -> StepResult:
        outputs, tallies = self._on_replicas(inputs, 1.0 if controls.samples is None else controls.samples, invoke)
        return StepResult(outputs, Faults(list(map(operator.call, self._faults)), self.alarm.take()), tallies)

    @contextmanager
    def being_captured(self, watch: Callable[[str], None]) -> Iterator[None]:
        """During the block its tensors have no values, and `watch` is told each op."""
        before, (self.watch, self._listens) = (self.watch, self._listens), (watch, True)
        try:
            yield
        finally:
            self.watch, self._listens = before

    def _on_replica(self, inputs: Values, samples: float | Tensor, invoke: Invoke) -> tuple[Values, Tallies]:
        plan, dry_run, warmup = self.plan, self.dry_run, self.dry_run is not None
        if self.placement:
            invoke = functools.partial(_invoke_within, self.placement.mended, invoke)
        call = Call(self.framework, self.phase, warmup, plan.records, samples, invoke, self.consulted, dry_run)
        call.group, call.watch, call.summed = self.group, self.watch, self._summed
        call.reductions = self.reductions
        with self.alarm if self._listens else _DEAF, self.framework.ordered_sums():
            result = run_scope(plan.sequence, dict(inputs), call)
        if self.watch:
            self.watch("")
        return result


def _invoke_within(context: Callable[[], AbstractContextManager[None]], invoke: Invoke, *call: Any) -> Any:
    with context():
        return invoke(*call)


class SteeredStep:
    """Does the work of traces inside the step: it first sets the rates, and ends by calling `afterwards`."""

    def __init__(
        self, step: Traceable, setters: Sequence[Callable[[Tensor], None]], afterwards: Sequence[Callable[[], None]]
    ) -> None:
        self._step, self._setters, self._afterwards = step, setters, afterwards

    def __call__(self, inputs: Values, controls: Controls, invoke: Invoke = invoke_directly) -> StepResult:
        for set_rate, rate in zip(self._setters, controls.rates, strict=True):
            set_rate(rate)
        result = self._step(inputs, controls, invoke)
        for action in self._afterwards:
            action()
        return result


class FedStep:
    """Takes the batch's values as they come, and gives the framework's function the tensors that it needs.

    Args:
        function: The step as the framework runs it: eagerly, or as a graph.
        keys: Those that it needs.
        upload: Puts an array on the device.
        narrow: Whether float64 becomes float32.
    """

    def __init__(
        self,
        function: StepFunction[Controls, StepResult],
        framework: Framework,
        keys: Sequence[str],
        upload: Callable[[Tensor], Tensor],
        narrow: bool,
    ) -> None:
        self._function, self._framework, self._keys = function, framework, keys
        self._upload, self._narrow = upload, narrow

    def __call__(self, inputs: Values, controls: Controls) -> StepResult:
        return self._function(self._feed(inputs), controls)

    def loop(self, stack: Stack, controls: Controls) -> Iterable[StepResult] | None:
        """A step for each batch, in one graph. None if the framework cannot. See `StepFunction.loop`."""
        return self._function.loop(stack, controls, self._feed) if stack.kind else None

    def prepare(self, inputs: Values, controls: Controls) -> None:
        """Compile for such a batch, without running."""
        self._function.prepare(self._feed(inputs), controls)

    def _feed(self, inputs: Values) -> Values:
        framework, upload, narrow = self._framework, self._upload, self._narrow
        return {key: convert(inputs[key], framework, upload, narrow) for key in self._keys if key in inputs}


class SlicedStep:
    """Takes a step for each piece that slicers cut, and joins the results. A shard's pieces weigh as it does."""

    def __init__(self, step: Step, slicers: Sequence[Slicer], framework: Framework, group: Group) -> None:
        self._step, self._slicers, self._framework, self._alone = step, slicers, framework, group.size == 1

    def __call__(self, inputs: Values, controls: Controls) -> StepResult:
        from fe.slicer._run import run_sliced

        faults: list[Faults] = []
        tallies: list[Tallies] = []

        def on_piece(piece: Values) -> Values:
            counts = self._alone and controls.samples is not None
            result = self._step(piece, controls._replace(samples=float(get_batch_size(piece))) if counts else controls)
            faults.append(result.faults)
            tallies.append(result.tallies)
            return result.outputs

        outputs = run_sliced(self._slicers, dict(inputs), on_piece)
        *_, worst = itertools.accumulate(faults, self._both)
        return StepResult(outputs, worst, add_pieces(tallies))

    def _both(self, earlier: Faults, later: Faults) -> Faults:
        """The counts go on from piece to piece, but the alarm starts again."""
        if earlier.alarm is None:
            return later
        return later._replace(alarm=self._framework.where(earlier.alarm != 0, earlier.alarm, later.alarm))
