"""The traces of one run: the user's, and fe's own around them."""

import sys
from collections.abc import Iterable, Sequence, Set
from contextlib import ExitStack
from typing import Any

from fe._core.keys import base_key
from fe._core.modes import Phase, selects
from fe._core.part import check_part
from fe._engine.logs.bar import EpochLines, ProgressBar, in_notebook
from fe._engine.logs.history import History, Incidents, skipping_updates
from fe._engine.logs.lines import LogLines
from fe._engine.logs.means import Means
from fe._engine.order import batch_traces, epoch_traces, in_order, keys_read
from fe.schedule.schedule import all_values, current_value, current_values
from fe.summary import System
from fe.trace import Trace


def console(verbose: int, fitting: bool, system: System, eval_log_steps: Sequence[int]) -> list[Trace]:
    """The trace that shows the run's progress, if any."""
    if verbose == 0 or (verbose == 1 and system.log_steps is None):
        return []
    if verbose == 2:
        return [EpochLines()]
    if in_notebook() or getattr(sys.stdout, "isatty", bool)():
        return [ProgressBar()]
    return [LogLines(fitting, eval_log_steps)]


class Roster:
    """Knows which traces take part at each point of a run, and closes them when it ends.

    Args:
        items: Traces and schedulers of traces.
        system: The run.
        modes: The modes of the run.
        monitored: The keys to log besides the losses.
    """

    def __init__(self, items: Sequence[Any], system: System, modes: Sequence[str], monitored: Set[str]) -> None:
        for trace in all_values(items):
            check_part(trace, Trace, "Estimator(traces=...)")
        self._items, self._system, self.modes = list(items), system, modes
        self._given = [
            trace
            for trace in all_values(items)
            if any(selects(trace.mode, mode) for mode in modes) and ("train" in modes or not trace._fit_only)
        ]
        self.all: list[Trace] = list(self._given)
        self._merging: list[Trace] = []
        self.bind()
        watched = {base_key(key) for trace in self._given for key in trace._monitors()}
        skippable = {op.loss_name for op in skipping_updates(system)}
        self.means = Means(system.network.get_loss_keys(), monitored, watched, skippable)
        self._own = [Incidents(), self.means, History(monitored)]
        self.all = in_order([*self._own, *self._given], [""])
        written = {key for trace in self._given for key in trace.outputs}
        self._merging = [trace for trace in self.all if trace._merges and not written.intersection(trace.inputs)]
        self.bind()

    def bind(self) -> None:
        """Make this the roster of the system, and give every trace that system."""
        self._system._traces, self._system._merging, self._system._roster = self.all, self._merging, self
        for trace in self.all:
            trace.system = self._system
        for trace in self.all:
            trace._bind()

    @property
    def present(self) -> list[Trace]:
        """The traces that run on this worker."""
        everywhere = [trace for trace in self.all if trace.every_worker or trace in self._merging]
        return everywhere if self._system._group.rank else self.all

    def scheduled(self, epoch: int) -> list[Trace]:
        """The given traces that are present in `epoch`."""
        taking_part = {id(trace) for trace in self._given}
        return [trace for trace in current_values(self._items, epoch) if id(trace) in taking_part]

    def of_epoch(self, epoch: int, mode: str) -> list[Trace]:
        """The traces of one mode of one epoch, in order."""
        ds_ids = self._system.pipeline.get_ds_ids(epoch, mode)
        return epoch_traces([*self._own, *self.scheduled(epoch)], mode, ds_ids)

    def distinct_phases(self, epochs: Iterable[int]) -> dict[Phase, list[int]]:
        """The first phase with each combination of data, ops, optimizers and traces, and the epochs that have it."""
        pipeline, network = self._system.pipeline, self._system.network
        optimizers = [getattr(model, "optimizer", None) for model in network._models()]
        found: dict[Any, tuple[Phase, list[int]]] = {}
        for epoch in epochs:
            others = [*self.scheduled(epoch), *(current_value(item, epoch) for item in optimizers)]
            for mode in self.modes:
                ds_ids = tuple(pipeline.get_ds_ids(epoch, mode))
                for phase in (Phase(mode, epoch, ds_id) for ds_id in ds_ids):
                    kind = (mode, phase.ds_id, ds_ids, pipeline._plan(phase), network._parts(phase), *map(id, others))
                    found.setdefault(kind, (phase, []))[1].append(epoch)
        return dict(found.values())

    def wanted(self, traces: Sequence[Trace], phase: Phase) -> set[str]:
        """The keys that the step of `phase` must keep for `traces`, where it has them."""
        return keys_read(batch_traces(traces, phase)) | set(self.means.keys)

    def __enter__(self) -> "Roster":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with ExitStack() as stack:  # Everything is closed, in order, even if something fails to close.
            stack.callback(self._system.pipeline._release)
            for trace in reversed(self.present):
                stack.callback(trace._close, error)
