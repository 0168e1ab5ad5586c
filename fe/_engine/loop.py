"""The loop. It serves both frameworks, every mode, and one worker or many."""

import itertools
import time
from collections.abc import Sequence

from fe._collective import samples_in
from fe._core.modes import Phase
from fe._engine.calls import CallPlanner
from fe._engine.checkpoints import Checkpoints
from fe._engine.dispatch import Dispatcher
from fe._engine.generators import Generators
from fe._engine.profile import LoadTimer
from fe._engine.warmup import has_more_batches
from fe._engine.workers.whole import whole_models
from fe._plan.run import PhasePlan, Span, Stage
from fe._state.engine import LatestStep
from fe._state.progress import Cursor
from fe.summary import System
from fe.trace import Trace


class Loop:
    """Goes through the spans of the system's plan, and is alone in moving its progress.

    Args:
        eager: On TensorFlow, run without `tf.function`.
        steps_per_call: The Estimator's `steps_per_execution`.
        deadline: The `time.time()` at which training ends, if any.
    """

    def __init__(
        self,
        system: System,
        dispatcher: Dispatcher,
        checkpoints: Checkpoints,
        generators: Generators,
        clock: LoadTimer,
        eager: bool,
        steps_per_call: int,
        deadline: float | None,
    ) -> None:
        self._system, self._engine = system, system.engine
        self._plan, self._progress = system.engine.plan, system.engine.progress
        self._event, self._checkpoints, self._generators, self._clock = dispatcher.event, checkpoints, generators, clock
        self._begin_phase, self._settle = dispatcher.begin, dispatcher.settle
        self._eager, self._calls, self._deadline = eager, CallPlanner(system, steps_per_call), deadline

    def run(self) -> None:
        """Do what is left of the run."""
        plan, progress = self._plan, self._progress
        plan.network.begin_mode("eval")
        self._event(plan.traces.all, "on_begin")()
        self._checkpoints.after_begin()
        with whole_models(self._system):
            if plan.fits and not self._engine.group.rank:
                plan.traces.start()
        first_step = progress.step
        for span in plan.spans(progress):
            if self._system.stop_training or (span.mode == "train" and progress.step > first_step and self._is_late()):
                break
            self._run_span(span)
        progress.mode, progress.ds_id = plan.modes[0], ""
        self._event(plan.traces.all, "on_end")()
        self._checkpoints.after_end()

    def _run_span(self, span: Span) -> None:
        system, plan, progress, trains = self._system, self._plan, self._progress, span.mode == "train"
        progress.epoch, progress.stage = span.epoch, Stage.TRAINING if trains else Stage.EVALUATING
        if not span.begun:
            progress.steps_before = progress.step if trains else progress.steps_before
            if not (trains and "train" in progress.cursors):
                self._begin_pass(span.mode)
        if not plan.ds_ids(span.mode, progress.data_pass):
            progress.stage = Stage.TRAINED if trains else Stage.EVALUATED
            return
        progress.mode, progress.ds_id = span.mode, ""
        traces = plan.traces_of(span.mode, progress.data_pass)
        plan.network.select_optimizers(progress.data_pass)
        if not span.begun:
            if plan.fits and plan.duration.by_steps and not trains:  # What it draws must not change the training.
                self._generators.set_aside()
            self._event(traces, "on_epoch_begin")()
            self._checkpoints.after_epoch_begin()
        if trains:
            self._train(traces)
        while span.mode in progress.cursors and not (trains or system.stop_training):
            self._read(span.mode)
        plan.network.faults.settle()
        if trains and not system.stop_training and (self._engine.timed_out or not plan.trains_on(progress)):
            self._end_training()
        plan.network.begin_mode("eval")
        if system.stop_training:
            return
        progress.ds_id = ""
        self._event(traces, "on_epoch_end")()
        self._generators.take_up()
        evaluates = trains and plan.ds_ids("eval", progress.data_pass)
        progress.stage = Stage.TRAINED if evaluates else Stage.EVALUATED
        self._checkpoints.after_epoch_end()

    def _train(self, traces: Sequence[Trace]) -> None:
        """Take the train steps of an epoch: the rest of the pass, or with `eval_every` as many passes as it takes."""
        plan, progress = self._plan, self._progress
        while plan.trains_on(progress) and not self._epoch_is_full():
            if self._system.stop_training or self._engine.timed_out:
                return
            if "train" not in progress.cursors:
                self._begin_pass("train")
                plan.network.select_optimizers(progress.data_pass)
                for on_pass in filter(
                    None, (trace.__fe_spec__().on_pass for trace in traces if trace in plan.traces.here)
                ):
                    on_pass()
            try:
                self._read("train")
            finally:
                for trace in traces if not self._engine.group.rank else ():
                    if on_trained := trace.__fe_spec__().on_trained:
                        on_trained()
        # Only a look ahead can tell that the step which ends this epoch was the last of the run.
        in_last_pass = plan.duration.eval_every and progress.data_pass == plan.duration.passes
        cursor = progress.cursors.get("train")
        if in_last_pass and cursor and not has_more_batches(self._system, self._phase("train"), cursor):
            self._next_data_set("train")

    def _epoch_is_full(self) -> bool:
        """Whether a longer run would end its epoch here too."""
        progress, every = self._progress, self._plan.duration.eval_every
        if every:
            return progress.step > progress.steps_before and progress.step % every == 0
        return "train" not in progress.cursors

    def _begin_pass(self, mode: str) -> None:
        progress = self._progress
        progress.data_pass = progress.data_pass + (mode == "train") if self._plan.fits else self._plan.first_pass
        for ds_id in self._plan.ds_ids(mode, progress.data_pass)[:1]:
            progress.cursors[mode] = Cursor(ds_id)

    def _phase(self, mode: str) -> PhasePlan:
        return self._plan.phase(Phase(mode, self._progress.data_pass, self._progress.cursors[mode].ds_id))

    def _next_data_set(self, mode: str) -> None:
        ds_ids, cursors = self._plan.ds_ids(mode, self._progress.data_pass), self._progress.cursors
        for ds_id in ds_ids[ds_ids.index(cursors.pop(mode).ds_id) + 1 :][:1]:
            cursors[mode] = Cursor(ds_id)
        if mode == "train" and mode not in cursors:  # An UpdateOp that a scheduler retires applies what it holds.
            network, number = self._plan.network, self._progress.data_pass
            network.flush(op for op in network.pending_updates() if not self._plan.runs_again(op, number))

    def _read(self, mode: str) -> None:
        """Take a step for each batch of the data set at the cursor, to its end or to that of the epoch."""
        system, engine, progress, duration = self._system, self._engine, self._progress, self._plan.duration
        plan, cursor, trains = self._phase(mode), progress.cursors[mode], mode == "train"
        self._begin_phase(plan, cursor)
        step_for = self._plan.network.stepper(plan.step, plan.phase, self._eager)
        calls = self._calls.of(plan, self._clock.timed_steps(step_for, plan, self._eager))
        before, after = self._event(calls.announced, "on_batch_begin"), self._event(plan.traces, "on_batch_end")
        loader = self._plan.pipeline.loader(
            plan.phase, plan.step.batch_keys(), *duration.length(mode), group=engine.group
        )
        if cursor.loader:
            loader.load_state_dict(cursor.loader)

        def move_cursor() -> None:
            self._settle()
            progress.cursors[mode] = Cursor(cursor.ds_id, progress.batch, loader.state_dict())

        progress.ds_id, progress.batch = cursor.ds_id, cursor.batch
        latest = engine.latest = LatestStep(total=loader.steps)
        room = duration.steps_left(progress.step) if trains else None
        with loader, self._clock.timing(itertools.islice(loader, room), plan.phase) as batches:
            for batch, steps in calls.batches(batches):
                progress.batch += steps
                progress.step += steps * trains
                latest.samples = samples_in(batch)
                latest.tallies = {}
                before(batch)
                (latest.values, _, latest.tallies), latest.ahead = calls.take(batch)
                after(latest.values)
                if not latest.ahead:
                    self._checkpoints.after_step(move_cursor)
                    if system.stop_training or (trains and self._is_late()):
                        break
            engine.latest = LatestStep()
            if loader.ended:
                self._next_data_set(mode)
            else:
                move_cursor()
                loader.suspend()

    def _is_late(self) -> bool:
        engine = self._engine
        if self._deadline is not None and not engine.timed_out:
            engine.timed_out = bool(engine.group.most([time.time() >= self._deadline])[0])
        return engine.timed_out

    def _end_training(self) -> None:
        """Apply what `merge_grad` has left over. A run that is later extended goes on from before this point."""
        pending = self._plan.network.pending_updates()
        if pending or not self._epoch_is_full():
            self._settle()
            self._checkpoints.before_ending()
            self._progress.ending = True
        self._plan.network.flush(pending)
