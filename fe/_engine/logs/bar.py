"""The log for people: one line per epoch, and in a terminal or notebook a progress bar."""

import io
import numbers
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fe._core.data import Data
from fe._engine.logs.lines import natural
from fe._plan.spec import InStep, Priority, Steps, TraceSpec
from fe.backend._dispatch import to_number
from fe.summary.summary import ValWithError, plain
from fe.trace.trace import Trace

_REFRESH_SECONDS = 0.1


def in_notebook() -> bool:
    """Whether this is a Jupyter kernel. IPython is never imported just to ask."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class EpochLines(Trace):
    """Prints the mean training losses and the eval results of each epoch on one line. Arrays are left out."""

    def on_begin(self, data: Data) -> None:
        self._parts: list[str] = []
        self._since = time.perf_counter()
        self._losses = sorted(self.system.network.get_loss_keys())

    def on_epoch_end(self, data: Data) -> None:
        system = self.system
        logs = {**{key: data[key] for key in self._losses if key in data}, **data.read_logs()}
        fields = [_short(key, plain(logs[key])) for key in sorted(logs, key=natural)]
        self._parts.append(" ".join([system.mode, ", ".join(filter(None, fields))]).strip())
        if system.mode != "train" or not system.pipeline.get_ds_ids(system.epoch_idx, "eval"):
            self._flush()

    def on_end(self, data: Data) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._parts:
            system, now = self.system, time.perf_counter()
            fields = [f"Epoch {system.epoch_idx}/{system.total_epochs}", *self._parts, f"{now - self._since:.1f} s"]
            print(" | ".join(fields), flush=True)
            self._parts, self._since = [], now

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), priority=Priority.REPORT)


def _short(key: str, value: Any) -> str:
    value = value.y if isinstance(value, ValWithError) else value
    if isinstance(value, numbers.Integral):
        return f"{key}: {value}"
    return f"{key}: {value:.4g}" if isinstance(value, numbers.Real) else ""


class ProgressBar(EpochLines):
    """Also shows, while an epoch runs, a bar with the loss, the speed and the time left."""

    _bar: Any = None
    _display: Any = None

    def on_begin(self, data: Data) -> None:
        super().on_begin(data)
        self._start_clock()

    def on_epoch_begin(self, data: Data) -> None:
        self._start_clock()

    def _start_clock(self) -> None:
        self._began, self._steps, self._due = time.perf_counter(), 0, 0.0

    def on_batch_end(self, data: Data) -> None:
        self._steps += 1
        now = time.perf_counter()
        if now >= self._due:
            self._due = now + _REFRESH_SECONDS
            self._draw(data, self._steps / max(now - self._began, 1e-9))

    def _at_once(self, steps: Steps) -> Callable[[], None]:
        def count() -> None:
            self._steps += steps.length

        return count

    def __fe_spec__(self) -> TraceSpec:
        return replace(super().__fe_spec__(), in_step=InStep(at_once=self._at_once))

    def _draw(self, data: Data, speed: float) -> None:
        system, total = self.system, self.system.engine.latest.total
        if self._bar is None:
            self._open()
        losses = [_short(key, float(to_number(data[key]).mean())) for key in self._losses if key in data]
        fields = [f"{system.batch_idx}/{total or '?'}", *losses, f"{speed:.1f} steps/s"]
        if total:
            minutes, seconds = divmod(round(max(total - system.batch_idx, 0) / speed), 60)
            fields.append(f"{minutes}:{seconds:02} left")
        title = f"Epoch {system.epoch_idx}/{system.total_epochs} {system.mode} {system.ds_id}".strip()
        task = self._bar.task_ids[0]
        self._bar.update(task, description=title, completed=system.batch_idx, total=total, detail="  ".join(fields))
        if self._display is None:
            self._bar.refresh()
        else:
            filled = 30 * min(system.batch_idx, total) // total if total else 0
            self._display.update({"text/plain": f"{title} {'━' * filled:·<30} {'  '.join(fields)}"}, raw=True)

    def _open(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        notebook = in_notebook()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(file=io.StringIO(), force_jupyter=False) if notebook else Console(soft_wrap=True),
            auto_refresh=False,
            transient=True,
        )
        self._bar.add_task("", total=None, detail="")
        if notebook:  # rich would need ipywidgets there.
            self._display = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
        else:
            self._bar.start()

    def _flush(self) -> None:
        self.on_close(None)
        super()._flush()

    def on_close(self, error: BaseException | None) -> None:
        if self._display is not None:
            self._display.update({"text/plain": ""}, raw=True)
        elif self._bar is not None:
            self._bar.stop()
        self._bar = self._display = None
