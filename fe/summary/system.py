"""The state of a run, as traces see it."""

import dataclasses
import threading
from typing import TYPE_CHECKING, Any

from fe._core.errors import GraphError
from fe._core.keys import to_list
from fe._plan.duration import Duration
from fe._state.engine import EngineState
from fe.summary.summary import Summary, plain

if TYPE_CHECKING:
    from fe.network import Network
    from fe.pipeline import Pipeline

__all__ = ["System"]


class System:
    """The state of a run. The Estimator makes it, and traces read it as `self.system`.

    Attributes:
        network: The Network.
        pipeline: The Pipeline.
        log_steps: How many steps lie between logs.
        stop_training: Set it to True to end the run after this step. `on_end` still runs.
        summary: The history so far.
        custom_graphs: What traces have passed to `add_graph`, by name.
        engine: What the engine shares with fe's own traces. It may change in any release.
    """

    def __init__(self, network: "Network", pipeline: "Pipeline", duration: Duration, log_steps: int | None) -> None:
        self.network, self.pipeline, self.log_steps = network, pipeline, log_steps
        self.stop_training = False
        self.summary = Summary(None)
        self.custom_graphs: dict[str, list[Summary]] = {}
        self.engine = EngineState(duration)

    @property
    def mode(self) -> str:
        """One of "train", "eval" and "test"."""
        return self.engine.progress.mode

    @property
    def ds_id(self) -> str:
        """The name of the data set that is being read, or "" if it has none."""
        return self.engine.progress.ds_id

    @property
    def epoch_idx(self) -> int:
        """The epoch, from 1. Under `eval_every`, an epoch is that many steps and their evaluation."""
        return self.engine.progress.epoch

    @property
    def pass_idx(self) -> int:
        """The pass over the training data, from 1. It differs from `epoch_idx` only under `eval_every`."""
        return self.engine.progress.data_pass

    @property
    def batch_idx(self) -> int:
        """The batch within this pass, mode and data set, from 1."""
        self._refuse_in_call("batch_idx")
        return self.engine.progress.batch

    @property
    def global_step(self) -> int:
        """The number of training batches so far, this one included."""
        engine = self.engine
        if engine.calling and self.mode == "train":
            self._refuse_in_call("global_step")
        return engine.progress.step

    def _refuse_in_call(self, name: str) -> None:
        if self.engine.calling == threading.get_ident():
            raise GraphError(
                f"An op or a layer reads system.{name}, which stands still during a call of several steps. Use "
                "steps_per_execution=1, or count the steps in a tensor that the op adds to."
            )

    @property
    def total_epochs(self) -> int | None:
        """The last epoch to run. In a run by steps, that is what the data's length suggests, or None if unknown."""
        return self.engine.total_epochs if self.engine.duration.by_steps else self.engine.duration.passes

    @total_epochs.setter
    def total_epochs(self, epochs: int) -> None:
        self.engine.duration = dataclasses.replace(self.engine.duration, passes=epochs)

    @property
    def experiment_name(self) -> str | None:
        """The name given to `fit` or `test`."""
        return self.summary.name

    @property
    def num_devices(self) -> int:
        """How many devices one step runs on."""
        return self.engine.group.replicas

    def write_summary(self, key: str, value: Any) -> None:
        """Record `value` in the history, under the present mode and step."""
        self.summary.history[self.mode][key][self.global_step] = plain(value)

    def add_graph(self, graph_name: str, graph: Summary | list[Summary]) -> None:
        """Keep one or more Summaries that belong in a plot of their own."""
        self.custom_graphs[graph_name] = to_list(graph)


def is_log_step(system: System) -> bool:
    """Whether the train step that has just run is one that gets logged."""
    every = getattr(system, "log_steps", None)
    return bool(every and ((step := system.global_step) == 1 or step % every == 0))


def status_of(system: System, error: BaseException | None) -> str:
    """How the run has ended: "completed", "stopped", "interrupted" or "failed"."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "stopped" if system.stop_training or system.engine.timed_out or error else "completed"
    ended_by_signal = isinstance(error, SystemExit) and error.code in (130, 143)
    return "interrupted" if ended_by_signal or isinstance(error, KeyboardInterrupt) else "failed"
