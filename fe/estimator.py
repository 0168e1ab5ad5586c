"""The Estimator: one loop that drives a Pipeline, a Network and traces."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from fe._collective import ALONE, Group
from fe._core.errors import CriteriaError, DataError, check_choice, check_count
from fe._core.keys import Keys, parse_keys, to_list
from fe._core.memory import keeping_freed_memory
from fe._core.modes import Phase, selects
from fe._core.nest import get_batch_size
from fe._core.seeds import set_seed
from fe._engine.calls import steps_of
from fe._engine.dispatch import Events, SharedEvents
from fe._engine.joining import check_strategy, member_of, replicas_of
from fe._engine.logs.recorder import RunRecorder
from fe._engine.order import batch_traces
from fe._engine.profile import Profile, Waits
from fe._engine.run import Run
from fe._engine.traces import Roster, console
from fe._engine.warmup import check_monitored, check_phase_keys, check_run, warn_of_idle_parts
from fe._inference.methods import InferenceMethods
from fe.backend._dispatch import handle_of, loaded_frameworks
from fe.network import Network
from fe.pipeline import Pipeline
from fe.schedule import Scheduler
from fe.schedule.schedule import all_values
from fe.summary import Summary, System
from fe.summary._history import record_history
from fe.trace import Trace

__all__ = ["Estimator", "enable_deterministic", "record_history"]


def enable_deterministic(seed: int) -> None:
    """Make runs repeatable: seed the Pipeline, `random`, NumPy and the frameworks. Call it before building anything.

    No framework is imported for this. One that is imported later is seeded when `fe.build` or a Network first meets it.
    On a GPU, it also asks for deterministic kernels, which can be slower.
    """
    set_seed(check_count("seed", seed, minimum=0))
    for framework in loaded_frameworks():
        framework.follow_seed(again=True)


class Estimator(InferenceMethods):
    """Trains, evaluates and tests.

    Args:
        pipeline: The data.
        network: What happens in a step.
        epochs: How many epochs to train.
        train_steps_per_epoch: The exact number of batches per epoch and data set. Short data is cycled.
        eval_steps_per_epoch: Likewise for evaluation.
        traces: Traces, or schedulers of them.
        log_steps: Log the first training step and every one that is a multiple of this. With 0 only epochs are
            logged. None also prints nothing.
        eval_log_steps: The eval batches after which a pipe gets a progress line. By default the first, and each third.
        monitor_names: Keys to log besides the losses.
        max_train_steps_per_epoch: The most batches per epoch and data set. It never lengthens an epoch.
        max_eval_steps_per_epoch: Likewise for evaluation.
        steps_per_execution: Take up to this many steps in one call, and only then run their `on_batch_end` hooks.
        keep_freed_memory: On Linux, keep up to 1 GiB of freed memory for the next step while the run lasts.
        strategy: Where to run: `fe.distribute.Ray(...)`, `fe.distribute.Torchrun()` or a `tf.distribute` strategy.

    Attributes:
        system: The state of the run.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        epochs: int,
        train_steps_per_epoch: int | None = None,
        eval_steps_per_epoch: int | None = None,
        traces: Trace | Scheduler[Any] | Iterable[Any] | None = None,
        log_steps: int | None = 100,
        eval_log_steps: Sequence[int] = (),
        monitor_names: Keys = None,
        *,
        max_train_steps_per_epoch: int | None = None,
        max_eval_steps_per_epoch: int | None = None,
        steps_per_execution: int = 1,
        keep_freed_memory: bool = True,
        strategy: Any = None,
    ) -> None:
        for name, value, kind in (("pipeline", pipeline, Pipeline), ("network", network, Network)):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be an fe.{kind.__name__}, but got a {type(value).__name__}.")
        self.pipeline, self.network, self.traces = pipeline, network, to_list(traces)
        self.monitor_names = set(parse_keys(monitor_names, "monitor_names"))
        self._eval_log_steps = [check_count("eval_log_steps", step) for step in to_list(eval_log_steps)]
        self.steps_per_execution = check_count("steps_per_execution", steps_per_execution)
        self.strategy = check_strategy(strategy)
        self._keeps_memory = check_choice("keep_freed_memory", keep_freed_memory, (True, False))
        log_steps = None if log_steps is None else check_count("log_steps", log_steps, minimum=0)
        self._running = False
        self.system = System(network, pipeline, check_count("epochs", epochs, minimum=0), log_steps)
        self.system._lengths = {
            "train": _epoch_length("train", train_steps_per_epoch, max_train_steps_per_epoch),
            "eval": _epoch_length("eval", eval_steps_per_epoch, max_eval_steps_per_epoch),
            "test": (None, None),
        }

    def fit(
        self,
        summary: str | None = None,
        warmup: bool = True,
        eager: bool = False,
        *,
        initial_epoch: int = 0,
        verbose: int = 1,
        profile: bool = False,
    ) -> Summary:
        """Train, evaluating after each epoch, and return the history.

        Args:
            summary: The experiment's name.
            warmup: Call `check` first.
            eager: On TensorFlow, run without `tf.function`, for debugging.
            initial_epoch: How many epochs are already done. Epochs and steps are counted on from there.
            verbose: 0 is silent. 1 shows a progress bar in a terminal or notebook, and log lines in a pipe.
                2 prints one line per epoch.
            profile: At the end, print the time spent waiting for data, in each op and in each trace, with the
                bottleneck and its remedy. The seconds are also in the Summary's `profile`.
        """
        system = self._idle_system()
        if check_count("initial_epoch", initial_epoch, minimum=0) > system.total_epochs:
            raise ValueError(
                f"initial_epoch is {initial_epoch}, but epochs is {system.total_epochs}. `epochs` counts those "
                "already done too, so raise it."
            )
        epochs = range(initial_epoch + 1, system.total_epochs + 1)
        self._need_data(("train", "eval"), epochs)
        system._reset(_experiment_name(summary))
        system.epoch_idx, system.global_step = initial_epoch, self._steps_in(range(1, initial_epoch + 1))
        return self._launch(Run(("train", "eval"), epochs, eager, verbose, warmup, profile, recorded=True))

    def evaluate(self, summary: str | None = None, eager: bool = False, *, verbose: int = 1) -> Summary:
        """Go over the eval data once, and return the history with the results under "eval".

        Traces that steer or save the training, such as BestModelSaver, are left out. Arguments are as for `fit`.
        """
        return self._run_once("eval", summary, eager, verbose)

    def test(
        self, summary: str | None = None, eager: bool = False, *, verbose: int = 1, strict: bool = False
    ) -> Summary:
        """Go over the test data once, and return the history with the results under "test".

        Schedulers take the epoch at which `fit` ended, or without a `fit` the last. With `strict`, a failed case of a
        TestReport raises a CriteriaError, once the report is written. The other arguments are as for `fit`.
        """
        judges = [trace for trace in all_values(self.traces) if type(trace)._failures is not Trace._failures]
        if strict and not judges:
            raise ValueError("strict=True raises when a case of a TestReport fails, but traces holds no TestReport.")
        history = self._run_once("test", summary, eager, verbose)
        if strict and (failures := [line for trace in judges for line in trace._failures()]):
            raise CriteriaError("\n  ".join([f"{len(failures)} test case(s) failed:", *failures]))
        return history

    def check(self) -> None:
        """Look for mistakes in every distinct epoch, mode and data set, without training or changing anything.

        It follows the keys from the data to the last trace, and takes one batch through the Pipeline and the Network.
        """
        self._idle_system()._bookmark = None
        self._check(self._roster(("train", "eval")), range(1, self.system.total_epochs + 1), eager=True)

    def get_scheduled_items(self, mode: str) -> list[Any]:
        """The data, ops, optimizers and traces that bear on `mode`, schedulers included."""
        traces = [item for item in self.traces if isinstance(item, Scheduler) or selects(item.mode, mode)]
        return [*self.pipeline.get_scheduled_items(mode), *self.network.get_scheduled_items(mode), *traces]

    # The loop

    def _run(self, run: Run, group: Group = ALONE) -> Summary:
        """Do this worker's part of `run`."""
        system = self.system
        with ExitStack() as stack:
            roster = self._begin(run, group, stack)
            clock = Profile(system) if run.profile else Waits(system)
            event = (SharedEvents if group.size > 1 else Events)(system, roster, clock)
            self.network._begin_mode("eval")
            stack.callback(self.network._begin_mode, "eval")
            event(roster.all, "on_begin")()
            for epoch in run.epochs:
                for mode in run.modes:
                    if not (system.stop_training or system._is_done(epoch, mode)):
                        self._run_epoch(epoch, mode, run, event, clock)
            system.mode, system.ds_id = run.modes[0], ""
            self.network._begin_mode("eval")
            event(roster.all, "on_end")()
            clock.finish()
        return system.summary

    def _run_epoch(self, epoch: int, mode: str, run: Run, event: Events, clock: Waits) -> None:
        system, ds_ids = self.system, self.pipeline.get_ds_ids(epoch, mode)
        if not ds_ids:
            return
        traces = system._roster.of_epoch(epoch, mode)
        system.epoch_idx, system.mode, system.ds_id = epoch, mode, ""
        self.network._select_optimizers(epoch)
        if not system._resumes_inside(epoch, mode):
            event(traces, "on_epoch_begin")()
        for phase in (Phase(mode, epoch, ds_id) for ds_id in ds_ids):
            if not system.stop_training and system._is_left(phase):
                self._run_batches(phase, batch_traces(traces, phase), run, event, clock)
        self.network._faults.settle()
        self.network._begin_mode("eval")
        if not system.stop_training:
            system.ds_id = ""
            event(traces, "on_epoch_end")()

    def _run_batches(self, phase: Phase, traces: Sequence[Trace], run: Run, event: Events, clock: Waits) -> None:
        system = self.system
        plan, _ = check_phase_keys(system, system._roster, phase)
        step_for = clock.timed_steps(self.network._stepper(plan, phase, run.eager), plan, phase, run.eager)
        steps = steps_of(system, plan, step_for, traces, self.steps_per_execution)
        before, after = event(steps.announced, "on_batch_begin"), event(traces, "on_batch_end")
        loader = self.pipeline._loader(phase, plan.batch_keys(), *system._lengths[phase.mode], group=system._group)
        with loader, system._reading(phase, loader), clock.timing(loader, phase) as batches:
            for batch in steps.batches(batches):
                system._count_batch(get_batch_size(batch))
                before(batch)
                system._outputs = steps.take(batch)
                after(system._outputs)
                if system.stop_training and not system._ahead:
                    break

    # Before the loop

    def _idle_system(self) -> System:
        if self._running:
            raise RuntimeError(
                "This Estimator is in the middle of a run, whose place and traces another would overwrite. In a trace, "
                "call predict or network.transform, or make a second Estimator with its own Pipeline and traces."
            )
        return self.system

    def _launch(self, run: Run) -> Summary:
        """Have `run` done, here or by the strategy's workers, each of which calls `_run`."""
        self.system.pipeline, self.system.network = self.pipeline, self.network
        if hasattr(self.strategy, "_launch"):
            return self.strategy._launch(self, run)
        return self._run(run, ALONE if self.strategy is None else replicas_of(self.strategy, self.system))

    def _begin(self, run: Run, group: Group, stack: ExitStack) -> Roster:
        """Join the group, find the checkpoint and warm up. `stack` closes what this opens."""
        system = self.system
        system.mode, system.stop_training, system._verbose = run.modes[0], False, run.verbose
        self._running = True
        stack.callback(setattr, self, "_running", False)
        stack.enter_context(self.network._using_models())
        if self._keeps_memory:
            stack.enter_context(keeping_freed_memory())
        if group is not ALONE:
            self._make_weights(run)
        stack.enter_context(member_of(group, system))
        own = console(run.verbose, "train" in run.modes, system, self._eval_log_steps)
        recorder = [RunRecorder()] if run.recorded and not group.rank else []
        roster = stack.enter_context(self._roster(run.modes, [*run.traces, *own, *recorder]))
        for trace in roster.present:
            trace._resume()
        if run.warmup:
            self._check(roster, run.epochs, run.eager)
        elif system._bookmark:
            self._make_weights(run, roster)
        return roster

    def _make_weights(self, run: Run, roster: Roster | None = None) -> None:
        """Some models create their weights in their first call, which is too late to load or share them."""
        if not all(handle_of(model).built for model in self.network._models()):
            check_run(self.system, roster or self._roster(run.modes), run.epochs, eager=True)

    def _run_once(self, mode: str, summary: str | None, eager: bool, verbose: int) -> Summary:
        system = self._idle_system()
        epoch = system.epoch_idx or max(system.total_epochs, 1)
        self._need_data((mode,), [epoch])
        system.summary.name = _experiment_name(summary) or system.summary.name
        system._bookmark = None
        return self._launch(Run((mode,), range(epoch, epoch + 1), eager, verbose))

    def _roster(self, modes: Sequence[str], extra: Sequence[Trace] = ()) -> Roster:
        self.system.pipeline, self.system.network = self.pipeline, self.network
        return Roster([*self.traces, *extra], self.system, modes, self.monitor_names)

    def _check(self, roster: Roster, epochs: range, eager: bool) -> None:
        known = check_run(self.system, roster, epochs, eager)
        known |= check_run(self.system, self._roster(("test",)), epochs[-1:], eager=True)
        roster.bind()
        check_monitored(self.monitor_names, known)
        warn_of_idle_parts(self.system, roster)

    def _need_data(self, modes: Sequence[str], epochs: Iterable[int]) -> None:
        for epoch in epochs:
            if not any(self.pipeline.get_ds_ids(epoch, mode) for mode in modes):
                raise DataError(
                    f"The Pipeline has no {' or '.join(modes)} data in epoch {epoch}. Give it {modes[0]}_data; "
                    "if that is a scheduler, it needs a value for this epoch."
                )

    def _steps_in(self, epochs: range) -> int:
        """How many training steps `epochs` take. A stream of unknown length counts for none."""
        phases = (
            Phase("train", epoch, ds_id) for epoch in epochs for ds_id in self.pipeline.get_ds_ids(epoch, "train")
        )
        return sum(self.pipeline._loader(phase, None, *self.system._lengths["train"]).steps or 0 for phase in phases)


def _experiment_name(summary: Any) -> str | None:
    if not isinstance(summary, str | None):
        raise TypeError(
            f"The first argument, summary, is the experiment's name, but got a {type(summary).__name__}. "
            "The data goes to the Pipeline, and the number of epochs to the Estimator."
        )
    return summary


def _epoch_length(mode: str, steps: int | None, max_steps: int | None) -> tuple[int | None, int | None]:
    name = f"{mode}_steps_per_epoch"
    return (
        None if steps is None else check_count(name, steps),
        None if max_steps is None else check_count(f"max_{name}", max_steps),
    )
