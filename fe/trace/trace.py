"""The base class of what runs between steps."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fe._core.data import Data
from fe._core.keys import WILDCARD
from fe._core.part import Part
from fe._plan.spec import Priority, TraceSpec

if TYPE_CHECKING:
    from fe.summary.system import System

__all__ = ["Trace"]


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

    def on_close(self, error: BaseException | None) -> None:
        """Runs last, however the run ended, even before `on_begin`: the place to release files and connections.

        Args:
            error: The exception that ends the run, or None. It is raised once all traces are closed.
        """

    def get_outputs(self, ds_ids: str | Iterable[str] | None) -> list[str]:
        """The keys that this trace writes in an epoch over the data sets `ds_ids`."""
        return list(self.outputs)

    def __fe_spec__(self) -> TraceSpec:
        priority = Priority.READ_ALL if WILDCARD in self.inputs else Priority.USER
        return TraceSpec(priority, "every" if self.every_worker else "first")


def say(trace: Trace, text: str) -> None:
    """Have `trace` tell the user something, unless its run is quiet."""
    engine = getattr(getattr(trace, "system", None), "engine", None)
    (engine.say if engine else print)(f"FastEstimator-{type(trace).__name__}: {text}")
