"""Traces that change a learning rate."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._core.errors import check_count, warn
from fe._core.keys import Keys
from fe._core.part import made_at
from fe._plan.node import walk
from fe._plan.spec import InStep, StepRates, Steps, TraceSpec
from fe.backend._dispatch import framework_name, get_framework, handle_of
from fe.backend._update import read_slot
from fe.op.tensorop.model import UpdateOp
from fe.schedule.schedule import all_values
from fe.summary.system import is_log_step
from fe.trace.adapt._ahead import why_not_ahead
from fe.trace.adapt._monitor import Monitor
from fe.trace.adapt._run import network_of, traces_beside
from fe.trace.adapt._updates import HostRates, TableRates, TorchSchedules, is_torch_schedule
from fe.trace.trace import Trace, say


class LRScheduler(Trace):
    """Sets a model's learning rate before each train step or epoch, and logs it as `<model>_lr`.

    Of several parameter groups, the rate is that of the one that started highest. The others keep their ratios to it.

    Args:
        model: A model from `fe.build`.
        lr_fn: The rate as a function of one parameter, which is named `step` for batches, `update` for the model's
            optimizer steps, or `epoch`. All count from 1, and the rate is rounded to float32. Or a Keras
            LearningRateSchedule, a torch LRScheduler on `model.optimizer`, or `lambda optimizer: ...` that makes one;
            these count optimizer steps.
        ds_id: The data sets on which to set the rate. None means all.
    """

    def __init__(self, model: Any, lr_fn: Any, ds_id: Keys = None) -> None:
        self._handle = handle_of(model)
        super().__init__(outputs=f"{self._handle.name}_lr", mode="train", ds_id=ds_id)
        if not self._handle.optimizers():
            raise ValueError(f"Model {self._handle.name!r} has no learning rate. Give fe.build an optimizer_fn.")
        self.model, self.lr_fn = model, lr_fn
        self._unit, self._by_keyword = "update", False
        self._schedules: TorchSchedules | None = None
        if is_torch_schedule(lr_fn):
            self._schedules = TorchSchedules(self._handle, [lr_fn])
        elif not _is_keras_schedule(lr_fn):
            time = _time_parameter(lr_fn)
            self._by_keyword = time.kind is time.KEYWORD_ONLY
            if time.name == "optimizer":
                made = [self._call("optimizer", optimizer) for optimizer in self._handle.optimizers()]
                self._schedules = TorchSchedules(self._handle, made)
            else:
                self._unit = time.name
        self._latest: np.float32 | None = None
        self._planned: dict[int, np.float32] = {}
        self._inside: HostRates | TableRates | None = None
        self._unread = range(0)
        """The steps of a call whose rates `_inside` has yet to tell."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inside": None}

    def on_begin(self, data: Data) -> None:
        self._latest, self._planned, self._unread = None, {}, range(0)
        if self._schedules:
            self._schedules.is_added = self.system.engine.resumed  # Until its state is loaded.

    def on_epoch_begin(self, data: Data) -> None:
        self._on_pass()

    def _on_pass(self) -> None:
        if self._unit == "epoch" and not self.ds_id:
            self._set()

    def on_batch_begin(self, data: Data) -> None:
        if self._schedules:
            self._schedules.start()
        if self._unit != "epoch" or self.ds_id:  # Another data set's scheduler may have set the rate meanwhile.
            self._set()

    def _looks_ahead(self) -> bool:
        counted = self._unit != "update" or not self._handle.framework.compiles_steps or self._updates_per_step()
        return bool(counted) and type(self).on_batch_begin is LRScheduler.on_batch_begin

    def _updates_per_step(self) -> int:
        """The most optimizer steps that the model takes for one batch. 0 if that is not known."""
        ops = self.system.network.ops
        updates = [op for op in walk(ops) if isinstance(op, UpdateOp) and op.model is self.model]
        return len(updates) if all(update in all_values(ops) for update in updates) else 0

    def _rates(self, steps: range) -> StepRates | None:
        if self.model.current_optimizer is None or (self._unit == "epoch" and not self.ds_id):
            return None
        if self._unit == "update":
            positions = [float(at) for at in range(len(steps))]
            return StepRates(
                self._handle, self._plan_inside(steps).set_rate, positions, self._rate_functions(), ahead=False
            )
        self._handle.join_schedule()
        self._planned = {step: self._rate(step if self._unit == "step" else self.system.pass_idx) for step in steps}
        return StepRates(self._handle, self._handle.set_lr, [*map(float, self._planned.values())], [self.lr_fn])

    def _rate_functions(self) -> list[Any]:
        return self._schedules.functions() if self._schedules else [self.lr_fn]

    def _obstacle(self) -> str:
        """Why `lr_fn` has to be called just before each step, if so."""
        once = self._unit == "epoch" and not self.ds_id
        reason = "" if once or self._schedules else why_not_ahead(self.lr_fn)
        return reason and f"LRScheduler's lr_fn {reason}"

    def _plan_inside(self, steps: range) -> HostRates | TableRates:
        """What sets the rate inside each of `steps`, since only they will know how many updates they make."""
        if self._schedules:
            self._schedules.start()
        if self._handle.framework.compiles_steps:
            per_step = self._updates_per_step()
            if not (isinstance(self._inside, TableRates) and self._inside.size >= len(steps) * per_step):
                self._inside = TableRates(self._handle, self._rate, per_step, max(256, 2 * len(steps) * per_step))
        inside = self._inside = self._inside or HostRates(self._set)
        inside.plan(len(steps))
        self._unread = steps
        return inside

    def on_batch_end(self, data: Data) -> None:
        if self.model.current_optimizer is None:
            return
        self._read_used()
        logged = is_log_step(self.system)
        if self._planned:
            self._latest = self._planned.pop(self.system.global_step)
        elif logged or self._latest is None:
            self._latest = np.float32(self._handle.get_lr())
        (data.write_with_log if logged else data.write_without_log)(self.outputs[0], self._latest)
        if self._schedules:
            self._schedules.catch_up()

    def state_dict(self) -> dict[str, Any]:
        return self._schedules.state_dict() if self._schedules else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._schedules:
            self._schedules.load_state_dict(state)

    def _set(self) -> float:
        """Set the rate for the step that comes next, and return it."""
        handle, system = self._handle, self.system
        if self.model.current_optimizer is None:
            return math.nan
        if self._schedules:
            self._schedules.catch_up()
            self._latest = np.float32(handle.get_lr())
            return float(self._latest)
        if self._unit == "update":
            self._latest = self._rate(read_slot(handle.record.updates) + 1)
        else:
            self._latest = self._rate(system.global_step if self._unit == "step" else system.pass_idx)
        handle.join_schedule()
        handle.set_lr(float(self._latest))
        return float(self._latest)

    def _rate(self, time: int) -> np.float32:
        """The rate for a step, an update or an epoch, whichever `lr_fn` takes."""
        if _is_keras_schedule(self.lr_fn):  # It takes the number of updates that are done.
            rate = self.lr_fn(get_framework("tf").to_tensor(np.array(time - 1, np.int64)))
        else:
            rate = self._call(self._unit, time)
        if not hasattr(rate, "__float__") or not 0 <= float(rate) < math.inf:
            raise ValueError(
                f"lr_fn returned {rate!r} for {self._unit} {time}, but a learning rate is a finite number, 0 or more.\n"
                f"{made_at(self)}"
            )
        return np.float32(float(rate))

    def _call(self, name: str, value: Any) -> Any:
        return self.lr_fn(**{name: value}) if self._by_keyword else self.lr_fn(value)

    def _read_used(self) -> None:
        if self._inside and self._unread:
            self._planned = dict(zip(self._unread, map(np.float32, self._inside.used()), strict=True))
            self._unread = range(0)

    def _at_once(self, steps: Steps) -> Callable[[], None]:
        def pass_over() -> None:
            self._read_used()
            last = self.system.global_step + steps.length
            self._planned = {step: rate for step, rate in self._planned.items() if step > last}

        return pass_over

    def __fe_spec__(self) -> TraceSpec:
        rates = self._rates if network_of(self) and self._looks_ahead() else None
        in_step = InStep(rates, at_once=self._at_once, obstacle=self._obstacle)
        return replace(super().__fe_spec__(), fit_only=True, in_step=in_step, on_pass=self._on_pass)


def _is_keras_schedule(lr_fn: Any) -> bool:
    return hasattr(lr_fn, "get_config") and callable(lr_fn) and framework_name(lr_fn) == "tf"


def _time_parameter(lr_fn: Any) -> inspect.Parameter:
    example = "such as `lambda step: cosine_decay(step, cycle_length=1000, init_lr=1e-3)`"
    if not callable(lr_fn):
        raise TypeError(f"lr_fn must be a function, {example}, or a torch or Keras schedule, but got {lr_fn!r}.")
    signature = inspect.signature(lr_fn)
    first, *others = signature.parameters.values() or [None]
    required = [p for p in others if p and p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if first is None or first.name not in ("step", "epoch", "update", "optimizer") or required:
        raise ValueError(
            f"lr_fn must take one parameter named `step` or `epoch` or `update`, {example}, but takes {signature}."
        )
    return first


class ReduceLROnPlateau(Monitor):
    """Lowers a model's learning rate when an eval result stops improving, and logs the new rate as `<model>_lr`.

    Of several parameter groups, the rate and `min_lr` are those of the one that started highest. All keep their ratios.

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
            say(self, f"Epoch {self.system.epoch_idx}: reducing the rate of {self._handle.name} to {lowered!s}")
