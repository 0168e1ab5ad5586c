"""Traces that change a learning rate."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.keys import Keys
from fe._core.part import made_at
from fe.backend._dispatch import handle_of
from fe.backend._handle import ModelHandle
from fe.trace.adapt._monitor import Monitor
from fe.trace.adapt._run import is_log_step, traces_beside
from fe.trace.trace import Trace


class LRScheduler(Trace):
    """Sets a model's learning rate before each train step or epoch, and logs it as `<model>_lr`.

    Args:
        model: A model from `fe.build`.
        lr_fn: The rate as a function of one parameter, which is named `step` or `epoch`. Both count from 1. The rate
            is rounded to float32.
        ds_id: The data sets on which to set the rate. None means all.
    """

    _fit_only = True

    def __init__(self, model: Any, lr_fn: Callable[..., float], ds_id: Keys = None) -> None:
        self._handle = handle_of(model)
        super().__init__(outputs=f"{self._handle.name}_lr", mode="train", ds_id=ds_id)
        if not self._handle.optimizers():
            raise ValueError(f"Model {self._handle.name!r} has no learning rate. Give fe.build an optimizer_fn.")
        self.model, self.lr_fn = model, lr_fn
        time = _time_parameter(lr_fn)
        self._per_step, self._by_keyword = time.name == "step", time.kind is time.KEYWORD_ONLY
        self._latest: np.float32 | None = None
        self._planned: dict[int, np.float32] = {}

    def on_begin(self, data: Data) -> None:
        self._latest, self._planned = None, {}

    def on_epoch_begin(self, data: Data) -> None:
        if not (self._per_step or self.ds_id):
            self._set(self.system.epoch_idx)

    def on_batch_begin(self, data: Data) -> None:
        if self._per_step:
            self._set(self.system.global_step)
        elif self.ds_id:  # Another data set's scheduler may have set the rate since the epoch began.
            self._set(self.system.epoch_idx)

    def _looks_ahead(self) -> bool:
        return type(self).on_batch_begin is LRScheduler.on_batch_begin

    def _rates(self, steps: range) -> list[tuple[ModelHandle, list[float]]]:
        if self.model.current_optimizer is None or not (self._per_step or self.ds_id):
            return []
        self._planned = {step: self._rate(step if self._per_step else self.system.epoch_idx) for step in steps}
        return [(self._handle, [float(rate) for rate in self._planned.values()])]

    def on_batch_end(self, data: Data) -> None:
        if self.model.current_optimizer is None:
            return
        if self._planned:
            self._latest = self._planned.pop(self.system.global_step)
        logged = is_log_step(self.system)
        if logged or self._latest is None:
            self._latest = np.float32(self._handle.get_lr())
        (data.write_with_log if logged else data.write_without_log)(self.outputs[0], self._latest)

    def _set(self, time: int) -> None:
        if self.model.current_optimizer is not None:
            self._latest = self._rate(time)
            self._handle.set_lr(float(self._latest))

    def _rate(self, time: int) -> np.float32:
        """The rate for a step or an epoch, whichever `lr_fn` takes."""
        unit = "step" if self._per_step else "epoch"
        rate = self.lr_fn(**{unit: time}) if self._by_keyword else self.lr_fn(time)
        if not hasattr(rate, "__float__") or not 0 <= float(rate) < math.inf:
            raise ValueError(
                f"lr_fn returned {rate!r} for {unit} {time}, but a learning rate is a finite number, 0 or more.\n"
                f"{made_at(self)}"
            )
        return np.float32(float(rate))


def _time_parameter(lr_fn: Any) -> inspect.Parameter:
    example = "such as `lambda step: cosine_decay(step, cycle_length=1000, init_lr=1e-3)`"
    if not callable(lr_fn):
        raise TypeError(f"lr_fn must be a function, {example}, but got {lr_fn!r}.")
    signature = inspect.signature(lr_fn)
    first, *others = signature.parameters.values() or [None]
    required = [p for p in others if p and p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if first is None or first.name not in ("step", "epoch") or required:
        raise ValueError(f"lr_fn must take one parameter named `step` or `epoch`, {example}, but takes {signature}.")
    return first


class ReduceLROnPlateau(Monitor):
    """Lowers a model's learning rate when an eval result stops improving, and logs the new rate as `<model>_lr`.

    Args:
        model: A model from `fe.build`.
        metric: The key to follow. None means the model's loss.
        patience: After this many results in a row without a new best, the rate is lowered and the count starts again.
        factor: What the rate is multiplied by.
        best_mode: "min" or "max". None takes it from the trace that writes `metric`, or else from its name.
        min_lr: The rate is not lowered beyond this.
    """

    def __init__(
        self,
        model: Any,
        metric: str | None = None,
        patience: int = 10,
        factor: float = 0.1,
        best_mode: str | None = None,
        min_lr: float = 1e-6,
    ) -> None:
        super().__init__(metric, best_mode, ("metric", "best_mode"), model=model)
        if not 0 < factor < 1:
            raise ValueError(f"factor must lie between 0 and 1, such as 0.1, but got {factor}.")
        if not min_lr >= 0:
            raise ValueError(f"min_lr must be 0 or more, but got {min_lr}.")
        self._handle = handle_of(model)
        self.outputs = [f"{self._handle.name}_lr"]
        self.model, self.factor, self.min_lr = model, factor, min_lr
        self.patience = check_count("patience", patience, 0)

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._start_over()
        if any(isinstance(trace, LRScheduler) and trace.model is self.model for trace in traces_beside(self)):
            warn(
                f"An LRScheduler also sets the rate of model {self._handle.name!r}, and while it is active it undoes "
                "what ReduceLROnPlateau does. Use one of them at a time."
            )

    def on_epoch_end(self, data: Data) -> None:
        if self._improved(data) or self.since_best % max(self.patience, 1) or self.model.current_optimizer is None:
            return
        rate = self._handle.get_lr()
        lowered = np.float32(max(rate * self.factor, self.min_lr))
        if lowered < np.float32(rate):
            self._handle.set_lr(float(lowered))
            data.write_with_log(self.outputs[0], lowered)
            self._say(f"Epoch {self.system.epoch_idx}: reducing the rate of {self._handle.name} to {lowered!s}")
