"""Record what traces log in the run's Summary."""

from collections.abc import Sequence, Set
from dataclasses import replace

from fe._core.data import Data
from fe._core.errors import GraphError
from fe._core.keys import unique
from fe._core.part import made_at
from fe._plan.spec import InStep, Priority, TraceSpec, nothing_due
from fe.op.tensorop.model import UpdateOp
from fe.summary import System
from fe.summary.system import is_log_step
from fe.trace.trace import Trace

_AT_LOG_STEPS = InStep(at_once=nothing_due)


def skipping_updates(system: System) -> list[UpdateOp]:
    """The UpdateOps that leave out a batch whose loss or gradient is not finite."""
    return [op for op in system.network.runtime.all_ops() if isinstance(op, UpdateOp) and op.on_nonfinite == "skip"]


class SkipReporter(Trace):
    """Reports what the run left out, and raises at log steps for an update that a GPU refused."""

    def on_batch_end(self, data: Data) -> None:
        if is_log_step(self.system):
            self.system.network.runtime.faults.settle()

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        if samples := system.pipeline.runtime.drain_skipped():
            data.write_with_log("num_skipped_samples", len(samples))
            system.write_summary("skipped_samples", samples)
        skipping = skipping_updates(system)
        if skipping and system.mode == "train":
            data.write_with_log("skipped_updates", sum(op.skipped for op in skipping))

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.MEASURE, in_step=_AT_LOG_STEPS)


class NormReporter(Trace):
    """Logs the gradient norms that UpdateOps were asked for."""

    def __init__(self, ops: Sequence[UpdateOp]) -> None:
        super().__init__(outputs=unique(op.log_norm for op in ops if op.log_norm), mode="train")
        self._ops = ops

    def on_batch_end(self, data: Data) -> None:
        for op in self._ops if is_log_step(self.system) else ():
            if op.log_norm and (norm := op.take_norm()) is not None:
                if op.log_norm in data.read_logs():
                    raise GraphError(f"{op.log_norm!r} is logged twice. Give each log_norm its own key.\n{made_at(op)}")
                data.write_with_log(op.log_norm, norm)

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.MEASURE, in_step=_AT_LOG_STEPS)


def norm_reporters(system: System) -> list[NormReporter]:
    """One, if any UpdateOp has a `log_norm`."""
    ops = [op for op in system.network.runtime.all_ops() if isinstance(op, UpdateOp) and op.log_norm]
    return [NormReporter(ops)] if ops else []


class History(Trace):
    """Keeps the logs of train batches at log steps, and those of every other event except eval and test batches."""

    def __init__(self, monitored: Set[str]) -> None:
        super().__init__()
        self._monitored = sorted(monitored)

    def _record(self, data: Data) -> None:
        for key, value in data.read_logs().items():
            self.system.write_summary(key, value)

    def _log_monitored(self, data: Data) -> None:
        """Log the monitored keys that traces wrote without a log."""
        for key in self._monitored:
            if key in data and key not in data.read_logs():
                data.write_with_log(key, data[key])

    on_begin = on_end = _record

    def on_batch_end(self, data: Data) -> None:
        if is_log_step(self.system) and self.system.mode == "train":
            self._log_monitored(data)
            self._record(data)

    def on_epoch_end(self, data: Data) -> None:
        if self.system.mode != "train":
            self._log_monitored(data)
        self.system.write_summary("epoch", self.system.epoch_idx)
        self._record(data)

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.REPORT, in_step=_AT_LOG_STEPS)
