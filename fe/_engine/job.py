"""One call of `fit`, `evaluate` or `test`, as a strategy gets it."""

import dataclasses
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fe._collective import ALONE, Group
from fe._core.errors import GraphError, check_choice
from fe._core.memory import keeping_freed_memory
from fe._core.part import made_at
from fe._engine import warmup
from fe._engine.checkpoints import Checkpoints, SavedCheckpoints
from fe._engine.dispatch import Dispatcher
from fe._engine.identify import identify
from fe._engine.logs.bar import EpochLines, ProgressBar, in_notebook
from fe._engine.logs.lines import LogLines
from fe._engine.logs.recorder import RunRecorder
from fe._engine.loop import Loop
from fe._engine.parts import RunParts
from fe._engine.profile import LoadTimer, Profile
from fe._engine.traces import TraceSet
from fe._engine.workers.agreement import end_alike, share_seed, start_alike
from fe._engine.workers.dispatch import GroupDispatcher, ReplicaDispatcher
from fe._engine.workers.whole import check_apart, whole_models
from fe._plan.run import RunPlan
from fe._state.codec import pack, unpack
from fe._state.snapshot import capture, restore
from fe._state.spread import holds_shards
from fe.backend._dispatch import handle_of
from fe.schedule import Scheduler
from fe.schedule.schedule import all_values
from fe.trace import Trace

if TYPE_CHECKING:
    from fe.estimator import Estimator

FIT = ("train", "eval")
_CARRIED_BACK = ("resumes", "seed", "resumed", "replayed", "has_weights", "timed_out", "progress")


@dataclass(frozen=True)
class Job:
    """The work that a strategy has done by one process or several. It can be sent to them with cloudpickle.

    Attributes:
        estimator: The Estimator whose method was called.
        modes: ("train", "eval") for `fit`, and else the one mode.
    """

    estimator: "Estimator"
    modes: tuple[str, ...] = FIT
    first_pass: int = 1
    eager: bool = False
    verbose: int = 1
    warmup: bool = False
    profile: bool = False
    recorded: bool = False
    deadline: float | None = None
    added: tuple[Trace, ...] = ()

    def __post_init__(self) -> None:
        check_choice("verbose", self.verbose, (0, 1, 2))

    def run(self, group: Group = ALONE) -> None:
        """Do this process's part of the work. Every member of `group` must call it."""
        system, engine = self.estimator.system, self.estimator.system.engine
        with ExitStack() as stack:
            engine.running = True
            stack.callback(vars(engine).update, running=False, group=ALONE, signal=0)
            stack.enter_context(self.estimator.network.runtime.using_models())
            if self.estimator.keep_freed_memory:
                stack.enter_context(keeping_freed_memory())
            if group is not ALONE:
                self._join(group, stack)
            placed = stack.enter_context(ExitStack())
            self._place(group, placed)
            plan = self.plan([*self._console(), *([RunRecorder()] if self.recorded and not group.rank else [])])
            stack.callback(plan.pipeline.release)
            stack.callback(plan.network.begin_mode, "eval")
            policy = plan.traces.checkpoint_policy() if plan.fits else None
            # Traces are closed before the checkpoints, whose closing may end the process as a held signal asks.
            checkpoints = Checkpoints()
            stack.push(lambda _, error, __: checkpoints.close(error))
            stack.push(lambda _, error, __: plan.traces.close(error))
            if not group.rank:
                plan.traces.check_folders()
            if policy:
                warmup.make_weights(system)
            parts = RunParts(system)
            if policy:
                checkpoints = SavedCheckpoints(system, parts, policy)
                checkpoints.open()
            with whole_models(system):
                for tell in filter(None, (trace.__fe_spec__().on_identity for trace in plan.traces.all)):
                    if plan.fits and not group.rank:
                        tell(identify(system, parts))
            if plan.fits:
                plan.pipeline.fitting.begin_training()
            if self.warmup:
                self.check(plan)
            engine.has_weights |= plan.fits
            clock = Profile(system) if self.profile else LoadTimer(system)
            kind = GroupDispatcher if group.size > 1 else ReplicaDispatcher if group.replicas > 1 else Dispatcher
            dispatcher = kind(system, clock)
            steps_per_call = self.estimator.steps_per_execution
            Loop(
                system, dispatcher, checkpoints, parts.generators, clock, self.eager, steps_per_call, self.deadline
            ).run()
            clock.finish()
            placed.close()
            if group.size > 1:
                end_alike(system, parts)
            self._mark_trained(parts)

    def plan(self, own: Sequence[Trace] = ()) -> RunPlan:
        """Make the plan, with the traces `own` added, and make it that of the Estimator's system."""
        estimator, system = self.estimator, self.estimator.system
        system.pipeline, system.network = estimator.pipeline, estimator.network
        estimator.network.runtime.input_ranges = estimator.pipeline.runtime.ranges
        traces = TraceSet(estimator.traces, [*self.added, *own], system, self.modes, estimator.monitor_names)
        runtimes = estimator.pipeline.runtime, estimator.network.runtime
        plan = system.engine.plan = RunPlan(*runtimes, traces, system.engine.duration, self.modes, self.first_pass)
        if plan.fits:
            system.engine.total_epochs = plan.total_epochs
            for item in estimator.traces:
                if plan.duration.eval_every and isinstance(item, Scheduler):
                    raise GraphError(
                        "A scheduler counts passes over the data, but under eval_every a trace's epoch may span "
                        "several. Take the trace out of it, or use train_steps_per_epoch in place of eval_every.\n"
                        + made_at(item)
                    )
        traces.bind()
        return plan

    def check(self, plan: RunPlan) -> None:
        """Warm up on `plan`, and on a test after it. Unless the job is eager, compile the steps too."""
        system = self.estimator.system
        known = warmup.check_run(system, self.eager)
        for last in plan.passes[-1:]:
            dataclasses.replace(self, modes=("test",), first_pass=last, added=()).plan()
            try:
                known |= warmup.check_run(system, eager=True)
            finally:
                system.engine.plan = plan
                plan.traces.bind()
        warmup.check_monitored(self.estimator.monitor_names, known)
        warmup.warn_of_idle_parts(system)

    def prepare(self) -> None:
        """Find mistakes in the keys, and let each model make its weights. A strategy may do so before it starts."""
        plan = self.plan()
        try:
            for phase in plan.distinct():
                plan.phase(phase)
            warmup.make_weights(self.estimator.system)
        finally:
            plan.pipeline.release()

    def outcome(self) -> dict[str, Any]:
        """What the work has left behind on the first worker, in a form that pickle takes."""
        system, parts = self.estimator.system, RunParts(self.estimator.system)
        own = {name for name, source in parts.sources.items() if source.differs_by_rank}
        data = {name: part for name, part in parts.data().items() if name not in own}
        states = capture({**data, **parts.learnt(), **parts.trace_states()})
        return {
            "parts": pack({name: state for name, state in states.items() if not holds_shards(state)}),
            "engine": {name: getattr(system.engine, name) for name in _CARRIED_BACK},
            "system": {name: getattr(system, name) for name in ("stop_training", "custom_graphs")},
            "summary": (system.summary.history, system.summary.profile),
            "skipped": system.pipeline.runtime.skipped,
            "inputs": [getattr(handle.model, "fe_input_spec", None) for handle in parts.models.values()],
        }

    def adopt(self, outcome: dict[str, Any]) -> None:
        """Make this process's Estimator look as if it had done the work whose `outcome` another process has sent."""
        system, parts = self.estimator.system, RunParts(self.estimator.system)
        vars(system.engine).update(outcome["engine"])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Resuming a stream")
            restore({**parts.data(), **parts.learnt(), **parts.trace_states()}, unpack(outcome["parts"]))
        vars(system).update(outcome["system"])
        system.summary.history, system.summary.profile = outcome["summary"]
        system.pipeline.runtime.skipped[:] = outcome["skipped"]
        for handle, spec in zip(parts.models.values(), outcome["inputs"], strict=True):
            if getattr(handle.model, "fe_input_spec", None) is None and spec is not None:
                handle.attach(fe_input_spec=spec)
        if system.pass_idx:
            system.network.runtime.select_optimizers(system.pass_idx)
        system.network.runtime.begin_mode("eval")
        self._mark_trained(parts)

    def _mark_trained(self, parts: RunParts) -> None:
        for handle in parts.models.values() if self.modes == FIT else ():
            handle.record.trained_mark = handle.mark()

    def _join(self, group: Group, stack: ExitStack) -> None:
        """Become one of `group`, with the first worker's weights, seed and splits, whatever this process drew."""
        system, network = self.estimator.system, self.estimator.network.runtime
        system.pipeline = self.estimator.pipeline
        if group.size > 1:
            share_seed(system, group)
        self.prepare()
        system.engine.group, parts = group, RunParts(system)
        stack.enter_context(network.as_member(group))
        stack.enter_context(group.holding(list(parts.models.values())))
        if group.size > 1:
            network.framework()  # It builds the ops, which then have their seeds.
            start_alike(system, parts, stack)

    def _place(self, group: Group, stack: ExitStack) -> None:
        """Have the strategy place each model, for as long as the job runs."""
        from fe._engine.strategy import as_strategy

        network, strategy = self.estimator.network.runtime, as_strategy(self.estimator.strategy)
        handles = list(map(handle_of, network.models()))
        placements = [strategy.place(handle.model, group) for handle in handles]
        if shards := any(placement.is_sharded for placement in placements):
            check_apart([handle for handle, place in zip(handles, placements, strict=True) if place.is_sharded])
            stack.push(lambda _, error, __: None if error else self._follow_placement())
        for handle, placement in zip(handles, placements, strict=True):
            stack.callback(setattr, handle.record, "placement", handle.record.placement)
            handle.record.placement = placement
            stack.enter_context(placement.holding())
        if shards:
            self._follow_placement()

    def _follow_placement(self) -> None:
        """Lay out what ops and traces keep for each weight as the weights are now."""
        for part in (*self.estimator.network.runtime.all_ops(), *all_values(self.estimator.traces)):
            if on_placed := part.__fe_spec__().on_placed:
                on_placed()

    def _console(self) -> list[Trace]:
        if self.verbose == 0 or (self.verbose == 1 and self.estimator.system.log_steps is None):
            return []
        if self.verbose == 2:
            return [EpochLines()]
        if in_notebook() or getattr(sys.stdout, "isatty", bool)():
            return [ProgressBar()]
        return [LogLines(self.modes == FIT, self.estimator.eval_log_steps)]
