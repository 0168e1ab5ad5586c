"""What ops and traces declare of themselves. The engine reads these, and never asks which class a part is.

Each part returns its declaration from `__fe_spec__`, so that no name of a user's subclass can collide with fe's.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import numpy as np

    from fe._collective import Group
    from fe._core.files import Location
    from fe._core.modes import Phase
    from fe._core.previous import Previous
    from fe._plan.sequence import Instruction
    from fe._state.identity import Identity
    from fe.backend._framework import Tensor, Values
    from fe.backend._handle import ModelHandle
    from fe.op.numpyop._fit import Fit
    from fe.op.numpyop.univariate import Threshold
    from fe.op.op import Op
    from fe.op.tensorop._scope import Scope
    from fe.schedule import Scheduler
    from fe.summary import System


SUM = "sum"
"""In place of a count: the loss is a sum, so that of several batches is the sum of theirs."""

SAMPLES = "samples"
"""As the `count` of an UpdateOp: the loss is a mean over the batch's samples, whatever it is made of."""


Draws = Literal["never", "always", "from_ranges"]


class ControlFlow(NamedTuple):
    """How a control op runs the ops that it holds."""

    reads_before: Sequence[str] = ()
    """The keys of a predicate that is asked before the body."""
    reads_after: Sequence[str] = ()
    """The keys of a predicate that is asked after it."""
    loops: bool = False
    """The body may run more than once."""
    may_skip: bool = False
    """The body may not run at all."""
    picks_one: bool = False
    """The inner ops are alternatives."""
    asks: bool = False
    """A predicate decides how often the body runs."""
    capped: bool = False
    """That predicate has a `max_iter`."""


class Update(NamedTuple):
    """What the engine must know of an op that steps an optimizer.

    Attributes:
        loss: The key that it minimizes.
        counted_by: What it is told that this loss is a mean over, if anything.
        merges: It sums the gradients of several batches.
        raises: A batch that is not finite ends the run, rather than being skipped.
        faults: Gives the number of such batches, as a tensor, inside a step.
        error: Gives the error for one, from where in the run it came.
        flush: Applies the batches that are summed but not yet applied, together with a group.
        pending: Gives the number of those.
    """

    loss: str
    counted_by: str | None
    merges: bool
    raises: bool
    faults: "Callable[[], Tensor]"
    error: Callable[[str], Exception]
    flush: "Callable[[Group], None]"
    pending: Callable[[], int]


@dataclass(frozen=True)
class OpSpec:
    """The declaration of an op.

    Attributes:
        removes: The keys that are gone after it.
        body: The ops, or schedulers of ops, that a control op holds.
        flow: How it runs them.
        update: Its part in changing weights.
        is_loss: Its outputs are losses.
        calls_user_code: It is fe's own, but runs a user's function.
        differentiates_twice: It keeps the graph of a gradient.
        draws: Whether its result depends on a random draw. "from_ranges" is so unless each of its ranges holds one
            value, as in `LongestMaxSize(256)`.
        chances: The chance of each op in `body`, if it picks one.
        has_generator: Its `state_dict` is the place of a generator of its own.
        batches: It turns samples into a batch.
        filters: It may remove samples or batches.
        inline: The ops of its body are numbered, and so seeded, as if they stood in its place.
        takes_lists: It takes a whole column at once even where that does not stack, as text does not.
        fit: How it is fitted on the training data.
        prepare: Runs before the first step of each phase, outside any compiled step.
        on_placed: Runs on every worker when models have been sharded, or made whole again.
        begin_scope: Runs before the forward pass of the gradient scope in which it changes weights.
        control: Runs a control op's bodies inside a step.
    """

    removes: Sequence[str] = ()
    body: "Sequence[Op | Scheduler[Op]]" = ()
    flow: ControlFlow = ControlFlow()
    update: Update | None = None
    is_loss: bool = False
    calls_user_code: bool = False
    differentiates_twice: bool = False
    draws: Draws = "never"
    chances: Sequence[float] = ()
    has_generator: bool = False
    batches: bool = False
    filters: bool = False
    inline: bool = False
    takes_lists: bool = False
    fit: "Fit | None" = None
    prepare: Callable[[], None] | None = None
    on_placed: Callable[[], None] | None = None
    begin_scope: "Callable[[Scope], None] | None" = None
    control: "Callable[[Instruction, Values, Scope], None] | None" = None


class Every(NamedTuple):
    """A frequency, in train steps, in epochs, or in both. 0 is never."""

    steps: int = 0
    epochs: int = 0

    @classmethod
    def parse(cls, value: int | str | None, argument: str) -> "Every":
        text = {"step": "1s", "batch": "1s", "epoch": "1e"}.get(str(value), "0" if value is None else str(value))
        if not (match := re.fullmatch(r"(\d+)([se]?)", text)):
            raise ValueError(
                f"{argument} takes a number of steps such as 100 or '100s', a number of epochs such as '2e', "
                f"'step', 'epoch' or None, but got {value!r}."
            )
        return cls(epochs=int(match[1])) if match[2] == "e" else cls(steps=int(match[1]))

    def at_step(self, system: "System") -> bool:
        return self.steps > 0 and system.global_step % self.steps == 0 and system.mode == "train"

    def at_epoch(self, system: "System") -> bool:
        return self.epochs > 0 and system.epoch_idx % self.epochs == 0

    def steps_left(self, done: int) -> int | None:
        """How many more train steps it takes, after `done` of them, until this is next due."""
        return self.steps - done % self.steps if self.steps else None


class Priority(IntEnum):
    """Traces run by priority, and within one in the order of their keys."""

    MEASURE = 0
    """fe's own losses and timings."""
    USER = 1
    READ_ALL = 2
    """Traces whose inputs hold "*"."""
    REPORT = 3
    """The history and the console."""
    TRACK = 4
    """Trackers, which pass on the history and the reports."""


@dataclass(frozen=True)
class KnownWeights:
    """Weights that a trace has seen in a model.

    Attributes:
        averaged: They are a moving average.
        best_by: The result by which they were saved as the best. None means those that the training ended with.
    """

    sha256: str | None
    epoch: int
    averaged: bool
    best_by: str | None


class StepRates(NamedTuple):
    """A model's learning rates during a call of several steps.

    Attributes:
        handle: The model.
        setter: Sets the rate at the start of a step, from that step's entry of `values`, which may be a tensor by
            then. A step that is traced with one setter serves for any equal one.
        values: The rate of each step, or what `setter` needs to find it.
        functions: The user's code that gave the rates. A trace must not change what it reads during the call.
        ahead: Whether `setter` only sets the rate that it is given, so that it need not wait for the earlier steps.
    """

    handle: "ModelHandle"
    setter: "Callable[[Tensor], None]"
    values: Sequence[float]
    functions: Sequence[Any] = ()
    ahead: bool = True


class Steps(NamedTuple):
    """The next steps of which traces have not been told. None of them is logged, or the last of its call.

    Attributes:
        length: How many they are.
        samples: The size of each batch.
        values: The keys that traces read, with a row for each step. Each is fetched from the device if it is read.
        tallies: Likewise, the totals and counts of those that have a count.
        in_place: The same `values` where they lie, as tensors or arrays.
    """

    length: int
    samples: int
    values: "Mapping[str, np.ndarray]"
    tallies: "Mapping[str, Mapping[str, np.ndarray]]"
    in_place: Mapping[str, Any]


def nothing_due(steps: Steps) -> Callable[[], None]:
    """The `at_once` of a trace that has no work at steps which are not logged."""
    return lambda: None


class InStep(NamedTuple):
    """How a trace does its work during a call of several steps, between which no hook can run.

    Attributes:
        rates: In place of `on_batch_begin`: given the steps' numbers, the rates to set in them, if any.
        after: Asked before each call, for what to do at the end of each of its steps.
        at_once: In place of `on_batch_end` for several steps: gives what takes note of them, and changes nothing
            itself. None asks to be told of each.
        obstacle: Asked before each phase, for why `rates` cannot stand in for `on_batch_begin`. Empty if it can.
    """

    rates: Callable[[range], StepRates | None] | None = None
    after: Callable[[], Callable[[], None] | None] | None = None
    at_once: Callable[[Steps], Callable[[], None] | None] | None = None
    obstacle: Callable[[], str] = str


class Decision(NamedTuple):
    """How tests, predictions and exports turn one key's scores into classes: the op, and a sentence for reports."""

    op: "Threshold"
    text: str


@dataclass(frozen=True)
class CheckpointPolicy:
    """Where and when the engine saves a run. `RestoreWizard` explains the fields.

    Attributes:
        quiet: Nobody asked for these checkpoints, so they are mentioned only when one is used.
    """

    directory: "Location"
    every: Every
    every_minutes: float | None = None
    keep: int = 2
    accept_changes: bool = False
    quiet: bool = False


@dataclass(frozen=True)
class TraceSpec:
    """The declaration of a trace.

    Attributes:
        priority: When it runs within an event.
        placement: With several workers, it runs on the "first", on "every" one with the same data, or is "merged":
            each worker tallies its own shard of a batch, and `merge_state_dict` adds the tallies up.
        fit_only: `evaluate` and `test` leave it out, as it steers or saves the training.
        monitors: The inputs that it reads at an epoch's end. Those that come with each batch are averaged for it.
        every: The train steps at which it reads the models, so that a call of several steps must end there.
        in_step: Its work inside such a call.
        due: Whether its batch hooks now need more than the logs, or may change the run. Several workers must then
            exchange values, so it depends on nothing but the run's progress.
        folders: Those that it writes into. One that cannot be written is refused before step 1.
        files: Gives those that it writes, with "*" for a number. Two traces that share one are refused.
        on_start: Runs in a `fit` after `on_begin` and any resume, on the first worker, even if the trace takes no
            part: it sets aside what an earlier run left in its way.
        knows_files: Whether its state tells the `files` that it has left from another run's. If not, the run's note
            stays beside them.
        checkpoints: It asks for the run to be saved and resumed.
        bind: Runs once `system` is set, before keys are checked: it settles keys that depend on the Network.
        also_reads: Given a phase and its ops in order, the keys beside its inputs that it reads if a batch has them.
        on_placed: Runs on every worker when models have been sharded, or made whole again.
        on_pass: Runs when a pass over the training data begins within an epoch, as under `eval_every`.
        on_trained: Runs on the first worker when the train steps of an epoch or a pass end, in an error too.
        weights: Given a model and its name, the weights of it that the trace knows.
        averages: Whether it has put a moving average into a model.
        shows_text: The user has asked for all text to be recorded, though some may be secret.
        higher_is_better: Which way one of its outputs improves. None if it does not know.
        failures: What the latest test found wrong, for `Estimator.test(strict=True)`.
        omissions: A line on the samples that the latest test did not score, if there were any.
        on_export: Gives the context in which `Estimator.export` writes this file of this run.
        decide: Gives its Decision for the weights as they are, from the run, the pass and an action such as "test".
        on_identity: Is told what the run is, before the first step of a `fit`, on the first worker.
        outlives_fit: A script that tests or predicts without `fit` needs its state from the run's checkpoint.
    """

    priority: Priority = Priority.USER
    placement: Literal["first", "every", "merged"] = "first"
    fit_only: bool = False
    monitors: frozenset[str] = frozenset()
    every: Every = Every()
    in_step: InStep = InStep()
    due: Callable[[], bool] = lambda: True
    folders: "tuple[Location, ...]" = ()
    files: "Callable[[], Sequence[Location]]" = tuple
    on_start: "Callable[[Previous], None] | None" = None
    knows_files: bool = True
    checkpoints: CheckpointPolicy | None = None
    bind: Callable[[], None] | None = None
    also_reads: "Callable[[Phase, Sequence[Op]], Sequence[str]] | None" = None
    on_placed: Callable[[], None] | None = None
    on_pass: Callable[[], None] | None = None
    on_trained: Callable[[], None] | None = None
    weights: Callable[[object, str], Sequence[KnownWeights]] | None = None
    averages: Callable[[object], bool] | None = None
    shows_text: bool = False
    higher_is_better: Callable[[str], bool | None] | None = None
    failures: Callable[[], list[str]] | None = None
    omissions: Callable[[], list[str]] = list
    on_export: "Callable[[Location, System], AbstractContextManager[None]] | None" = None
    decide: "Callable[[System, int, str], Decision | None] | None" = None
    on_identity: "Callable[[Identity], None] | None" = None
    outlives_fit: bool = False
