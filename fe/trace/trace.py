"""The base class of what runs between steps."""

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._core.part import Part

if TYPE_CHECKING:
    from fe.summary.system import System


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
    """

    system: "System"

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

    def _higher_is_better(self, key: str) -> bool | None:
        """Which way the output `key` improves, if this trace knows."""
        return None

    def _close(self, error: BaseException | None) -> None:
        """Runs last, however the run ended, even before `on_begin`: the place to release files and threads."""
