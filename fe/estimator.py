"""The Estimator: the arguments and entry points of a run."""

import datetime
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from fe._core.errors import CriteriaError, check_choice, check_count, check_number
from fe._core.keys import Keys, parse_keys, to_list
from fe._core.modes import selects
from fe._core.seeds import get_seed, set_seed
from fe._engine.job import FIT, Job
from fe._engine.strategy import as_strategy
from fe._engine.sweep import sweep
from fe._engine.trained import decide, load_trained
from fe._inference.methods import InferenceMethods
from fe._plan.duration import Duration, PassLength
from fe._state.engine import EngineState
from fe._state.progress import Progress
from fe.backend._dispatch import loaded_frameworks
from fe.network import Network
from fe.pipeline import Pipeline
from fe.schedule import Scheduler
from fe.schedule.schedule import OneOrMany, all_values
from fe.summary import LRSweep, Summary, System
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
        epochs: How many times to go over the training data. The run ends at the first of `epochs`, `steps` and
            `max_time` that it reaches, and needs at least one of them.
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
        steps: How many training batches to take.
        eval_every: Evaluate after each so many steps, rather than after each pass over the data, and after the last.
            Traces then see those steps as an epoch. The data goes on across evaluations, so it changes no weight.
        max_time: How long each call of `fit` may train: "2h", "1h30m", a timedelta, or seconds. The run then ends as
            at a last step, and a RestoreWizard lets the next call go on.

    Attributes:
        system: The state of the run.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        epochs: int | None = None,
        train_steps_per_epoch: int | None = None,
        eval_steps_per_epoch: int | None = None,
        traces: OneOrMany[Trace] = None,
        log_steps: int | None = 100,
        eval_log_steps: Sequence[int] = (),
        monitor_names: Keys = None,
        *,
        max_train_steps_per_epoch: int | None = None,
        max_eval_steps_per_epoch: int | None = None,
        steps_per_execution: int = 1,
        keep_freed_memory: bool = True,
        strategy: Any = None,
        steps: int | None = None,
        eval_every: int | None = None,
        max_time: str | float | datetime.timedelta | None = None,
    ) -> None:
        for name, value, kind in (("pipeline", pipeline, Pipeline), ("network", network, Network)):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be an fe.{kind.__name__}, but got a {type(value).__name__}.")
        self.pipeline, self.network, self.traces = pipeline, network, to_list(traces)
        self.monitor_names = set(parse_keys(monitor_names, "monitor_names"))
        self.eval_log_steps = [check_count("eval_log_steps", step) for step in to_list(eval_log_steps)]
        self.steps_per_execution = check_count("steps_per_execution", steps_per_execution)
        self.keep_freed_memory = check_choice("keep_freed_memory", keep_freed_memory, (True, False))
        self.strategy = strategy
        as_strategy(strategy)
        training = PassLength.of("train", train_steps_per_epoch, max_train_steps_per_epoch)
        evaluation = PassLength.of("eval", eval_steps_per_epoch, max_eval_steps_per_epoch)
        duration = Duration.of(epochs, steps, max_time, eval_every, training, evaluation)
        log_steps = None if log_steps is None else check_count("log_steps", log_steps, minimum=0)
        self.system = System(network, pipeline, duration, log_steps)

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
            eager: Run without `tf.function` and without compiling, for debugging.
            initial_epoch: How many epochs are already done. Epochs and steps are counted on from there.
            verbose: 0 is silent. 1 shows a progress bar in a terminal or notebook, and log lines in a pipe.
                2 prints one line per epoch.
            profile: At the end, print the time spent waiting for data, in each op and in each trace, with the
                bottleneck and its remedy. The seconds are also in the Summary's `profile`.
        """
        system, duration = self._idle_system(), self.system.engine.duration
        name, done = _experiment_name(summary), check_count("initial_epoch", initial_epoch, minimum=0)
        if duration.passes is not None and done > duration.passes:
            raise ValueError(
                f"initial_epoch is {done}, but epochs is {duration.passes}. `epochs` counts those already done too, "
                "so raise it."
            )
        deadline = duration.seconds and time.time() + duration.seconds
        job = Job(self, FIT, done + 1, eager, verbose, warmup, profile, recorded=True, deadline=deadline)
        # A stream of unknown length counts for no steps.
        step = sum(self.pipeline.runtime.expected_steps(number + 1, duration.train) or 0 for number in range(done))
        progress = Progress(step, -(-step // duration.eval_every) if duration.eval_every else done, done)
        system.engine = EngineState(duration, progress, seed=get_seed(), has_weights=system.engine.has_weights)
        system.summary, system.custom_graphs = Summary(name), {}
        return self._launch(job)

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
        traces = [trace for trace in all_values(self.traces) if isinstance(trace, Trace)]
        judges = [judge for trace in traces if (judge := trace.__fe_spec__().failures)]
        if strict and not judges:
            raise ValueError("strict=True raises when a case of a TestReport fails, but traces holds no TestReport.")
        history = self._run_once("test", summary, eager, verbose)
        if strict and (failures := [line for judge in judges for line in judge()]):
            raise CriteriaError("\n  ".join([f"{len(failures)} test case(s) failed:", *failures]))
        return history

    def check(self) -> None:
        """Look for mistakes in every distinct epoch, mode and data set, without training or changing anything.

        It follows the keys from the data to the last trace, and takes one batch through the Pipeline and the Network.
        """
        system, job = self._idle_system(), Job(self, eager=True)
        system.engine.resumed = False
        job.check(job.plan())

    def find_lr(self, model: Any = None, *, start: float = 1e-7, end: float = 10.0, steps: int = 100) -> LRSweep:
        """Train on the first epoch's batches while the rate rises, until the loss explodes, and put everything back.

        It runs in this process, and of the traces heeds only Freeze. The result has a `suggestion`, and a `plot`.

        Args:
            model: The model whose rate rises, if several are trained. The others train at their own.
            start: The first rate. Parameter groups keep their ratios.
            end: The last rate.
            steps: The most steps, between which the rate grows by a constant factor.
        """
        self._idle_system()
        check_number("end", end, above=check_number("start", start, above=0))
        rates = np.geomspace(start, end, check_count("steps", steps, minimum=2))
        self.network.runtime.input_ranges = self.pipeline.runtime.ranges
        return sweep(self.pipeline.runtime, self.network.runtime, self.traces, model, rates)

    def get_scheduled_items(self, mode: str) -> list[Any]:
        """The data, ops, optimizers and traces that bear on `mode`, schedulers included."""
        traces = [item for item in self.traces if isinstance(item, Scheduler) or selects(item.mode, mode)]
        return [*self.pipeline.get_scheduled_items(mode), *self.network.get_scheduled_items(mode), *traces]

    def _idle_system(self) -> System:
        if self.system.engine.running:
            raise RuntimeError(
                "This Estimator is in the middle of a run, whose place and traces another would overwrite. In a trace, "
                "call predict or network.transform, or make a second Estimator with its own Pipeline and traces."
            )
        return self.system

    def _launch(self, job: Job) -> Summary:
        system, plan = self.system, job.plan()
        for number in plan.passes:
            plan.ds_ids(job.modes[0], number)  # It raises if there is no data.
        system.engine.progress.mode, system.engine.verbose, system.stop_training = job.modes[0], job.verbose, False
        as_strategy(self.strategy).launch(job)
        return system.summary

    def _run_once(self, mode: str, summary: str | None, eager: bool, verbose: int) -> Summary:
        system, name = self._idle_system(), _experiment_name(summary)
        engine = system.engine
        engine.verbose = verbose
        last = self._trained_pass("evaluate" if mode == "eval" else mode)
        system.summary.name = name or system.summary.name
        engine.resumed = engine.replayed = engine.timed_out = False
        return self._launch(Job(self, (mode,), last, eager, verbose))

    def _trained_pass(self, action: str) -> int:
        system, engine = self.system, self.system.engine
        if not (engine.has_weights or engine.running):
            load_trained(system, Job(self).plan, action)
        last = system.pass_idx or max(Job(self).plan().passes.stop - 1, 1)
        system.pipeline, system.network = self.pipeline, self.network
        engine.decisions = {} if action == "evaluate" else decide(system, self.traces, last, action)
        return last


def _experiment_name(summary: Any) -> str | None:
    if not isinstance(summary, str | None):
        raise TypeError(
            f"The first argument, summary, is the experiment's name, but got a {type(summary).__name__}. "
            "The data goes to the Pipeline, and the number of epochs to the Estimator."
        )
    return summary
