"""The state of a run, as traces see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from fe._collective import ALONE
from fe._core.keys import to_list
from fe._core.modes import MODES, Phase
from fe.summary.summary import Summary, plain

if TYPE_CHECKING:
    from fe.network import Network
    from fe.pipeline import Pipeline

__all__ = ["System"]


class Bookmark(NamedTuple):
    """Where a resumed run goes on: after `batch_idx` batches of `phase`, or with `cursor` None after its whole mode."""

    phase: Phase
    batch_idx: int
    cursor: Any


class System:
    """The state of a run. The Estimator makes it, and traces read it as `self.system`.

    Attributes:
        network: The Network.
        pipeline: The Pipeline.
        mode: "train", "eval" or "test".
        ds_id: The name of the data set that is being read, or "" if it has none.
        epoch_idx: The epoch, from 1.
        batch_idx: The batch within this epoch, mode and data set, from 1.
        global_step: The number of training batches so far, this one included.
        total_epochs: The last epoch to run.
        log_steps: How many steps lie between logs.
        stop_training: Set it to True to end the run after this step. `on_end` still runs.
        summary: The history so far.
        custom_graphs: What traces have passed to `add_graph`, by name.
    """

    def __init__(self, network: "Network", pipeline: "Pipeline", total_epochs: int, log_steps: int | None) -> None:
        self.network, self.pipeline = network, pipeline
        self.total_epochs, self.log_steps = total_epochs, log_steps
        self.stop_training = False
        self._verbose = 1
        self._traces: list[Any] = []
        self._roster: Any = None
        self._loader: Any = None
        """The loader that is being read, if any."""
        self._outputs: dict[str, Any] = {}
        """The latest batch and its outputs, wherever they are: reading them may wait for the device."""
        self._samples = 0
        self._ahead = 0
        """How many more steps the present call has taken than the traces have been told of."""
        self._group = ALONE
        self._merging: list[Any] = []
        """The traces that tally each worker's share."""
        self._lengths: dict[str, tuple[int | None, int | None]] = {}
        """The exact and the greatest number of steps in an epoch, by mode."""
        self._reset(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_roster": None, "_traces": [], "_merging": [], "_group": ALONE}

    @property
    def experiment_name(self) -> str | None:
        """The name given to `fit` or `test`."""
        return self.summary.name

    @property
    def num_devices(self) -> int:
        """How many devices one step runs on."""
        return self._group.replicas

    def write_summary(self, key: str, value: Any) -> None:
        """Record `value` in the history, under the present mode and step."""
        self.summary.history[self.mode][key][self.global_step] = plain(value)

    def add_graph(self, graph_name: str, graph: Summary | list[Summary]) -> None:
        """Keep one or more Summaries that belong in a plot of their own."""
        self.custom_graphs[graph_name] = to_list(graph)

    def _reset(self, name: str | None) -> None:
        self.mode, self.ds_id = "train", ""
        self.epoch_idx = self.batch_idx = self.global_step = 0
        self.summary = Summary(name)
        self.custom_graphs: dict[str, list[Summary]] = {}
        self._bookmark: Bookmark | None = None
        self._resumes: list[dict[str, Any]] = []
        """The step, epoch and time of each resume."""

    def _is_log_step(self) -> bool:
        return bool(self.log_steps and (self.global_step == 1 or self.global_step % self.log_steps == 0))

    def _count_batch(self, samples: int) -> None:
        self.batch_idx += 1
        self.global_step += self.mode == "train"
        self._samples = samples

    def _is_left(self, phase: Phase) -> bool:
        """Whether any of `phase` is still to be run."""
        mark = self._resumes_inside(phase.epoch, phase.mode)
        if mark and mark.cursor is not None:
            ds_ids = self.pipeline.get_ds_ids(phase.epoch, phase.mode)
            return ds_ids.index(phase.ds_id) >= ds_ids.index(mark.phase.ds_id)
        return not self._is_done(phase.epoch, phase.mode)

    def _is_done(self, epoch: int, mode: str) -> bool:
        """Whether the run that is being resumed had finished this mode of this epoch."""
        if self._bookmark is None:
            return False
        phase, _, cursor = self._bookmark
        here, there = (epoch, MODES.index(mode)), (phase.epoch, MODES.index(phase.mode))
        return here < there or (here == there and cursor is None)

    def _resumes_inside(self, epoch: int, mode: str) -> Bookmark | None:
        """The bookmark, if the run that is being resumed stopped partway through this mode of this epoch."""
        mark = self._bookmark
        return mark if mark and mark.phase[:2] == (mode, epoch) else None

    @contextmanager
    def _reading(self, phase: Phase, loader: Any) -> Iterator[None]:
        """Count the batches of `loader`, from the bookmark if that lies in `phase`."""
        self.ds_id, self.batch_idx, self._loader = phase.ds_id, 0, loader
        if self._bookmark and self._bookmark.phase == phase and self._bookmark.cursor:
            loader.load_state_dict(self._bookmark.cursor)
            self.batch_idx = self._bookmark.batch_idx
        try:
            yield
        finally:
            self._loader, self._outputs, self._ahead = None, {}, 0

    def _status(self, error: BaseException | None) -> str:
        """How the run has ended: "completed", "stopped", "interrupted" or "failed"."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return "stopped" if self.stop_training or error else "completed"
        ended_by_signal = isinstance(error, SystemExit) and error.code in (130, 143)
        return "interrupted" if ended_by_signal or isinstance(error, KeyboardInterrupt) else "failed"

    def _say(self, text: str) -> None:
        if self._verbose == 1 and not self._group.rank:
            print(text, flush=True)
