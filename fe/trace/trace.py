"""The base class of what runs between steps."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._core.part import Part

if TYPE_CHECKING:
    from fe.backend._handle import ModelHandle
    from fe.summary.system import System

__all__ = ["Trace"]


class Stage(IntEnum):
    """Traces run stage by stage, and within a stage in the order of their keys."""

    MEASURE = 0
    """fe's own losses and timings."""
    USER = 1
    READ_ALL = 2
    """Traces whose inputs hold "*"."""
    REPORT = 3
    """The history and the console."""
    SAVE = 4
    """Checkpoints, which must see what every other trace has done."""


class Trace(Part):
    """Code that runs between steps. Subclass it and define the hooks that you need.

    Args:
        inputs: The keys that it reads, from the batch or from other traces, which then run first. "*" runs it after
            the others, and passes it whatever they read and write.
        outputs: The keys that it writes.
        mode: The modes to run in: "train", "eval", "test", or negated, as in "!train". None means all.
        ds_id: The data sets whose batches it sees, by name or negated. None means all.

    Attributes:
        system: The state of the run, set by the Estimator before `on_begin`.
        every_worker: With several workers a trace runs on the first, unless this is True. Set it in a trace that
            alters models. Every worker's copy is then given the same data.
    """

    system: "System"
    every_worker = False

    _merges = False
    """Whether each worker may tally its own share, since `merge_state_dict` adds the tallies up."""
    _fit_only = False
    """Whether `Estimator.evaluate` and `Estimator.test` leave this trace out, as it steers or saves the training."""

    def on_begin(self, data: Data) -> None:
        """Runs once, at the start of `fit`, `evaluate` or `test`."""

    def on_epoch_begin(self, data: Data) -> None:
        """Runs before each mode's part of an epoch."""

    def on_batch_begin(self, data: Data) -> None:
        """Runs before each step. `data` holds the Pipeline's batch."""

    def on_batch_end(self, data: Data) -> None:
        """Runs after each step. `data` holds the batch and the Network's outputs."""

    def on_epoch_end(self, data: Data) -> None:
        """Runs after each mode's part of an epoch, once all its data sets are done."""

    def on_end(self, data: Data) -> None:
        """Runs once, when the run has finished or was stopped with `system.stop_training`."""

    def get_outputs(self, ds_ids: str | Iterable[str] | None) -> list[str]:
        """The keys that this trace writes in an epoch over the data sets `ds_ids`."""
        return list(self.outputs)

    def _say(self, text: str) -> None:
        """Tell the user something, unless the run is quiet."""
        getattr(getattr(self, "system", None), "_say", print)(f"FastEstimator-{type(self).__name__}: {text}")

    def _monitors(self) -> set[str]:
        """The inputs that it reads at an epoch's end. Those that come with each batch are averaged for it."""
        return set()

    def _stage(self) -> Stage:
        return Stage.READ_ALL if WILDCARD in self.inputs else Stage.USER

    def _bind(self) -> None:
        """Runs once `system` is set, before keys are checked: the place to settle inputs that depend on the Network."""

    def _resume(self) -> None:
        """Runs before the warm-up and `on_begin`: the place to move the run to a checkpoint."""

    def _steps_to_next(self, step: int) -> int | None:
        """How many train steps after `step` this trace next reads the models, so that a call of several ends there."""
        return None

    def _looks_ahead(self) -> bool:
        """Whether several steps can be taken in one call, without this trace's `on_batch_begin` between them."""
        return getattr(self.on_batch_begin, "__func__", None) is Trace.on_batch_begin

    def _rates(self, steps: range) -> "list[tuple[ModelHandle, list[float]]]":
        """In place of `on_batch_begin`, for a call of several steps: models, with their learning rate for each."""
        return []

    def _inside_step(self) -> Callable[[], None] | None:
        """What cannot wait for the end of a call of several steps, and so is done inside each."""
        return None

    def _failures(self) -> list[str]:
        """What the latest test found wrong, for `Estimator.test(strict=True)`."""
        return []

    def _higher_is_better(self, key: str) -> bool | None:
        """Which way the output `key` improves, if this trace knows."""
        return None

    def _close(self, error: BaseException | None) -> None:
        """Runs last, however the run ended, even before `on_begin`: the place to release files and threads."""
