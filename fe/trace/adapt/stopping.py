"""Traces that end a run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import check_count
from fe._core.keys import WILDCARD, Keys, base_key, parse_keys, unique
from fe._core.nest import leaves
from fe._plan.spec import InStep, Steps, TraceSpec, nothing_due
from fe.backend._dispatch import to_number
from fe.trace.adapt._monitor import Monitor
from fe.trace.adapt._run import from_batches, loss_keys, traces_beside
from fe.trace.metric.metric import Metric
from fe.trace.trace import Trace, say


class EarlyStopping(Monitor):
    """Stops training when a result stops improving. Each `fit` starts the count again, unless it resumes a run.

    Args:
        monitor: The key to follow. "loss" means the Network's only loss, whatever its name.
        min_delta: A result must beat the best by more than this to count as better.
        patience: Training stops after this many results in a row that are not better. 0 acts as 1.
        compare: "min" or "max". None takes it from the trace that writes `monitor`, or else from its name.
        baseline: The result to beat at the start.
        mode: Whose results to follow: "eval" or "train".
    """

    def __init__(
        self,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int = 0,
        compare: str | None = None,
        baseline: float | None = None,
        mode: str = "eval",
    ) -> None:
        if math.isnan(min_delta) or (baseline is not None and math.isnan(baseline)):
            raise ValueError(f"No result beats NaN, but min_delta is {min_delta} and baseline is {baseline}.")
        super().__init__(monitor, compare, ("monitor", "compare"), mode, baseline=baseline)
        if self.mode not in ({"train"}, {"eval"}):
            raise ValueError(f"EarlyStopping follows the results of one mode, 'eval' or 'train', but got {mode!r}.")
        self.min_delta = abs(min_delta)
        self.patience = check_count("patience", patience, 0)

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._start_over()

    def on_epoch_end(self, data: Data) -> None:
        self._improved(data, self.min_delta)
        if self._out_of_patience():
            self.system.stop_training = True
            say(
                self,
                f"{self._key!r} has not improved on {self.best} for {self.since_best} "
                f"epoch{'s' * (self.since_best != 1)}. Stopping at epoch {self.system.epoch_idx}.",
            )

    def _out_of_patience(self) -> bool:
        return self.since_best >= max(self.patience, 1)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._out_of_patience() and hasattr(self, "system"):
            self.system.stop_training = True


class TerminateOnNaN(Trace):
    """Ends the run cleanly when a value is NaN or infinite. It looks after each batch and each epoch.

    By default an UpdateOp raises first if its own train loss is not finite. This trace is for other keys and modes,
    and for `UpdateOp(on_nonfinite="skip")`. On a GPU it makes each step wait for the device.

    Args:
        monitor_names: The keys to watch. None means the Network's losses, and "*" those and every trace's outputs,
            but for a Metric's, which are NaN when there is nothing to count.
        mode: The modes to watch. None means train and eval.
        ds_id: The data sets whose batches to watch. None means all.
    """

    def __init__(self, monitor_names: Keys = None, mode: Keys = None, ds_id: Keys = None) -> None:
        self._names = parse_keys(monitor_names, "monitor_names")
        super().__init__(inputs=unique([WILDCARD, *self._names]), mode=mode, ds_id=ds_id)
        self._watched = set(self._names)

    def _bind(self) -> None:
        self.inputs = from_batches(self, self.inputs)

    def on_begin(self, data: Data) -> None:
        self._watched = set(self._names)
        if not self._names or WILDCARD in self._names:
            self._watched.update(loss_keys(self))
        if WILDCARD in self._names:
            # The best result so far is infinite until there is one.
            writers = (trace for trace in traces_beside(self) if not isinstance(trace, Monitor | Metric))
            self._watched.update(key for trace in writers for key in trace.outputs)

    def on_batch_end(self, data: Data) -> None:
        self._check(data)

    def on_epoch_end(self, data: Data) -> None:
        self._check(data)

    def _at_once(self, steps: Steps) -> Callable[[], None] | None:
        finite = all(key in steps.values and _is_finite(steps.values[key]) for key in self._watched)
        return nothing_due(steps) if finite else None

    def _check(self, data: Data) -> None:
        watched = (key for key in data if key in self._watched or base_key(key) in self._watched)
        if broken := [key for key in watched if not all(map(_is_finite, leaves(data[key])))]:
            system = self.system
            system.stop_training = True
            say(
                self,
                f"NaN or infinity in {', '.join(map(repr, broken))} in {system.mode} mode, "
                f"at step {system.global_step}. Stopping.",
            )

    def __fe_spec__(self) -> TraceSpec:
        in_step = InStep(at_once=self._at_once)
        return replace(super().__fe_spec__(), fit_only="test" not in self.mode, bind=self._bind, in_step=in_step)


def _is_finite(value: Any) -> bool:
    array = to_number(value)
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())
