"""Where the time of a run goes."""

import collections
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fe._core.attributes import attributes_kept
from fe._core.data import Data
from fe._core.modes import Phase
from fe._data.timing import op_costs
from fe._engine.calls import StepFor
from fe._engine.order import Hooks
from fe._engine.warmup import read_batch
from fe._plan.run import PhasePlan
from fe._step.cache import CompiledPlan
from fe._step.dry_run import dry_run
from fe.summary import System

_DATA, _NETWORK, _TRACES = "waiting for data", "Network", "traces"
_SAMPLED_BATCHES = 5
_NOTICE_SECONDS = 5.0
"""A run that has waited less than this for its data is not worth a word."""

_DATA_REMEDY = (
    "Give the Pipeline more workers with num_process, do fixed work such as decoding and resizing once beforehand, "
    "or use built-in ops, which take whole batches."
)


class LoadTimer:
    """Times the waits for batches, and says once if they are most of the run."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._waited = self._spent = 0.0
        """Seconds of waiting so far, and the whole length of the phases that have ended."""
        self._said = False

    @contextmanager
    def timing(self, loader: Iterable[Any], phase: Phase) -> Iterator[Iterator[Any]]:
        """Yields the batches of `loader`. Whatever else the block spends is work, even after the last batch."""
        start = time.perf_counter()
        yield self._batches(loader, start)
        self._spent += time.perf_counter() - start
        self._notice(self._spent)

    def _batches(self, loader: Iterable[Any], start: float) -> Iterator[Any]:
        clock = time.perf_counter
        asked = clock()
        for batch in loader:
            given = clock()
            self._waited += given - asked
            if self._waited > _NOTICE_SECONDS:
                self._notice(self._spent + given - start)
            yield batch
            asked = clock()
        self._waited += clock() - asked

    def timed_hooks(self, hooks: Hooks) -> Hooks:
        """`hooks`, each of which adds up its time if this is a profile."""
        return hooks

    def timed_steps(self, step_for: StepFor, plan: PhasePlan, eager: bool) -> StepFor:
        """`step_for`, whose steps time their ops if this is a profile."""
        return step_for

    def finish(self) -> None:
        """Report, if this is a profile."""

    def _notice(self, spent: float) -> None:
        waited = self._waited
        if (
            2 * waited > spent
            and waited > _NOTICE_SECONDS
            and not self._said
            and self._system.engine.progress.batch > _SAMPLED_BATCHES
        ):
            self._said = True
            self._system.engine.say(
                f"FastEstimator-Speed: {waited / spent:.0%} of the time goes to waiting for data. {_DATA_REMEDY} "
                "fit(profile=True) shows which op is slow."
            )


class Profile(LoadTimer):
    """Also times each op and trace. On a GPU it waits for the device after each, which slows the run."""

    def __init__(self, system: System) -> None:
        super().__init__(system)
        self._said = True
        self._traces: dict[str, float] = collections.defaultdict(float)
        self._ops: dict[str, float] = collections.defaultdict(float)
        self._waits: dict[Phase, float] = collections.defaultdict(float)
        self._steps: dict[Phase, float] = collections.defaultdict(float)
        self._plans: dict[Phase, PhasePlan] = {}
        self._traced = False
        self._compiled: dict[CompiledPlan, None] = {}

    @contextmanager
    def timing(self, loader: Iterable[Any], phase: Phase) -> Iterator[Iterator[Any]]:
        waited, spent, traces = self._waited, self._spent, sum(self._traces.values())
        with super().timing(loader, phase) as batches:
            yield batches
        waited, spent, traces = self._waited - waited, self._spent - spent, sum(self._traces.values()) - traces
        kind = self._like(phase)
        self._waits[kind] += waited
        self._steps[kind] += max(spent - waited - traces, 0.0)

    def _like(self, phase: Phase) -> Phase:
        """The first phase that ran the same ops."""
        plan = self._plans[phase]
        return next(old for old, other in self._plans.items() if (other.step, other.data) == (plan.step, plan.data))

    def timed_hooks(self, hooks: Hooks) -> Hooks:
        def timed(name: str, hook: Callable[[Data], None]) -> Callable[[Data], None]:
            @functools.wraps(hook)
            def run(data: Data) -> None:
                start = time.perf_counter()
                hook(data)
                self._traces[name] += time.perf_counter() - start

            return run

        own, is_own = "fe's own logging", self._system.engine.plan.traces.is_own
        names = (own if is_own(trace) else type(trace).__name__ for trace, _ in hooks)
        return [(trace, timed(name, hook)) for name, (trace, hook) in zip(names, hooks, strict=True)]

    def timed_steps(self, step_for: StepFor, plan: PhasePlan, eager: bool) -> StepFor:
        self._plans[plan.phase] = plan
        network = self._system.network.runtime
        self._traced = (network.framework().compiles_steps or network.captures()) and not eager
        watch = None if self._traced else self._stopwatch(self._ops)

        def timed(batch: Any) -> Any:
            step = step_for(batch)
            step.compiled.eager.watch = watch
            self._compiled[step.compiled] = None
            return step

        return timed

    def _stopwatch(self, seconds: dict[str, float]) -> Callable[[str], None]:
        """A function that is told each op as it starts, and "" when the step ends."""
        running, since, wait = "", 0.0, self._system.network.runtime.framework().wait

        def watch(label: str) -> None:
            nonlocal running, since
            wait()
            now = time.perf_counter()
            if running:
                seconds[running] += now - since
            running, since = label, now

        return watch

    def finish(self) -> None:
        network = self._system.network.runtime
        for compiled in network.cache:
            compiled.eager.watch = None
        ops = self._apportion(self._steps, self._network_costs) if self._traced else dict(self._ops)
        if (rest := sum(self._steps.values()) - sum(ops.values())) > 0.0005:
            ops["around the ops"] = rest
        parts = {_DATA: self._apportion(self._waits, self._pipeline_costs), _NETWORK: ops, _TRACES: dict(self._traces)}
        if not self._system.engine.group.rank and any(parts.values()):
            uncompiled = dict.fromkeys(line for compiled in self._compiled for line in compiled.interruptions())
            table = _table(parts, self._traced, network.tuning.compile)
            print("\n".join([table, *(f"Not compiled: {line}." for line in uncompiled)]), flush=True)
        self._system.summary.profile = parts

    def _apportion(self, spent: dict[Phase, float], costs: Callable[[Phase], dict[str, float]]) -> dict[str, float]:
        """Share out time that was measured whole, by what each op costs on a few batches."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for phase, total in spent.items():
            sampled = costs(phase)
            for label, cost in sampled.items():
                seconds[label] += total * cost / sum(sampled.values())
        return dict(seconds)

    def _pipeline_costs(self, phase: Phase) -> dict[str, float]:
        pipeline, keys = self._system.pipeline, self._plans[phase].step.batch_keys()
        if pipeline.runtime.sources(phase.mode, phase.epoch)[phase.ds_id].stream:
            return {"reading the stream": 1.0}
        loader = pipeline.runtime.loader(phase, keys, first=_SAMPLED_BATCHES, warmup=True)
        with attributes_kept(pipeline.runtime.all_ops()), loader:
            return op_costs(loader)[0]

    def _network_costs(self, phase: Phase) -> dict[str, float]:
        system, plan = self._system, self._plans[phase]
        if system.pipeline.runtime.sources(phase.mode, phase.epoch)[phase.ds_id].stream:
            return {"the whole graph": 1.0}
        seconds: dict[str, float] = collections.defaultdict(float)
        batch, watch = read_batch(system, plan) or {}, self._stopwatch(seconds)
        with system.network.runtime.using_models(put_back=True):
            system.network.runtime.select_optimizers(phase.epoch)
            for _ in range(_SAMPLED_BATCHES):
                dry_run(system.network.runtime, plan.step, phase, batch, watch=watch)
        return seconds


def _table(parts: dict[str, dict[str, float]], traced: bool, compiled: bool) -> str:
    totals = {part: sum(items.values()) for part, items in parts.items()}
    rows = []
    for part, items in parts.items():
        rows += [
            (part, totals[part]),
            *((f"  {label}", items[label]) for label in sorted(items, key=lambda k: -items[k])),
        ]
    width, whole = max(len(label) for label, _ in rows), sum(totals.values())
    lines = ["FastEstimator-Profile:", f"{'':<{width}}  {'seconds':>8}  {'share':>6}"]
    lines += [f"{label:<{width}}  {seconds:>8.3f}  {seconds / whole:>6.1%}" for label, seconds in rows]
    estimated = "data and of the Network" if traced else "data"
    lines.append(f"The parts of the {estimated} are estimated from {_SAMPLED_BATCHES} batches.")
    part = max(totals, key=totals.__getitem__)
    worst = max(parts[part], key=parts[part].__getitem__)
    remedy = {
        _DATA: _DATA_REMEDY,
        _NETWORK: f"Try {'Network(compile=True), ' * (not compiled)}mixed precision or a GPU; for short steps, "
        "a larger batch or Estimator(steps_per_execution=32).",
        _TRACES: "Run it less often or in fewer modes, or move its work from each batch to the end of the epoch.",
    }[part]
    return "\n".join([*lines, f"Bottleneck: {part}, above all {worst}. {remedy}"])
