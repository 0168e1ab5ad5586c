"""Record each `fit` in the database that `fe history` reads."""

import math
import numbers
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fe._core.data import Data
from fe._core.errors import warn
from fe._core.hiding import hide_command, hide_error, hide_traceback, showing
from fe._core.processes import process_mark
from fe._plan.spec import InStep, Priority, TraceSpec, nothing_due
from fe._report.visible import visible_text
from fe.summary._history import history_path, write_run
from fe.summary.summary import Summary, ValWithError
from fe.summary.system import status_of
from fe.trace.trace import Trace

_SECONDS_BETWEEN_WRITES = 30
_WAIT_SECONDS = 0.05
"""How long a write waits for a locked database. Each write holds the whole run, so the next makes up for it."""


class RunRecorder(Trace):
    """Writes the run down when it starts, now and then while it lasts, and when it ends. It never raises."""

    def __init__(self) -> None:
        super().__init__()
        self._open = False
        self._identity: dict[str, Any] = {}
        self._path: Path | None = None
        self._due = math.inf
        self._reported = (0, 0)

    def open(self) -> None:
        """Write the run down as begun."""
        if not self._open:
            self._open = True
            with self._harmless():
                self._path, self._identity = history_path(), {}
                self._write("running")

    def on_batch_end(self, data: Data) -> None:
        if time.monotonic() >= self._due:
            with self._harmless():
                self._write("running")

    def note_progress(self, epoch: int, step: int) -> None:
        """Take word of a run that other processes are doing."""
        self._reported = epoch, step
        self.on_batch_end(Data())

    def on_close(self, error: BaseException | None) -> None:
        if self._open:
            self._open = False
            with self._harmless():
                status = status_of(self.system, error)
                self._write(status, error if status == "failed" else None)

    def _write(self, status: str, error: BaseException | None = None) -> None:
        if self._path:
            needs_text = (error or not self._identity) and self.system.engine.traces
            with showing(visible_text(self.system) if needs_text else None):
                self._identity, failure = self._identity or _identity(), _failure(error)
            run = {**self._identity, **self._progress(), **failure, "status": status, "updated": time.time()}
            write_run(self._path, run, _WAIT_SECONDS, keep=status != "running")
            self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turn any fault into one warning, after which this run is left unrecorded."""
        try:
            yield
        except Exception as fault:
            where = f" in {self._path}" if self._path else ""
            self._path, self._due = None, math.inf
            try:
                warn(f"This run is not recorded{where}: {fault} (FE_HISTORY takes another path, or 0 for no history).")
            except Warning as warning:  # Warnings were turned into errors, but the training matters more.
                print(warning, file=sys.stderr)

    def _progress(self) -> dict[str, Any]:
        system = self.system
        name = system.experiment_name
        return {
            "name": None if name is None else str(name),
            "epoch": max(system.epoch_idx, self._reported[0]),
            "epochs": system.total_epochs,
            "step": max(system.global_step, self._reported[1]),
            "metrics": _last_values(system.summary),
        }

    def __fe_spec__(self) -> TraceSpec:
        in_step = InStep(at_once=nothing_due)
        return replace(super().__fe_spec__(), priority=Priority.REPORT, bind=self.open, in_step=in_step)


def _identity() -> dict[str, Any]:
    script, *arguments = map(str, sys.argv or [""])
    if "ipykernel" in script:  # Its arguments are the kernel's, not the user's.
        script, arguments = os.environ.get("JPY_SESSION_NAME", "notebook"), []
    return {
        "uid": uuid.uuid4().hex,
        "started": time.time(),
        "script": os.path.abspath(script) if os.path.isfile(script) else script,
        "arguments": hide_command(arguments),
        "folder": os.getcwd(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "process": process_mark(os.getpid()),
        "version": sys.modules["fe"].__version__,
    }


def _failure(error: BaseException | None) -> dict[str, str | None]:
    if error is None:
        return {"error": None, "traceback": None}
    return {"error": hide_error(error), "traceback": hide_traceback(error)}


def _last_values(summary: Summary) -> dict[str, dict[str, float | str]]:
    """The latest value of each key that holds single numbers, by mode. NaN and infinity are not JSON, so are text."""
    values: dict[str, dict[str, float | str]] = {}
    for mode, keys in summary.history.items():
        for key, steps in keys.items():
            value = steps[max(steps)] if steps and key != "epoch" else None
            value = value.y if isinstance(value, ValWithError) else value
            if isinstance(value, numbers.Real):
                values.setdefault(mode, {})[str(key)] = float(value) if math.isfinite(value) else str(float(value))
    return values
