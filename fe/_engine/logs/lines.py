"""The log as lines of text, for pipes and files."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fe._core.data import Data
from fe._plan.spec import InStep, Priority, Steps, TraceSpec
from fe.backend._dispatch import handle_of
from fe.summary.summary import plain
from fe.summary.system import is_log_step
from fe.trace.trace import Trace


def natural(key: str) -> list[Any]:
    """A sort key under which `class2` comes before `class10`."""
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"([0-9]+)", key))]


def _field(key: str, value: Any) -> str:
    value = plain(value)
    if isinstance(value, np.ndarray):
        if value.size != 1:
            return f"\n{key}:\n{np.array2string(value, separator=',')};"
        value = value.reshape(())[()]
    return f" {key}: {value!s};"


class LogLines(Trace):
    """Prints the `FastEstimator-<Mode>: step: ...;` lines.

    Args:
        fitting: Whether the run is a `fit`, which alone has a first and a last line.
        eval_log_steps: The eval batches after which to show progress. Empty means the first, and each third.
    """

    def __init__(self, fitting: bool, eval_log_steps: Sequence[int]) -> None:
        super().__init__()
        self._fitting, self._eval_log_steps = fitting, eval_log_steps

    def _print(self, event: str, logs: Mapping[str, Any], step: int, epoch: bool = False) -> None:
        head = f"FastEstimator-{event}: step: {step};" + (f" epoch: {self.system.epoch_idx};" if epoch else "")
        print(head + "".join(_field(key, logs[key]) for key in sorted(logs, key=natural)), flush=True)

    def on_begin(self, data: Data) -> None:
        self._began = self._epoch_began = time.perf_counter()
        self._restart_clock()
        if self._fitting:
            system = self.system
            devices = system.num_devices if system.num_devices > 1 else system.network.runtime.framework().num_gpus
            logs = {"logging_interval": system.log_steps, "num_device": devices}
            self._print("Start", {**logs, **data.read_logs()}, system.global_step + 1)

    def on_epoch_begin(self, data: Data) -> None:
        self._epoch_began = time.perf_counter()
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._since, self._steps = time.perf_counter(), 0

    def _speed(self) -> float:
        speed = round(self._steps / max(time.perf_counter() - self._since, 1e-9), 2)
        self._restart_clock()
        return speed

    def on_batch_end(self, data: Data) -> None:
        system = self.system
        self._steps += 1
        if system.mode == "train" and is_log_step(system):
            speed = self._speed()
            timing = {"steps/sec": speed} if system.global_step > 1 else {}
            self._print("Train", {**data.read_logs(), **timing}, system.global_step)
        elif system.mode == "eval":
            self._show_progress(system.batch_idx)

    def _at_once(self, steps: Steps) -> Callable[[], None]:
        def count() -> None:
            system = self.system
            if system.mode != "eval":
                self._steps += steps.length
                return
            for batch in range(system.batch_idx + 1, system.batch_idx + 1 + steps.length):
                self._steps += 1
                self._show_progress(batch)

        return count

    def _show_progress(self, batch: int) -> None:
        system, total = self.system, self.system.engine.latest.total
        due = self._eval_log_steps or ((1, total // 3, 2 * total // 3, total) if total else (1,))
        if system.log_steps and batch in due:
            name, speed = f" ({system.ds_id})" if system.ds_id else "", self._speed()
            shown = f" steps/sec: {speed};" if batch > 1 else ""
            print(f"Eval Progress{name}: {batch}/{total or '?'};{shown}", flush=True)

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        timing = (
            {"epoch_time(sec)": round(time.perf_counter() - self._epoch_began, 2)} if system.mode == "train" else {}
        )
        self._print(system.mode.capitalize(), {**data.read_logs(), **timing}, system.global_step, epoch=True)

    def on_end(self, data: Data) -> None:
        if self._fitting:
            handles = [handle_of(model) for model in self.system.network.runtime.models()]
            logs: dict[str, Any] = {
                f"{handle.name}_lr": np.float32(handle.get_lr())
                for handle in handles
                if getattr(handle.model, "current_optimizer", None)
            }
            logs["total_time(sec)"] = round(time.perf_counter() - self._began, 2)
            self._print("Finish", {**logs, **data.read_logs()}, self.system.global_step)

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.REPORT, in_step=InStep(at_once=self._at_once))
